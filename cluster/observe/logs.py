"""Logs on standard error, one line a record, as text or JSON."""

import json
import logging
import sys
from datetime import UTC, datetime
from enum import StrEnum

from opentelemetry import trace

from workers.config.errors import printable


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class _Formatter(logging.Formatter):
    def __init__(self, form: LogFormat) -> None:
        super().__init__()
        self._form = form

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        at = at.replace("+00:00", "Z")
        message = record.getMessage()
        current = trace.get_current_span().get_span_context().trace_id
        trace_id = getattr(record, "trace_id", f"{current:032x}" if current else "")
        traceback = self.formatException(record.exc_info) if record.exc_info else ""
        if self._form is LogFormat.JSON:
            entry = {"time": at, "level": record.levelname.lower(), "message": message}
            extras = {"trace_id": trace_id, "traceback": traceback}
            return json.dumps(entry | {name: text for name, text in extras.items() if text})
        # Messages quote the cluster, which must not forge lines or drive the terminal.
        line = f"{at} {record.levelname:<7} {printable(message)}"
        line += f" trace_id={trace_id}" if trace_id else ""
        return f"{line}\n{traceback}" if traceback else line


def configure(form: LogFormat, level: LogLevel) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(form))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("berth").setLevel(level.name)
    # These narrate every retry, with tracebacks. Berth reports each outage once.
    for name in ("celery", "kombu", "opentelemetry", "urllib3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("celery.app.trace").setLevel(logging.ERROR)
