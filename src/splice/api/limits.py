"""The limits on what a request may send."""

import asyncio

from falcon.asgi import Request

from splice.model.errors import Invalid, SpliceError

MAX_BODY = 2**20
MAX_DEPTH = 32  # of JSON
MAX_BATCH = 1000
PATIENCE = 60  # seconds for each MiB that a route allows
_FLAT = bytes(set(range(256)) - set(b'[]{}"'))
_BRACKETS = bytes.maketrans(b"{}", b"[]")


class Refusal(SpliceError):
    """A refusal that is about HTTP itself."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message, "invalid")
        self.status = status


async def read(request: Request, most: int) -> bytes:
    if (request.content_length or 0) <= most:
        try:
            async with asyncio.timeout(PATIENCE * max(1, most >> 20)):
                if len(body := await request.stream.read(most + 1)) <= most:
                    return body
        except TimeoutError:
            raise Refusal(408, "The body did not arrive in time. Send the request again.") from None
    raise Refusal(413, f"The body is over {most / 2**20:g} MiB, the most for this route. Send it in parts.")


def check_depth(json: bytes) -> None:
    """Works on the bytes, so that no parser recurses first. What is not JSON at all is left to the parser."""
    if json.count(b"[") + json.count(b"{") > MAX_DEPTH:
        marks = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACKETS, _FLAT).replace(b'""', b"")
        brackets = b"".join(marks.split(b'"')[::2])
        for _ in range(MAX_DEPTH):
            brackets = brackets.replace(b"[]", b"")
        if b"[]" in brackets or b"[" * MAX_DEPTH in brackets:
            raise Invalid(f"The body is nested more than {MAX_DEPTH} levels deep.")
