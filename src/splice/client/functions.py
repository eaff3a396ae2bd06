"""Functions and bitstreams."""

import hashlib
from collections.abc import Mapping, Sequence
from io import BufferedIOBase
from types import NoneType
from urllib.parse import urlencode

from splice.client.base import Base, part
from splice.client.paging import every
from splice.protocol import BitstreamView, DeviceView, FunctionSpec, FunctionView, LoadSpec


class Functions(Base):
    def create_function(
        self,
        name: str,
        groups: Sequence[Mapping[str, str | int]] = (),
        bitstreams: Sequence[str] = (),
        description: str | None = None,
        replace: bool = False,
    ) -> FunctionView:
        """From groups, the best first, and the ids of a bitstream for each kind of region."""
        spec = FunctionSpec(name, [dict(group) for group in groups], list(bitstreams), description)
        return self._call("POST", "/functions" + "?replace=true" * replace, FunctionView, spec)

    def functions(self) -> list[FunctionView]:
        return every(self._call, "/functions", FunctionView)

    def function(self, name: str) -> FunctionView:
        return self._call("GET", f"/functions/{part(name)}", FunctionView)

    def delete_function(self, name: str) -> None:
        self._call("DELETE", f"/functions/{part(name)}", NoneType)

    def upload_bitstream(
        self, name: str, file: BufferedIOBase, sha256: str = "", function_id: str = "", function_name: str = ""
    ) -> BitstreamView:
        """The server checks what arrives against `sha256`, by default that of the file."""
        sha256 = sha256 or hashlib.file_digest(file, "sha256").hexdigest()
        given = {"sha256": sha256, "function_id": function_id, "function_name": function_name}
        query = urlencode({key: value for key, value in given.items() if value})
        return self._call("PUT", f"/bitstreams/{part(name)}?{query}", BitstreamView, file, timeout=600)

    def bitstreams(self) -> list[BitstreamView]:
        return every(self._call, "/bitstreams", BitstreamView)

    def bitstream(self, name: str) -> BitstreamView:
        return self._call("GET", f"/bitstreams/{part(name)}", BitstreamView)

    def delete_bitstream(self, name: str) -> None:
        self._call("DELETE", f"/bitstreams/{part(name)}", NoneType, timeout=600)

    def program(self, device: str, bitstream: str) -> DeviceView:
        """Load a bitstream into a free region, and wait for that."""
        return self._call("POST", f"/devices/{part(device)}/program", DeviceView, LoadSpec(bitstream), timeout=3700)
