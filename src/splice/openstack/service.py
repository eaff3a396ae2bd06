"""Calling one OpenStack service. keystoneauth is an extra, so it is imported only when it is needed."""

import asyncio
import importlib
import re
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from splice.model.errors import Unavailable, missing_extra


def extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name, "openstack") from None


def log_in(plugin: str, given: Mapping[str, Any], **options: Any) -> Any:
    """A keystoneauth session, from the options of one of its plugins."""
    failures = extra("keystoneauth1.exceptions")
    loader = extra("keystoneauth1.loading").get_plugin_loader(plugin)
    login = loader.load_from_options_getter(lambda option: given.get(option.dest))
    session = extra("keystoneauth1.session").Session(login, app_name="splice", **options)
    plain_get = session.get

    def get(url: str, **more: Any) -> Any:
        """Refused Keystone's own versions, keystoneauth would ask again with the login that it is making, and hang."""
        try:
            return plain_get(url, **more)
        except failures.Unauthorized:
            if url.rstrip("/") == given.get("auth_url", "").rstrip("/"):
                raise failures.DiscoveryFailure(f"{url} wants a token, so it is not Keystone.") from None
            raise

    session.get = get
    return session


def _public(text: str) -> str:
    """Without the user and password of any URL."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


class Refused(Unavailable):
    """The service, or a proxy in front of it, responded with a status other than 2xx."""

    def __init__(self, message: str, answer: int, body: bytes = b"", request_id: str | None = None) -> None:
        super().__init__(message)
        self.answer, self.body, self.request_id = answer, body, request_id


class Service:
    """Every failure is an `Unavailable`. It has threads of its own, so that a hung service holds up no other."""

    def __init__(self, session: Any, name: str, kind: str, version: str | None = None, **where: Any) -> None:
        self.name, self._kind = name, kind
        self._adapter = extra("keystoneauth1.adapter").Adapter(session, service_type=kind, **where)
        self._headers = {"Accept": "application/json"}
        if version:
            self._headers["OpenStack-API-Version"] = f"{kind} {version}"
        self.threads = ThreadPoolExecutor(8, name)

    def request(
        self, method: str, path: str, body: Any = None, none_for: Collection[int] = (), headers: Mapping[str, str] = {}
    ) -> Any:
        """The body of the answer, or None for a status in `none_for`."""
        with self._failures():
            reply = self._send(method, path, none_for, json=body, headers=self._headers | dict(headers))
            if not reply.ok:
                return None
            body = reply.json() if reply.content else None
            return {} if body is None else body  # None is reserved for `none_for`

    async def download(self, path: str) -> AsyncIterator[bytes]:
        run = partial(asyncio.get_running_loop().run_in_executor, self.threads)
        with self._failures(), await run(partial(self._send, "GET", path, (), stream=True)) as reply:
            pieces = reply.iter_content(2**20)
            while piece := await run(next, pieces, b""):
                yield piece

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except extra("keystoneauth1.exceptions").Unauthorized:
            why = "Keystone refuses the login that Splice was given. Check its username and password"
            raise Unavailable(f"Cannot use {self.name}: {why}.") from None
        except (extra("keystoneauth1.exceptions").ClientException, OSError, ValueError) as error:
            raise Unavailable(_public(f"Cannot use {self.name}: {str(error).rstrip('.')}.")) from None

    def _send(self, method: str, path: str, none_for: Collection[int], **options: Any) -> Any:
        self._check_region()
        reply = self._adapter.request(path, method, raise_exc=False, log=False, **options)
        if 200 <= reply.status_code < 300 or reply.status_code in none_for:
            return reply
        said = " ".join(reply.text.split())[:600]
        raise Refused(
            f"{self.name} answered {reply.status_code} to {method} {_public(reply.url)}: {said}",
            reply.status_code,
            reply.content,
            reply.headers.get("X-OpenStack-Request-ID"),
        )

    async def call(self, method: str, path: str, body: Any = None, none_for: Collection[int] = ()) -> Any:
        blocking = partial(self.request, method, path, body, none_for)
        return await asyncio.get_running_loop().run_in_executor(self.threads, blocking)

    def login(self) -> Any:
        """What Keystone says of our own token."""
        return self._adapter.session.auth.get_access(self._adapter.session)

    def _check_region(self) -> None:
        """keystoneauth would take the first, and another region's Nova denies all knowledge of our servers."""
        if not (self._adapter.endpoint_override or self._adapter.region_name or self._kind == "identity"):
            entries = self.login().service_catalog.get_endpoints(service_type=self._kind).values()
            if len({each.get("region_id") for entry in entries for each in entry}) > 1:
                raise Unavailable(f"The catalog has {self.name} in several regions. Give a region_name.")
