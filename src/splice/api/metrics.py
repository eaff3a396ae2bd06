"""/metrics, for Prometheus.

Gauges describe the fleet, so every server gives the same. Histograms and counters describe one server: each of its
workers keeps them in a file, and whichever is scraped adds them up.
"""

import os
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, get_args

import prometheus_client as prometheus
from msgspec.structs import replace
from prometheus_client import values
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from splice.api.auth.identity import Authenticator
from splice.api.auth.policy import MANAGER
from splice.api.routing import Api, Call, Route, Services
from splice.devices import census, health, history
from splice.devices.census import Census
from splice.devices.lifecycle import ArqState, UnitState
from splice.devices.records import Arq, Unit
from splice.devices.state import State
from splice.devices.tokens import Caller
from splice.model.errors import SpliceError
from splice.protocol import Problem

_READ = ("splice:metrics:read", f"role:monitor or {MANAGER}")
_QUICK = (0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 5, 30)
_SLOW = (0.01, 0.1, 0.5, 1, 2.5, 10, 30, 60, 300, 1800, 7200)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_POLL = "/v1/agent/work"  # it takes long by design


class Meters(Collector):
    def __init__(self, state: State, fleet: Census, folder: Path) -> None:
        self._state, self.fleet = state, fleet
        self.is_policy_file_invalid = False
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
        for kind in ("counter", "histogram"):  # the library maps sparse files, which kill the process on a full disk
            with (folder / f"{kind}_{os.getpid()}.db").open("ab") as file:
                file.write(bytes(2**19))
        values.ValueClass = values.MultiProcessValue()  # type: ignore[no-untyped-call]
        self._workers = MultiProcessCollector(None)  # type: ignore[no-untyped-call]
        own: dict[str, Any] = {"namespace": "splice", "registry": None}
        latency = prometheus.Histogram(
            "http_request_seconds", "Time to answer a request.", ["method", "route"], buckets=_QUICK, **own
        )
        answers = prometheus.Counter("http_responses", "Answers by status.", ["status"], **own)
        binds = prometheus.Histogram("bind_seconds", "Time from a bind until it is Bound.", buckets=_SLOW, **own)
        cleanings = prometheus.Histogram(
            "cleaning_seconds", "Time that a unit spent in cleaning.", ["resource_class"], buckets=_SLOW, **own
        )
        self._failures = prometheus.Counter("bind_failures", "Binds that a host could not complete.", **own)
        self._latency, self._answers = lru_cache(None)(latency.labels), lru_cache(None)(answers.labels)
        self._binds, self._cleanings = binds, lru_cache(None)(cleanings.labels)
        for status in (500, 503):  # so that the first one is a rise
            self._answers(status)
        state.arqs.rules.append(self._time_binds)
        state.units.rules.append(self._time_cleanings)

    def answered(self, call: Call, seconds: float) -> None:
        """No label comes from the caller's text, so that nobody can make series without end."""
        method, route = call.request.method, call.request.uri_template
        self._answers(call.response.status_code).inc()
        if route != _POLL:
            known = route and method in _METHODS and call.response.status_code not in (401, 405)
            self._latency(*((method, route) if known else ("other", "other"))).observe(seconds)

    def _time_binds(self, changes: list[tuple[Arq | None, Arq | None]]) -> None:
        for old, new in changes:
            if new and not (old and old.state is new.state):
                if new.state is ArqState.BIND_FAILED:
                    self._state.store.after_commit(self._failures.inc)
                elif new.state is ArqState.BOUND and not new.handle_uuid:
                    waited = old and old.state is ArqState.BIND_STARTED and (new.updated or 0) - (old.updated or 0)
                    self._state.store.after_commit(partial(self._binds.observe, max(0, waited or 0)))

    def _time_cleanings(self, changes: list[tuple[Unit | None, Unit | None]]) -> None:
        for old, new in changes:
            if old and old.state is UnitState.CLEANING and history.ended(old, new):
                seconds = max(0, self._state.clock() - history.began(old))
                self._state.store.after_commit(partial(self._cleanings(old.shape).observe, seconds))

    def collect(self) -> Iterator[Metric]:
        cards, statuses, now = self.fleet.cards(), self.fleet.statuses(), self._state.clock()
        hosts = {(status,): statuses[status] for status in ("up", "silent", "drained", "waiting")}
        yield _gauge("hosts", "Hosts by state. The agent of a silent one has not been heard.", ["state"], hosts)
        devices = Counter({(each.kind, condition): 0 for each in cards for condition in get_args(census.Condition)})
        for each, n in cards.items():
            devices[each.kind, each.condition] += n
        yield _gauge("devices", "Devices by kind and state.", ["kind", "state"], devices)
        description = "Devices that do not work, whatever their state."
        yield _gauge("failed_devices", description, ["kind", "cause", "held"], _count_failed_devices(cards))
        description = "Hosts whose agent reports that they do not work, whatever their state."
        yield _gauge("failed_hosts", description, [], {(): self.fleet.count_failed_hosts()})
        classes = census.units(cards)
        units = {(name, status): each[status] for name, each in classes.items() for status in census.UNIT_STATES}
        yield _gauge(
            "units", "Units by class and state. Their sum is the capacity.", ["resource_class", "state"], units
        )
        longest = {
            (status.value,): max([0, *(now - each[status] for each in self.fleet.oldest.values() if status in each)])
            for status in (UnitState.PREPARING, UnitState.CLEANING, UnitState.QUARANTINED)
        }
        yield _gauge("longest_wait_seconds", "The longest that a unit has now been in a state.", ["state"], longest)
        description = "1 if this server refused the last edit of its policy file, and keeps the rules from before."
        yield _gauge("policy_file_invalid", description, [], {(): int(self.is_policy_file_invalid)})
        yield from self._workers.collect()  # type: ignore[no-untyped-call]


def _count_failed_devices(cards: Counter[census.Card]) -> Counter[tuple[str, ...]]:
    label_values = product({card.kind for card in cards}, get_args(health.Cause), ("false", "true"))
    counts = Counter[tuple[str, ...]](dict.fromkeys(sorted(label_values), 0))
    for card, count in cards.items():
        if card.failure:
            counts[card.kind, card.failure, "true" if card.is_held else "false"] += count
    return counts


def _gauge(name: str, meaning: str, labels: list[str], samples: dict[Any, Any]) -> Metric:
    gauge = GaugeMetricFamily(f"splice_{name}", meaning, labels=labels)
    for key, value in samples.items():
        gauge.add_metric(key, value)
    return gauge


async def get_metrics(meters: Meters, call: Call) -> bytes:
    await meters.fleet.settle()
    meters.is_policy_file_invalid = call.services.policy.reload_error is not None
    return prometheus.generate_latest(meters)


class MetricsApi(Api):
    routes = (Route("GET", "/", get_metrics, _READ, media="text/plain; version=0.0.4; charset=utf-8"),)

    def __init__(self, services: Services, authenticate: Authenticator, meters: Meters) -> None:
        super().__init__(services, "/metrics", authenticate)
        self._meters = meters

    def adapt(self, route: Route) -> Route:
        return replace(route, handler=partial(route.handler, self._meters))

    async def identify(self, call: Call) -> Caller:
        """Every Prometheus can send a bearer token, but only the newer ones a header of our choosing."""
        scheme, _, token = call.request.get_header("Authorization", default="").partition(" ")
        if scheme.lower() == "bearer":
            return await self.authenticate(call.request, token.strip())
        return await super().identify(call)

    def refuse(self, call: Call, error: SpliceError) -> object:
        return Problem(error.code, str(error))
