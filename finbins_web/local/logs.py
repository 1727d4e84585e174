"""Log records as JSON Lines, without any firm's data."""

import datetime
import json
import logging
import traceback
from typing import Any

# The only attributes of `extra` that are written.
_EXTRA_FIELDS = ("version", "alert", "measure", "job", "kind", "seconds", "status_code")


class JsonLinesFormatter(logging.Formatter):
    """Writes an exception's type and frames but not its message, which may quote a firm's data."""

    def format(self, record: logging.LogRecord) -> str:
        created_at = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        entry: dict[str, Any] = {
            "time": created_at.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": _format_event(record),
        }
        entry |= {name: getattr(record, name) for name in _EXTRA_FIELDS if hasattr(record, name)}
        if record.exc_info and record.exc_info[0]:
            exception_type, _, exception_traceback = record.exc_info
            entry["error"] = exception_type.__name__
            entry["traceback"] = [
                f"{frame.filename}:{frame.lineno} in {frame.name}"
                for frame in traceback.extract_tb(exception_traceback)
            ]
        return json.dumps(entry, default=str)


def _format_event(record: logging.LogRecord) -> str:
    if hasattr(record, "request"):
        # The route and not the path, which may contain a firm's id.
        match = getattr(record.request, "resolver_match", None)
        return f"Error in {match.route if match else 'a request'}"
    if record.exc_info and not record.name.startswith("finbins_web."):
        return "Unexpected error"  # Celery, for one, repeats the exception's message in its own.
    if isinstance(record.args, tuple) and record.args:
        redacted_arguments = (
            type(value).__name__ if isinstance(value, Exception) else value for value in record.args
        )
        return str(record.msg) % tuple(redacted_arguments)
    return record.getMessage()
