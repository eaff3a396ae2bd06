"""One line for each event, as text or as JSON, with the id of the request that it belongs to."""

import logging
import re
from datetime import UTC, datetime
from typing import Any

import msgspec

from splice.api.routing import Call
from splice.api.tracing import request_id
from splice.model.errors import SpliceError
from splice.model.text import printable

log = logging.getLogger("splice.requests")
_BARE = re.compile(r"[\w./:@-]+", re.ASCII)
_SECRET = re.compile(r"splice_[\w-]{43}")  # a token that someone typed where a name belongs
_GLOBAL_ID = re.compile(r"req-[0-9a-f-]{36}")


def _facts(record: logging.LogRecord) -> dict[str, Any]:
    facts = {"request_id": request_id.get(), **getattr(record, "facts", {})}
    return {name: value for name, value in facts.items() if value is not None}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [_time(record), record.levelname, record.getMessage()]
        for name, value in _facts(record).items():
            words.append(f"{name}={value if _BARE.fullmatch(str(value)) else msgspec.json.encode(value).decode()}")
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else ()
        return "\n  ".join(map(printable, [" ".join(words), *trace]))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = {"time": _time(record), "level": record.levelname.lower(), "logger": record.name, "pid": record.process}
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        message = record.getMessage().encode(errors="backslashreplace").decode()
        return msgspec.json.encode(head | {"message": message} | _facts(record) | trace).decode()


def configure(form: str, requests: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("splice").setLevel(logging.INFO)
    log.setLevel({"all": logging.DEBUG, "changes": logging.INFO, "failures": logging.WARNING}[requests])


def _masked(text: str) -> str:
    return _SECRET.sub("splice_...", text)


def answered(call: Call, seconds: float, refusal: SpliceError | None) -> None:
    """Queries and headers are left out, since a secret may be in them."""
    request, status = call.request, call.response.status_code
    routine = request.method in ("GET", "HEAD", "OPTIONS") or call.caller.host
    # Whoever has no token must not be able to fill the disk, and nor must a caller who is told to slow down.
    quiet = (not call.caller.user or status == 429) if refusal else routine
    level = logging.WARNING if status >= 500 else logging.DEBUG if quiet else logging.INFO
    if log.isEnabledFor(level):
        caller, sent = call.caller, request.get_header("X-OpenStack-Request-Id", default="")
        facts = {
            "status": status,
            "ms": round(seconds * 1000, 2),
            "user": caller.user or None,
            "project": caller.project,
            "client": request.remote_addr,
            "global_request_id": sent if _GLOBAL_ID.fullmatch(sent) else None,  # Nova's, for what led to this call
            "error": refusal and refusal.code,
            "reason": refusal and _masked(str(refusal))[:300],
        }
        log.log(level, "%s %s", request.method, _masked(request.path)[:300], extra={"facts": facts})
