"""Log lines: one for each event, as text or JSON, on standard error."""

import logging
import sys
from datetime import UTC, datetime

import msgspec

from relay.cli.text import plain

_COLOURS = {"WARNING": "33", "ERROR": "31", "CRITICAL": "31"}


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = plain(record.getMessage())
        level = f"{record.levelname:<7}"
        if sys.stderr.isatty() and (colour := _COLOURS.get(record.levelname)):
            level = f"\x1b[{colour}m{level}\x1b[0m"
        line = f"{_time(record)} {level} {message}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().encode(errors="backslashreplace").decode()
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return msgspec.json.encode(entry).decode()


def _time(record: logging.LogRecord) -> str:
    return (
        datetime.fromtimestamp(record.created, UTC)
        .isoformat(timespec="milliseconds")
        .replace("+00:00", "Z")
    )


def start_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # Libraries stay at warnings whatever the level: below that, they log URLs and headers.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("relay").setLevel(level.upper())
