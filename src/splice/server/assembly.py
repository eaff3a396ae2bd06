"""One worker's state, APIs and background work."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import falcon
from falcon.asgi import App

from splice.api.accelerator.routes import AcceleratorApi
from splice.api.auth import identity, policy
from splice.api.native.routes import REQUESTER, HealthApi, NativeApi
from splice.api.placement.routes import PlacementApi
from splice.api.routing import Services
from splice.devices import upkeep
from splice.devices.liveness import Liveness
from splice.devices.record_limits import enforce_record_limits
from splice.instances import maintenance, operations
from splice.instances.records import Hypervisor, Instance
from splice.instances.state import GuestState
from splice.model.errors import Unavailable
from splice.openstack.cloud import Cloud
from splice.openstack.link import Link
from splice.openstack.service import extra
from splice.server import monitoring
from splice.server.config import Config
from splice.store.database import Database
from splice.store.lease import TERM, Lease
from splice.store.store import Store

log = logging.getLogger(__name__)
Chore = Callable[[], Awaitable[None] | None]


class Worker:
    def __init__(self, config: Config) -> None:
        self.config = config
        rules = [route.rule for api in (PlacementApi, AcceleratorApi, NativeApi) for route in api.routes if route.rule]
        rules.append((REQUESTER, policy.ADMIN if config.auth == "keystone" else policy.MEMBER))
        self.policy = policy.Policy(
            rules + monitoring.RULES, Path(config.policy).expanduser() if config.policy else None
        )
        self.store = Store(Database(config.database_url))
        self.lease = Lease(self.store.aside, f"{socket.gethostname()} {config.listen}")
        beside = config.auth == "keystone" and config.only == "accelerator"
        self.state = GuestState(self.store, time.time, config.auth == "keystone" and not beside, beside)
        self.state.forest.policy = config.scheduling
        self.state.confirm_after = config.confirm_after
        enforce_record_limits(self.state)
        self.monitoring = monitoring.Monitoring(self.state, config)
        self.openstack = None
        if config.keystone:
            extra("keystonemiddleware")
            cloud = Cloud(config.keystone, config.nova, config.neutron, config.placement.endpoint_override)
            self.openstack = Link(self.state, cloud, config.nova, config.placement)
        self.liveness = Liveness(self.state, config.silent_after, partial(operations.tasks, self.state))
        self.state.instances.watchers.append(self._wake_hosts)
        self.state.hypervisors.watchers.append(self._wake_hypervisor)
        self._pruned_next = 0
        gc.disable()  # loading makes no garbage, and collections during it would double its time
        self.store.refresh()
        self.state.forest.settle()
        if self.state.quotas.table.rows:  # or else each project's first claim would wait while its use is added up
            for project in {each.project for each in self.state.consumers.all()}:
                self.state.quotas.used(project)
        gc.freeze()
        gc.set_threshold(25_000)  # at 700, each batch of heartbeats would have every waiting poll scanned
        gc.enable()

    def app(self) -> App:
        config, only = self.config, self.config.only
        cors = bool(config.cors_origins)
        services = Services(self.state, self.liveness, self.policy, only != "placement", only != "accelerator", cors)
        if keystone := config.keystone:
            services.openstack = self.openstack
            services.challenge = f'Keystone uri="{keystone.www_authenticate_uri or keystone.auth_url}"'
        origins = "*" if "*" in config.cors_origins else config.cors_origins
        exposed = ["openstack-api-version", "x-openstack-request-id", "location"]
        app = App(middleware=[falcon.CORSMiddleware(origins, exposed)] if cors else [])
        app.req_options.strip_url_path_trailing_slash = True
        app.resp_options.default_media_type = None  # type: ignore[assignment]  # no body, no Content-Type
        others = self._others("accelerator")
        native = identity.by_token(self.state, others)
        self.monitoring.mount(app, services, native)
        if services.serves_placement:
            PlacementApi(services, "" if only else "/placement", self._others("placement") or native).mount(app)
        if services.serves_accelerators:
            AcceleratorApi(services, "" if only else "/accelerator", others or native).mount(app)
        NativeApi(services, "/v1", native).mount(app)
        HealthApi(services, "/healthz", native).mount(app)
        return app

    def _others(self, kind: str) -> identity.Authenticator | None:
        """What checks the tokens that are not Splice's own, for a service type of the catalog."""
        if self.openstack and self.config.keystone:
            from splice.api.auth.keystone import KeystoneTokens

            return KeystoneTokens(self.openstack.cloud.keystone, self.config.keystone, kind)
        return identity.by_headers if self.config.auth == "headers" else None

    def start_chores(self, first: bool) -> list[asyncio.Task[None]]:
        """`tidy` and `reconcile_instances` look before they write, so any worker may run them."""
        alone = self.config.workers == 1 and self.store.database.local
        chores: list[tuple[float, Chore]] = [
            (0.25 if alone else 0.05, self._catch_up),  # so that other workers' writes wake agents
            (0.5, lambda: upkeep.tidy(self.state)),
            (0.5, partial(maintenance.reconcile_instances, self.state)),
            (min(5, self.config.silent_after / 4), lambda: self.liveness.check(self.lease.held)),
            (2, self.policy.reload),
            *self.monitoring.chores(),
        ]
        if first:
            once: list[tuple[float, Chore]] = [
                (600, lambda: self.store.write(upkeep.expire_abandoned, self.state)),
                (60, self._prune),
                (60, lambda: self.store.expire(time.time())),
                *(self.openstack.chores() if self.openstack else ()),
            ]
            chores += [(0, self._lead), *((interval, partial(self._if_leading, each)) for interval, each in once)]
        return [asyncio.create_task(_repeat(*chore)) for chore in chores]

    async def _lead(self) -> None:
        before = self.lease.held
        await self.lease.renew()
        if self.lease.held != before and not self.store.database.local:
            log.info("%s does the background work now.", "This server" if self.lease.held else "Another server")
        await asyncio.sleep(TERM / 4)

    def _if_leading(self, chore: Chore) -> Awaitable[None] | None:
        return chore() if self.lease.held else asyncio.sleep(0.2)

    def _wake_hosts(self, old: Instance | None, new: Instance | None) -> None:
        for seat in (*(old.seats if old else ()), *(new.seats if new else ())):
            self.liveness.wake(seat.host)

    def _wake_hypervisor(self, old: Hypervisor | None, new: Hypervisor | None) -> None:
        if new:
            self.liveness.wake(new.uuid)

    async def _catch_up(self) -> None:
        await self.store.fresh()
        self.state.forest.settle()

    async def _prune(self) -> None:
        """Tombstones last from one call to the next but one, which is far longer than a live server lags."""
        await self.store.aside.call(lambda database: database.prune(self._pruned_next))
        self._pruned_next = self.store.position.revision if self.store.position else 0


async def _repeat(interval: float, chore: Chore) -> None:
    complained = -60.0
    while True:
        await asyncio.sleep(interval)
        try:
            if pending := chore():
                await pending
        except Unavailable as error:
            if time.monotonic() > complained + 60:
                complained = time.monotonic()
                log.warning("%s It will be tried again.", error)
            await asyncio.sleep(1)
        except Exception:
            log.exception("Background work failed, and will be tried again")
            await asyncio.sleep(1)
