"""The gausscore server. `embedded()` runs a private one inside this process."""

from typing import TYPE_CHECKING, Any

from gausscore._extras import install_advice

if TYPE_CHECKING:
    from gausscore_server.rpc.embedded import embedded

__all__ = ["embedded"]


def __getattr__(name: str) -> Any:
    """Import the server on first use, so that commands which only call one start quickly."""
    if name != "embedded":
        raise AttributeError(name)
    try:
        from gausscore_server.rpc.embedded import embedded
    except ModuleNotFoundError as error:
        advice = install_advice("server", error.name)
        raise ModuleNotFoundError(f"gausscore_server needs {advice}", name=error.name) from None
    return embedded
