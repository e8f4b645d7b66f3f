"""The server's log: one JSON object a line, on standard error, with none of a caller's values."""

import json
import logging
import traceback
from datetime import datetime, timezone
from typing import Any

log = logging.getLogger(__name__)
_STANDARD = {*vars(logging.makeLogRecord({})), "message"}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
        }
        if record.exc_info and (error := record.exc_info[1]):  # its text is left out, as it may quote a caller's value
            line["exception"] = type(error).__name__
            line["traceback"] = [
                f"{frame.filename}:{frame.lineno} in {frame.name}"
                for frame in traceback.extract_tb(error.__traceback__)
            ]
            if isinstance(error, OSError):
                line["reason"] = error.strerror
        return json.dumps(line, default=str)


def configure(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("gausscore_server").setLevel(level.upper())


def report_loop_error(_: object, context: dict[str, Any]) -> None:
    """An event loop's exception handler. The default one prints the arguments and the result of what failed."""
    log.error("a background task failed", exc_info=context.get("exception"))
