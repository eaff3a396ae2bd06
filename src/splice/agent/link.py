"""The agent's side of the protocol. It dials out, and listens on nothing."""

import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from urllib.parse import quote

from msgspec.structs import replace

from splice.hosting import GuestReport, HostWork
from splice.model.errors import Conflict, SpliceError, Unauthenticated, Unavailable
from splice.protocol import AGENT_ID_HEADER, AGENT_PROBLEM_HEADER, Enrolment, Outcome, Report
from splice.transport import Connection, split


class Link:
    """`token` is asked for only when the host has to enrol, so its file may be removed afterwards."""

    def __init__(
        self, url: str, secret: str, token: Callable[[], str | None], ca: str | None = None, agent_id: str = ""
    ) -> None:
        urls = split(url)
        random.shuffle(urls)  # so that agents spread over the servers
        self._own, self._secret, self._token, self._ca = Connection(",".join(urls), secret, ca), secret, token, ca
        self._sent = 0.0
        self._agent_id = agent_id
        self._problems: dict[str, str] = {}  # by source
        self._headers_lock = threading.Lock()
        self._update_headers()

    def set_secret(self, secret: str) -> None:
        self._secret = secret
        self._update_headers()

    def set_problem(self, source: str, problem: str | None) -> None:
        """Send `problem` with every call, or with None stop doing so. The server withholds a host that has one."""
        self._problems[source] = problem or ""
        self._update_headers()

    def announce_problem(self, source: str, problem: str) -> None:
        """`set_problem`, without waiting for the current poll to end."""
        self.set_problem(source, problem)
        with suppress(SpliceError):  # then the next poll that succeeds carries it
            self.work()

    def _update_headers(self) -> None:
        with self._headers_lock:
            headers = {"X-Auth-Token": self._secret, AGENT_ID_HEADER: self._agent_id}
            if problem := next(filter(None, list(self._problems.values())), None):
                headers[AGENT_PROBLEM_HEADER] = quote(problem[:500], errors="replace")
            self._own.headers = headers

    def work(self, seen: str = "") -> HostWork:
        """The host's tasks, as soon as their version is not `seen`."""
        return self._own.call("GET", f"/agent/work?seen={quote(seen)}", HostWork, timeout=30)

    def report(self, report: Report) -> None:
        self._send_report("/agent/report", report)

    def outcomes(self, outcomes: list[Outcome]) -> None:
        self._own.call("POST", "/agent/outcomes", NoneType, outcomes)

    def bitstream(self, name: str, into: Callable[[bytes], object]) -> None:
        self._own.call("GET", f"/agent/bitstreams/{quote(name, safe='')}", NoneType, into=into)

    def guests(self, report: GuestReport) -> None:
        self._send_report("/agent/guests", report)

    def _send_report(self, path: str, report: Report | GuestReport) -> None:
        """While a report fails, the server's view of the host is stale, and polls say so."""
        self.set_problem(path, None)
        try:
            self._put(path, report)
        except Unavailable as error:
            self.set_problem(path, f"Its report was not delivered: {error}")
            raise
        except SpliceError as error:
            if not isinstance(error, Unauthenticated) and error.code != "stale_tasks":
                self.announce_problem(path, f"Its report was refused: {error}")
            raise

    def _put(self, path: str, report: Report | GuestReport) -> None:
        """Only a report whose sender has given up can be late. If this one is, our clock was set back."""
        for tries_left in reversed(range(12)):
            self._sent = max(time.time(), self._sent + 0.001)
            try:
                self._own.call("PUT", path, NoneType, replace(report, sent=self._sent))
                return
            except Conflict as refusal:
                if not tries_left or refusal.code != "late_report":
                    raise
                self._sent += 4 * (self._sent - time.time()) + 60

    def enrol(self, name: str) -> None:
        if not (token := self._token()):
            raise Unauthenticated(
                f"{self._own.url} does not know this host. Make a token with the role enrol (`splice token create`), "
                "and put it in the file that `token_file` names, or in SPLICE_TOKEN."
            )
        connection = Connection(self._own.url, token, self._ca)
        try:
            connection.call("POST", "/agent/enrol", NoneType, Enrolment(name, self._secret))
        finally:
            connection.close()

    def close(self) -> None:
        self._own.close()
