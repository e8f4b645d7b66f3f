"""The gausscore server. `embedded()` runs a private one inside this process."""

import os
from typing import TYPE_CHECKING, Any

from gausscore._extras import install_advice

if TYPE_CHECKING:
    from gausscore_server.rpc.embedded import embedded

__all__ = ["embedded"]
_JOBLIB_VARIABLE = "KMP_INIT_AT_FORK"  # importing joblib sets it, but the environment belongs to the host program


def __getattr__(name: str) -> Any:
    """Import the server on first use, so that commands which only call one start quickly."""
    if name != "embedded":
        raise AttributeError(name)
    had_variable = _JOBLIB_VARIABLE in os.environ
    try:
        from gausscore_server.rpc.embedded import embedded
    except ModuleNotFoundError as error:
        advice = install_advice("server", error.name)
        raise ModuleNotFoundError(f"gausscore_server needs {advice}", name=error.name) from None
    if not had_variable:
        os.environ.pop(_JOBLIB_VARIABLE, None)
    return embedded
