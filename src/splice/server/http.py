"""The HTTP server, and its limits on what comes before a request's body.

It runs on the worker's own event loop. A server with threads of its own hands each request back and forth between
them, and every hand-over waits for the GIL and for a core.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from typing import Any, cast

import httptools
import uvicorn
from falcon.asgi import App, Request, Response
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from splice.api.limits import Refusal
from splice.model.errors import Invalid

MAX_URL, MAX_HEAD = 2**16 - 1, 2**18
# For a request's head to arrive, from the connection or the last answer. Not 60, at which Nova would race with it.
HEAD_SECONDS = 75
READ_SECONDS = 600  # for a slow reader to take what has been sent
_GRACE = 5  # seconds for requests in flight at a stop
_LONG_HEAD = 431, f"The headers are over {MAX_HEAD >> 10} KiB."


class _Gathering:
    """A transport that sends an answer's head and body together, which wakes the client once."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._parts = transport, list[bytes]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def write(self, data: bytes) -> None:
        if not self._parts:
            asyncio.get_running_loop().call_soon(self._flush)
        self._parts.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        parts, self._parts = self._parts, []
        if parts and not self.is_closing():
            self._transport.writelines(parts)


class _Protocol(HttpToolsProtocol):
    """Uvicorn's own takes a head of any size, waits for it without end, and drops a body that comes with `Upgrade`."""

    _pending = 0  # bytes since the last that were of a body, or ended a head
    _stalled: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Gathering(transport)))
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.resume_writing()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled = self.loop.call_later(READ_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stalled:
            self._stalled.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        self._pending += len(data)
        try:
            while data and not self.transport.is_closing():
                data = self._parse(data)
        except httptools.HttpParserError as error:
            if isinstance(cause := error.__context__ or error, Refusal):
                self._refuse(cause.status, str(cause))
            else:
                why = cause if isinstance(cause, httptools.HttpParserError) else "It needs a path, in ASCII"
                self._refuse(400, f"The request is not valid HTTP. {why}.")
        if self._pending > MAX_HEAD:
            self._refuse(*_LONG_HEAD)

    def _parse(self, data: bytes | memoryview) -> bytes:
        """Returns what is to be parsed again. The parser stops at an offer to upgrade, so that is taken out."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            lines = [start, *(b"%b: %b" % each for each in self.headers if each[0] != b"upgrade")]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[offer.args[0] :]])
        return b""

    def _should_upgrade(self) -> bool:
        return True  # or else the request would be started without its body

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_URL:
            raise Refusal(414, "The URL is over 64 KiB. Ask for less in one request.")

    def on_headers_complete(self) -> None:
        if self._pending > MAX_HEAD and sum(len(name) + len(value) for name, value in self.headers) > MAX_HEAD:
            raise Refusal(*_LONG_HEAD)
        if self.parser.get_http_version() not in ("1.0", "1.1"):
            raise Refusal(505, "Splice speaks HTTP/1.1.")
        if self.parser.get_method() == b"CONNECT":
            raise Refusal(400, "Splice is not a proxy.")
        self._pending = 0
        self._unset_keepalive_if_required()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending = 0
        super().on_body(body)

    def _refuse(self, status: int, reason: str) -> None:
        if self.cycle and not (self.cycle.response_complete or self.cycle.more_body):
            self.cycle.keep_alive = False  # the request before this one is whole, and gets its own answer
            self.flow.pause_reading()
        elif not self.transport.is_closing():
            text = reason.encode(errors="replace")
            head = b"content-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(text)
            self.transport.write(STATUS_LINE[status] + head + text)
            self.transport.close()


async def _answer(app: App[Request, Response], scope: Any, receive: Any, send: Any) -> None:
    """Falcon would wait for a body before any limit applies, and take one that is cut off for the whole."""
    begun = False

    async def received() -> Any:
        nonlocal begun
        if not begun:
            begun = True
            return {"type": "http.request", "more_body": True}
        if (event := await receive())["type"] == "http.disconnect":
            raise Invalid("The connection ended before the body did.")
        return event

    await app(scope, received, send)


async def serve(
    app: App[Request, Response], listener: socket.socket, tls: ssl.SSLContext | None, stop: asyncio.Event
) -> None:
    """Until `stop`, and then while answers are still on their way."""
    config = uvicorn.Config(
        partial(_answer, app),
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=HEAD_SECONDS,
        reset_contextvars=True,
    )
    state, loop = ServerState(), asyncio.get_running_loop()
    server = await loop.create_server(
        partial(_Protocol, config, state, {}),
        sock=listener,
        backlog=4096,
        ssl=tls,
        ssl_shutdown_timeout=READ_SECONDS if tls else None,
    )
    while not stop.is_set():
        state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), 1)
    server.close()
    for connection in list(state.connections):
        connection.shutdown()
    deadline = loop.time() + _GRACE
    while loop.time() < deadline:  # not until they are closed, for which an idle TLS client would have to answer
        await asyncio.sleep(0.02)
        if not (state.tasks or any(each.transport.get_write_buffer_size() for each in state.connections)):
            break
