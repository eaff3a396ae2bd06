"""Finding the server and calling its native API. The client and the agent both speak through this."""

import io
import os
import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import urllib3

from splice.explanation import ExplainedProblem
from splice.model import errors

_REFUSALS: dict[int, type[errors.SpliceError]] = {
    kind.status: kind
    for kind in (
        errors.Invalid,
        errors.Unauthenticated,
        errors.Forbidden,
        errors.NotFound,
        errors.Conflict,
        errors.Unavailable,
    )
}
_BY_CODE = {kind.code: kind for kind in (errors.NoFit, errors.OverQuota)}


class LocalServer(msgspec.Struct):
    """What a server leaves behind so that its own user's commands find it."""

    url: str
    token_file: str
    fingerprint: str | None = None  # of its certificate


def state_home() -> Path:
    """The folder under which this user's server, agent and simulator keep their state by default."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "splice"


def local_server_file() -> Path:
    return state_home() / "local-server.json"


def _local_server() -> LocalServer | None:
    try:
        return msgspec.json.decode(local_server_file().read_bytes(), type=LocalServer)
    except OSError, msgspec.DecodeError:
        return None


def split(urls: str) -> list[str]:
    """Those of equal servers, separated by commas or spaces."""
    return [each.rstrip("/") for each in re.findall(r"[^\s,]+", urls)]


def find_url(url: str | None = None) -> str:
    """The servers' URLs: as given, else from SPLICE_URL, else the local server's."""
    if found := ",".join(split(url or os.environ.get("SPLICE_URL", ""))) or ((local := _local_server()) and local.url):
        return found
    raise errors.Invalid("No server is known. Start one with `splice serve`, or set SPLICE_URL and SPLICE_TOKEN.")


def locate(url: str | None = None, token: str | None = None) -> tuple[str, str | None]:
    """The servers' URLs, and a token: as given, else from SPLICE_TOKEN, else the local server's."""
    url, token = find_url(url), os.environ.get("SPLICE_TOKEN") if token is None else token
    if token is not None and not (token := token.strip()):  # a script that failed to get one must not become the admin
        raise errors.Unauthenticated("The token is empty. Give one or, for the local server's, leave it unset.")
    if token is None and (local := _local_server()) and url == local.url:  # the admin token goes to no other server
        with suppress(OSError):
            token = Path(local.token_file).read_text("utf-8-sig", "replace").strip()
    return url, token


def _pool(url: str, ca: str | None) -> urllib3.PoolManager:
    trust: dict[str, Any] = {}
    if not url.startswith(("http://", "https://")):
        raise errors.Invalid(f"The server's URL {url!r} must start with http:// or https://.")
    if url.startswith("https://"):
        if (local := _local_server()) and local.url == url and not ca:
            trust = {"assert_fingerprint": local.fingerprint, "cert_reqs": "NONE"}
        elif ca:
            try:
                trust = {"ssl_context": ssl.create_default_context(cafile=Path(ca).expanduser())}
            except OSError as error:
                raise errors.Invalid(f"Cannot read PEM certificates from {ca}: {error.strerror}.") from None
    return urllib3.PoolManager(maxsize=32, retries=False, **trust)


class _Untouched(errors.Unavailable):
    """This server has changed nothing, so another may be asked."""


class Connection:
    """Keep-alive calls to one of several equal servers. Threads may share it. Every failure is a `SpliceError`.

    It stays with a server until that fails. A call then goes to the next, unless it may have changed something:
    that raises `Unavailable` with the code `outcome_unknown`.
    """

    def __init__(self, url: str, token: str | None, ca: str | None = None) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise errors.Invalid("The token holds characters that no token has. Copy it again.")
        self.url, self._order = url, split(url) or [url]
        self.headers = {"X-Auth-Token": token} if token else {}
        self._pools = {each: _pool(each, ca or os.environ.get("SPLICE_CA")) for each in self._order}
        self._trusted_until = 0.0

    def call[T](
        self,
        method: str,
        path: str,
        answer: type[T],
        body: Any = None,
        timeout: float = 30,
        into: Callable[[bytes], object] | None = None,
    ) -> T:
        """Send `body` to `/v1` + `path`, and decode the reply as `answer` (`NoneType` if there is none).

        A body that is an open file is sent as it is. With `into`, the reply is given to that in pieces instead.
        """
        if len(self._order) > 1 and time.monotonic() > self._trusted_until:
            self._sound_out()
        failures = []
        for url in self._order:
            try:
                result = self._ask(url, method, path, answer, body, timeout, into)
                self._trusted_until = time.monotonic() + 5
                return result
            except _Untouched as error:
                failures.append(error)
        raise errors.Unavailable(" ".join(dict.fromkeys(map(str, failures))), failures[-1].code)

    def _sound_out(self) -> None:
        """A stalled server still accepts connections, and a change that is sent to it cannot be taken back."""
        for url in self._order:
            with suppress(urllib3.exceptions.HTTPError):
                if self._pools[url].request("GET", f"{url}/healthz", timeout=2).status == 200:
                    return
            self._leave(url)

    def _leave(self, url: str) -> None:
        self._order, self._trusted_until = [*(each for each in self._order if each != url), url], 0

    def _ask[T](
        self,
        url: str,
        method: str,
        path: str,
        answer: type[T],
        body: Any,
        timeout: float,
        into: Callable[..., Any] | None,
    ) -> T:
        if raw := isinstance(body, io.IOBase):
            body.seek(0)
        data = body if raw or body is None else msgspec.json.encode(body)
        headers = self.headers | {"Content-Type": "application/octet-stream" if raw else "application/json"}
        harmless, limit = method == "GET", urllib3.Timeout(connect=timeout if raw else min(5, timeout), read=timeout)
        try:
            reply = self._pools[url].urlopen(
                method, f"{url}/v1{path}", False, body=data, headers=headers, timeout=limit, preload_content=not into
            )
            if into and reply.status < 300:
                harmless = False
                for piece in reply.stream(2**20):
                    into(piece)
            if reply.status < 300:
                return msgspec.json.decode(reply.data or b"null", type=answer)
            problem = msgspec.json.decode(reply.data, type=ExplainedProblem)
        except urllib3.exceptions.HTTPError as error:
            cause = error.__cause__ or error
            if isinstance(error, urllib3.exceptions.SSLError) and re.search(
                "CERTIFICATE|Fingerprint|WRONG_V", str(error)
            ):
                harmless, why = True, f"Cannot use TLS with {url}: {error}. Check the URL, and SPLICE_CA or `ca_file`."
            else:
                harmless |= isinstance(
                    error, urllib3.exceptions.ConnectTimeoutError | urllib3.exceptions.LocationValueError
                )
                why = f"Cannot reach Splice at {url}: {cause}. Is it running?"
        except msgspec.DecodeError:
            harmless |= 300 <= reply.status < 500
            why = f"{url} gave HTTP {reply.status}, but not as Splice's native API."
        else:
            if problem.code == "no_database":
                self._leave(url)
                raise _Untouched(problem.message, problem.code)
            kind = _BY_CODE.get(problem.code) or _REFUSALS.get(reply.status, errors.SpliceError)
            raise kind(problem.message, problem.code, problem.explanation)
        self._leave(url)
        if harmless:
            raise _Untouched(why)
        raise errors.Unavailable(f"{why} It may have carried out the call: look, then retry.", "outcome_unknown")

    def close(self) -> None:
        for pool in self._pools.values():
            pool.clear()
