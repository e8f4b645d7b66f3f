"""The advice on what to install when one of the package's optional extras is missing."""

import shlex
import sys


def install_advice(extra: str, missing: str | None) -> str:
    """The end of a sentence such as "this command needs ...".

    The command works from any folder, although no index has this project: pip finds gausscore installed already, and
    fetches only what the extra adds. That holds only in this environment, so the command names its interpreter.
    """
    command = shlex.join([sys.executable, "-m", "pip", "install", f"gausscore[{extra}]"])
    return f"the {extra} extra ({missing} is missing): {command}"
