"""The gausscore server. `embedded()` runs a private one inside this process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gausscore_server.rpc.embedded import embedded

__all__ = ["embedded"]


def __getattr__(name: str) -> Any:
    """Import the server on first use, so that commands which only call one start quickly."""
    if name != "embedded":
        raise AttributeError(name)
    from gausscore_server.rpc.embedded import embedded

    return embedded
