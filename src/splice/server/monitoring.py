"""One worker's history, metrics, request log and dashboard."""

import logging
import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from falcon.asgi import App

from splice.api.auth.identity import Authenticator
from splice.api.dashboard.routes import DashboardApi
from splice.api.metrics import Meters, MetricsApi
from splice.api.routing import Call, Services
from splice.devices import health, history, offering, usage
from splice.devices.census import Census
from splice.devices.lifecycle import UnitState
from splice.devices.records import Device, Host, Unit
from splice.instances.state import GuestState
from splice.ledger.headroom import Headroom
from splice.model.errors import SpliceError
from splice.server import logs
from splice.server.config import Config

log = logging.getLogger("splice.fleet")
RULES = [route.rule for route in (*MetricsApi.routes, *DashboardApi.routes) if route.rule]


def _folder(config: Config) -> Path:
    return config.folder / f"metrics-{config.address[1]}"


def start_afresh(config: Config) -> None:
    """Drop the counts of an earlier run. Once, before the first worker."""
    shutil.rmtree(_folder(config), ignore_errors=True)


class Monitoring:
    """Made before the state is first read, so that it hears of every record."""

    def __init__(self, state: GuestState, config: Config) -> None:
        self._state, self._config, self._fleet = state, config, Census(state)
        _folder(config).mkdir(0o700, parents=True, exist_ok=True)
        self._meters = Meters(state, self._fleet, _folder(config))
        state.spans.keep = config.history_days * usage.DAY
        history.keep(state)
        state.hosts.rules.append(self._tell_of_hosts)
        health.watch_failures(state, self._log_device_health)
        state.units.rules.append(self._tell_of_units)

    def mount(self, app: App, services: Services, authenticate: Authenticator) -> None:
        services.observe = self._answered
        prefix = "/dashboard" if self._config.only else ""
        DashboardApi(services, prefix, authenticate, self._fleet, Headroom(self._state)).mount(app)
        MetricsApi(services, authenticate, self._meters).mount(app)

    def chores(self) -> list[tuple[float, Callable[[], Awaitable[None]]]]:
        return [
            (5, self._fleet.settle),
            (10, partial(usage.tally_today, self._state)),
            (600, partial(usage.sum_up, self._state)),
        ]

    def _answered(self, call: Call, seconds: float, refusal: SpliceError | None) -> None:
        self._meters.answered(call, seconds)
        logs.answered(call, seconds, refusal)

    def _tell(self, level: int, message: str, host: str, **facts: object) -> None:
        extra = {"facts": {"host": self._state.hosts[host].name, **facts}}
        self._state.store.after_commit(partial(log.log, level, message, extra=extra))

    def _tell_of_hosts(self, changes: list[tuple[Host | None, Host | None]]) -> None:
        for old, new in changes:
            if old and new and old.silent != new.silent:
                told = (logging.WARNING, "An agent is silent.") if new.silent else (logging.INFO, "An agent is back.")
                self._tell(*told, new.uuid, reason=new.problem)
            old_failure, failure = (host and health.get_host_failure(host) for host in (old, new))
            if new and failure and not old_failure:
                self._tell(logging.ERROR, "A host has failed.", new.uuid, reason=failure)
            elif new and old_failure and not failure:
                self._tell(logging.INFO, "A host has recovered.", new.uuid)

    def _log_device_health(self, device: Device, _: health.Failure | None, failure: health.Failure | None) -> None:
        address = device.report.address
        if failure is None:
            self._tell(logging.INFO, "A device has recovered.", device.host, address=address)
            return
        consumers = ",".join(sorted(offering.holders(self._state, device))) or None
        message = "A device has gone missing." if failure.cause == "missing" else "A device has failed."
        level = logging.ERROR if consumers else logging.WARNING
        self._tell(level, message, device.host, address=address, reason=failure.reason, consumers=consumers)

    def _tell_of_units(self, changes: list[tuple[Unit | None, Unit | None]]) -> None:
        for old, new in changes:
            if new and new.state is UnitState.QUARANTINED and not (old and old.state is new.state):
                address = self._state.devices[self._state.deployables[new.deployable].device].report.address
                self._tell(logging.WARNING, "A unit is quarantined.", new.host, address=address, reason=new.detail)
