"""Telling Nova how binds ended. What is still to be told is stored with each ARQ, so a crash loses nothing."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from splice.devices import arqs
from splice.devices.lifecycle import ArqState
from splice.devices.records import Arq
from splice.devices.state import State
from splice.devices.tokens import Caller
from splice.model.errors import Conflict, Unavailable
from splice.openstack.cloud import Cloud
from splice.openstack.service import Refused
from splice.openstack.sweeper import OrphanSweeper

_BATCH = 100
# Nova drops an event that comes before it waits for one. It sees Bound for itself, but is never shown BindFailed,
# so a failure is repeated until Nova deletes the ARQ, or for twice as long as Nova waits by default.
_REPEAT_FAILURE = 600.0


class Events:
    def __init__(self, state: State, cloud: Cloud, unshelve_wait: float, sweeper: OrphanSweeper) -> None:
        self._state, self._cloud, self._unshelve_wait = state, cloud, unshelve_wait
        self._sweeper = sweeper
        self._not_before: dict[Arq, float] = {}
        self._listeners: dict[asyncio.Event, str] = {}  # each with its instance
        self._news = asyncio.Event()
        state.arqs.watchers.append(self._wake)

    async def deliver(self) -> None:
        """At once if there is news. Whatever comes in during a call goes out together in the next."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), 1)
        self._news.clear()
        now, wall_time = time.monotonic(), self._state.clock()
        self._not_before = {arq: self._not_before.get(arq, 0) for arq in self._state.unannounced(True)}
        due = sorted((arq for arq, when in self._not_before.items() if when <= now), key=self._not_before.__getitem__)
        for start in range(0, len(due), _BATCH):
            batch = due[start : start + _BATCH]
            self._not_before |= {arq: now + min(1 + max(0, wall_time - (arq.updated or 0)) / 10, 10) for arq in batch}
            await self._send(batch)

    async def _send(self, batch: Sequence[Arq]) -> None:
        events = [
            {
                "name": "accelerator-request-bound",
                "server_uuid": arq.instance,
                "tag": arq.uuid,
                "status": "completed" if arq.state is ArqState.BOUND else "failed",
            }
            for arq in batch
        ]
        try:
            answer = await self._cloud.nova.call("POST", "/os-server-external-events", {"events": events})
        except Refused as error:
            if len(batch) == 1 or error.answer not in (400, 500):
                raise
            # One server in a cell that is down fails the whole call, and must not hold up the others.
            halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
            await asyncio.gather(*map(self._send, halves), return_exceptions=True)
            raise
        codes = {event["tag"]: event["code"] for event in answer["events"]}
        await self._state.store.write(_told, self._state, [arq for arq in batch if codes.get(arq.uuid) in (200, 422)])
        self._sweeper.request_check(str(arq.instance) for arq in batch if codes.get(arq.uuid) == 404)

    async def stand_in(self, instance: str, caller: Caller) -> None:
        """Delay Nova's look at an instance's ARQs if no event could reach it, and refuse if their bind failed.

        A server that is being unshelved has no host yet, so Nova drops the very events that it then waits for.
        """
        if not self._unbound(instance) or not await self._still_unbound(instance, 0.5):
            return
        try:
            server = await asyncio.wait_for(self._cloud.server(instance), 5)
        except Unavailable, TimeoutError:
            return
        shelved = server and server.status == "SHELVED_OFFLOADED"
        if shelved and (unbound := await self._still_unbound(instance, self._unshelve_wait)):
            reasons = [arq.failure for arq in unbound if arq.failure] or ["its host is still preparing it"]
            # Nova now gives up, and would leave them in the way of its next attempt.
            await self._state.store.write(arqs.delete_of_instance, self._state, instance, caller)
            raise Conflict(f"An accelerator of {instance} is not ready: {reasons[0]}. Unshelve it again.")

    def _unbound(self, instance: str) -> list[Arq]:
        return [a for a in self._state.arqs_of_instance(instance) if a.by_nova and a.state is not ArqState.BOUND]

    async def _still_unbound(self, instance: str, seconds: float) -> list[Arq]:
        changed = asyncio.Event()
        self._listeners[changed] = instance
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while {arq.state for arq in self._unbound(instance)} == {ArqState.BIND_STARTED}:
                        await changed.wait()
                        changed.clear()
        finally:
            del self._listeners[changed]
        return self._unbound(instance)

    def _wake(self, old: Arq | None, new: Arq | None) -> None:
        if new and new.announce:
            self._news.set()
        for changed, instance in self._listeners.items():
            if old and old.instance == instance:
                changed.set()


def _told(tx: State, told: Sequence[Arq]) -> None:
    for arq in told:
        over = arq.state is ArqState.BOUND or tx.clock() - (arq.updated or 0) > _REPEAT_FAILURE
        if over and tx.arqs.get(arq.uuid) == arq:
            tx.arqs.put(replace(arq, announce=False))
