"""Clients that claim, bind, resize and release through any server, and write down every call and its answer.

They judge nothing. When an answer is lost they ask again, as a careful user would.
"""

import asyncio
import collections
import contextlib
import json
import random
import time
from functools import partial
from math import inf
from uuid import UUID

import msgspec

ARQS = "/accelerator/v2/accelerator_requests"
XML = "<domain type='kvm'><os><type machine='q35'>hvm</type></os></domain>"
PROFILES = {
    "gpu": [{"resources:PGPU": 1}],
    "gpus": [{"resources:PGPU": 2}],
    "vf": [{"resources:CUSTOM_VF": 1}],
    "pf": [{"resources:CUSTOM_PF": 1}],
    "half": [{"resources:CUSTOM_MDEV_HALF": 1}],
    "full": [{"resources:CUSTOM_MDEV_FULL": 1}],
    "disk": [{"resources:CUSTOM_SSD": 1}],
    "mixed": [{"resources:PGPU": 1}, {"resources:CUSTOM_VF": 1}, {"resources:CUSTOM_MDEV_HALF": 1}],
}
FLAVORS = {
    "small": {"resources:PGPU": 1},
    "large": {"resources:PGPU": 2},
    "shared": {"resources:CUSTOM_MDEV_HALF": 1, "resources:CUSTOM_VF": 1},
}
PATIENCE = 4  # seconds for an answer


class Stuck(Exception):
    pass


class Clients:
    def __init__(self, wires, racks, history, seed, life=1.0):
        """`racks` has each host's rack. `life` is how many seconds a guest commonly lives."""
        self.wires, self.racks, self.history, self.seed, self.life = wires, racks, history, seed, life
        self.hosts, self.roots, self.cards = list(racks), {}, {}
        self.answered, self.ending = 0, asyncio.Event()
        self.stuck_after = 600  # seconds for anything that is only a matter of waiting
        self.doubtful = set()  # what an unanswered call may still bring into being
        self._busy = [0] * len(wires)
        self._lately = collections.deque(maxlen=64)  # paths of what clients are working on
        self._paths = collections.defaultdict(list)  # of what each unfinished story has created, by its UUID
        self._restored_at, self._cleanups = 0.0, set()

    @contextlib.contextmanager
    def track_restore(self):
        """From the start of a backup until every host has reported after its restore."""
        self._restored_at = inf
        try:
            yield
        finally:
            self._restored_at = time.monotonic()

    def _register_path(self, uuid, path):
        self._lately.append(path)
        self._paths[uuid].append(path)
        return path

    def note(self, **facts):
        self.history.write(msgspec.json.encode(facts) + b"\n")

    async def call(self, method, path, body=None, server=None, again=False):
        """The status, which is 0 for no answer or a 5xx, and the answer. `again` marks a repeated poll."""
        while True:
            two = random.choices(range(len(self.wires)), k=2)  # as a load balancer would choose
            through = min(two, key=self._busy.__getitem__) if server is None else server
            self._busy[through] += 1
            start = time.monotonic()
            status, answer = await self.wires[through].call(method, path, body, PATIENCE)
            self._busy[through] -= 1
            if status is not None:
                break
            await asyncio.sleep(0.05)
        kept = msgspec.Raw(answer) if answer and "candidates" not in path else None
        call = {"server": through, "method": method, "path": path, "body": body, "again": again}
        self.note(start=start, end=time.monotonic(), **call, status=status, answer=kept)
        if not 0 < status < 500:
            return 0, None
        self.answered += not again
        return status, json.loads(answer or "null")

    async def until(self, done, method, path, body=None, server=None):
        """Repeat a call until it has an answer that will do."""
        pause, began, again = 0.03, time.monotonic(), False
        while time.monotonic() < began + self.stuck_after:
            status, answer = await self.call(method, path, body, server, again)
            if status and done(status, answer):
                return status, answer
            if not status and method in ("PUT", "POST") and body:
                self.doubtful.add(f"{path}/{body['uuid']}" if "uuid" in body else path)
            again = bool(status)
            await asyncio.sleep(pause := min(pause * 2, 2))
        self.note(stuck=f"{method} {path}", last=answer)
        raise Stuck

    async def insist(self, method, path, body=None, server=None):
        return await self.until(lambda *_: True, method, path, body, server)

    async def prepare(self):
        """Make the profiles and flavors, once every host offers all that it has."""
        for name in self.hosts:
            _, host = await self.until(_is_at_rest, "GET", f"/v1/hosts/{name}")
            self.roots[name] = host["provider"]
            path = f"/placement/resource_providers?in_tree={host['provider']}"
            _, tree = await self.until(_has_its_cards, "GET", path)
            self.cards |= {each["uuid"]: each["name"] for each in tree["resource_providers"]}
        for name, groups in PROFILES.items():
            await self.insist("POST", "/v1/profiles", {"name": name, "groups": groups})
        for name, specs in FLAVORS.items():
            await self.insist("POST", "/v1/flavors", {"name": name, "vcpus": 2, "ram": 1024, "properties": specs})
        self.answered = 0

    async def session(self, number):
        dice = random.Random(f"{self.seed}/client/{number}")
        await asyncio.sleep(dice.random() * self.life)
        while not self.ending.is_set():
            story = dice.choices([self.request, self.claim, self.instance], [5, 3, 2])[0]
            uuid, start = str(UUID(int=dice.getrandbits(128), version=4)), time.monotonic()
            try:
                await story(dice, uuid)
            except Stuck:
                return
            paths = self._paths.pop(uuid)
            if start < self._restored_at:
                self._cleanups.add(asyncio.create_task(self._clean_up_after_restore(uuid, paths, start)))

    async def _clean_up_after_restore(self, uuid, paths, start):
        """A former holder uses whatever a restore has given back to it. Then the operator removes what is left."""
        rng = random.Random(uuid)
        with contextlib.suppress(Stuck):
            while start < self._restored_at:
                while self._restored_at == inf:
                    await asyncio.sleep(0.1)
                start = time.monotonic()
                for path in reversed(paths):
                    if "/instances/" in path:
                        if (await self.until(_is_idle, "GET", path))[0] == 200:
                            await self.call("POST", f"{path}/start", {})
                    elif "/allocations/" not in path and (host := await self._start_guest(rng, uuid, path)):
                        await self._live(rng)
                        await self.racks[host].ask("end_guest", host, uuid, False)
                    await self._delete(path)
            if "/instances/" in paths[0]:
                await asyncio.gather(*(rack.ask("remove_domain", host, uuid) for host, rack in self.racks.items()))

    def _host(self, dice):
        """Most work crowds onto a few hosts, which change as the run goes on, so that clients meet."""
        crowd = self.answered // 200 + dice.randrange(max(2, len(self.hosts) // 10))
        return self.hosts[crowd % len(self.hosts)] if dice.random() < 0.5 else dice.choice(self.hosts)

    async def _live(self, dice):
        """Let time pass, at times enough for many faults. Then look at what another client is changing."""
        seconds = dice.expovariate(1 / self.life) * (20 if dice.random() < 0.03 else 0.5)
        await asyncio.wait([ending := asyncio.ensure_future(self.ending.wait())], timeout=seconds)
        ending.cancel()
        await self.call("GET", dice.choice(self._lately))

    async def _start_guest(self, rng, uuid, path):
        """Start a guest once the request or ARQ at `path` is bound. Return its host, or None if it never is."""
        while True:
            read_at = time.monotonic()
            status, view = await self.until(_is_prepared, "GET", path)
            if status != 200 or view["state"].lower() != "bound":
                return None
            if path.startswith(ARQS):
                host = view["hostname"]
                parts = ["{domain}:{bus}:{device}.{function}".format(**view["attach_handle_info"])]
            else:
                host = view["host"]
                parts = [each["handle"].get("uuid") or each["handle"]["address"] for each in view["bindings"]]
            rack, is_defined = self.racks[host], rng.random() < 0.5
            if await rack.gate.run_if_current(read_at, partial(rack.ask, "start_guest", host, uuid, parts, is_defined)):
                return host
            await rack.gate.wait_until_open()

    async def _run_guest(self, dice, uuid, path, meanwhile, release):
        """At times the guest outlives its release, and then its units must wait for it."""
        if not (host := await self._start_guest(dice, uuid, path)):
            await release()
            return
        rack, lingers = self.racks[host], dice.random() < 0.15
        await self._live(dice)
        await meanwhile()
        if lingers:
            await release()
            await self._live(dice)
        await rack.ask("end_guest", host, uuid, lingers)
        if not lingers:
            await release()

    async def request(self, dice, uuid):
        """As a user of the native API."""
        path = self._register_path(uuid, f"/v1/requests/{uuid}")
        wish = {"uuid": uuid, "profile": dice.choice(list(PROFILES))}
        status, _ = await self.insist(
            "POST", "/v1/requests", wish | {"host": self._host(dice)} if dice.random() < 0.8 else wish
        )
        if status != 201:
            return await self._live(dice)

        async def release():
            await self.insist("DELETE", path)
            await self.insist("GET", path)

        if dice.random() < 0.1:  # it gives up while the host is still preparing
            await self.insist("GET", path)
            return await release()
        return await self._run_guest(dice, uuid, path, lambda: self.insist("GET", path), release)

    async def _offer(self, dice, host, resource_class):
        query = f"resources1={resource_class}:1&in_tree1={self.roots[host]}&limit=2"
        status, found = await self.insist("GET", f"/placement/allocation_candidates?{query}")
        offers = found["allocation_requests"] if status == 200 else []
        return dice.choice(offers)["allocations"] if offers else None

    async def _allocate(self, path, allocations, generation):
        """Returns the allocations as they then are, if they are these."""
        owner = {"project_id": "faults", "user_id": "faults", "consumer_type": "INSTANCE"}
        await self.insist("PUT", path, {"allocations": allocations, "consumer_generation": generation, **owner})
        _, now = await self.insist("GET", path)
        return now if now["allocations"].keys() == allocations.keys() else None

    async def claim(self, dice, uuid):
        """As Nova: choose, claim, bind, grow or shrink the claim, and end the two in either order."""
        path = self._register_path(uuid, f"/placement/allocations/{uuid}")
        host, profile = self._host(dice), dice.choice(["gpu", "gpu", "disk", "vf", "pf"])
        offer = await self._offer(dice, host, next(iter(PROFILES[profile][0])).removeprefix("resources:"))
        if offer and dice.random() < 0.3:  # its offer grows old
            await self._live(dice)
        if not (offer and (held := await self._allocate(path, offer, None))):
            await self._live(dice)
            return await self.insist("DELETE", path) if offer else None
        _, made = await self.until(lambda status, _: status == 201, "POST", ARQS, {"device_profile_name": profile})
        own = self._register_path(uuid, f"{ARQS}/{made['arqs'][0]['uuid']}")
        target = {"hostname": host, "device_rp_uuid": next(iter(offer)), "instance_uuid": uuid}
        changes = [{"op": "add", "path": f"/{key}", "value": value} for key, value in target.items()]
        await self.insist("PATCH", ARQS, {made["arqs"][0]["uuid"]: changes})
        status, arq = await self.until(_is_prepared, "GET", own)

        async def resize():
            if (more := await self._offer(dice, host, "PGPU")) and (
                grown := await self._allocate(path, offer | more, held["consumer_generation"])
            ):
                await self._live(dice)
                if dice.random() < 0.5:
                    await self._allocate(path, offer, grown["consumer_generation"])

        async def release():
            for each in dice.sample([own, path], 2) if arq.get("state") == "Bound" else [own, path]:
                await self.insist("DELETE", each)
                await self.insist("GET", each)

        if status != 200 or arq["state"] != "Bound":
            return await release()
        return await self._run_guest(dice, uuid, own, resize, release)

    async def instance(self, dice, uuid):
        """As a user of standalone guests. An action whose answer is lost is not repeated."""
        path = self._register_path(uuid, f"/v1/instances/{uuid}")
        wish = {"uuid": uuid, "name": uuid, "flavor": dice.choice(list(FLAVORS)), "xml": XML, "start": True}
        if (await self.insist("POST", "/v1/instances", wish | {"host": self._host(dice)}))[0] != 202:
            return await self._live(dice)
        for _ in range(dice.randrange(1, 7)):
            status, view = await self.until(_is_idle, "GET", path)
            await self._live(dice)
            if status != 200 or self.ending.is_set():
                break
            profile = dice.choice(["vf", "disk", "half"])
            attached = any(each["profile"] == profile for each in view["attachments"])
            action, change = dice.choice(
                [("confirm", {}), ("revert", {})]
                if view["unconfirmed"]
                else [
                    *[("resize", {"flavor": name}) for name in FLAVORS if name != view["flavor"]],
                    ("move", {"host": self._host(dice)}),
                    ("detach" if attached else "attach", {"profile": profile}),
                    ("stop" if view["state"] == "running" else "start", {}),
                ]
            )
            await self.call("POST", f"{path}/{action}", change)
        return await self._delete(path)

    async def _delete(self, path):
        if "/instances/" in path:
            await self.until(_is_idle, "GET", path)
        await self.until(lambda status, _: status != 409, "DELETE", path)
        if "/instances/" in path:
            await self.until(_is_idle, "GET", path)

    async def sweep(self):
        """A call that a paused server carried out long after its client gave up may have made something anew."""
        await asyncio.gather(*self._cleanups)
        for path in sorted(self.doubtful):
            if path.startswith(("/v1/requests/", "/v1/instances/", "/placement/allocations/")):
                with contextlib.suppress(Stuck):
                    await self._delete(path)

    async def take_stock(self, seconds):
        """Give the hosts time to clean. Then ask every server what is left."""
        deadline = time.monotonic() + seconds
        for name in self.hosts:
            await self.until(lambda *a: _is_at_rest(*a) or time.monotonic() > deadline, "GET", f"/v1/hosts/{name}")
        self.note(phase="end")
        lists = ["/v1/requests", "/v1/instances", ARQS, "/placement/usages?project_id=faults"]
        for server in range(len(self.wires)):
            for path in (*lists, *(f"/v1/hosts/{name}" for name in self.hosts)):
                await self.insist("GET", path, server=server)


def _is_idle(status, view):
    return status != 200 or view["state"] != "busy"


def _is_prepared(status, view):
    return status != 200 or view["state"] not in ("preparing", "BindStarted")


def _has_its_cards(status, tree):
    """With the bug `stale` planted, a server may not have seen them yet."""
    return status == 200 and len(tree["resource_providers"]) > 7


def _is_at_rest(status, host):
    return (
        status == 200
        and host["state"] == "up"
        and host["room"]
        and len(host["total"]) == 6
        and host["free"] == host["total"]
    )
