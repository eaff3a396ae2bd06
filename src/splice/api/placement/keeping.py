"""Which answers of the Placement API are kept for `splice explain`: those that Nova shows as "No valid host"."""

from splice.api.routing import Call
from splice.model.errors import Invalid, OverQuota, SpliceError


def keep(call: Call, error: SpliceError | None) -> None:
    """Called with every answer."""
    asked = call.request.path.endswith("/allocation_candidates")
    empty = asked and (call.response.data or b"").startswith(b'{"allocation_requests":[]')
    if empty or isinstance(error, OverQuota) or (asked and isinstance(error, Invalid)):
        theirs, query = call.request.get_header("X-OpenStack-Request-Id"), call.request.query_string if asked else None
        call.state.disappointments.keep(call.id, theirs, query, call.version, str(error) if error else None)
