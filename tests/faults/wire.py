"""HTTP for load that must cost little beside the servers: 10,000 connections in one process."""

import asyncio
import re

import msgspec

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_HEADERS = "Host: splice\r\nContent-Type: application/json\r\nOpenStack-API-Version: placement 1.39, accelerator 2.3"


class Wire:
    """Keep-alive calls to one port on loopback. Nothing is ever sent twice."""

    def __init__(self, port, token):
        self.port, self._headers, self._idle = port, f"{_HEADERS}\r\nX-Auth-Token: {token}", []

    async def call(self, method, path, body=None, timeout=30):
        """The status and the body. The status is 0 if no answer came, and None if nothing was sent."""
        data = b"" if body is None else msgspec.json.encode(body)
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}\r\nContent-Length: {len(data)}\r\n\r\n"
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        writer = None
        try:
            async with asyncio.timeout(timeout):
                reader, writer = (
                    self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self.port)
                )
                writer.write(head.encode() + data)
                top = await reader.readuntil(b"\r\n\r\n")
                answer = await reader.readexactly(int(length[1])) if (length := _LENGTH.search(top)) else b""
        except OSError, EOFError:
            if writer is None:
                return None, b""
            writer.close()
            return 0, b""
        self._idle.append((reader, writer))
        return int(top[9:12]), answer

    def close(self):
        while self._idle:
            self._idle.pop()[1].close()
