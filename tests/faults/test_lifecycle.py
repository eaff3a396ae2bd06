"""Any sequence of claims, binds, releases and words from the host, through two servers, against a model of one host.

The test speaks for the host itself, so that outcomes can come late, twice, or never.
"""

import itertools
from dataclasses import dataclass
from uuid import UUID

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.preloaded import PreloadedServer

ARQS = "/accelerator/v2/accelerator_requests"
GPU, NIC = "0000:11:00.0", "0000:21:00.0"
# Each card's units by class, as slots. The GPU is kept prepared. The NIC is one PF, or two VFs.
CARDS = {GPU: {"PGPU": [1]}, NIC: {"CUSTOM_VF": [2, 4], "CUSTOM_PF": [7]}}
CARD_OF = {name: card for card, shapes in CARDS.items() for name in shapes}
CLASSES, ANY = st.sampled_from(list(CARD_OF)), st.integers(0, 5)
numbers = itertools.count(1)


def handle(card, slots):
    return {"type": "PCI", "address": f"{card[:-1]}{slots}"}


def pick(items, number):
    return list(items)[number % len(items)]


@dataclass
class Unit:
    """One that is not free."""

    card: str
    shape: str
    slots: int
    state: str | None = None  # while its host has a task for it
    claim: str | None = None
    guest: str | None = None


@dataclass
class Guest:
    shape: str
    state: str
    arq: str | None = None  # without one, it is a native request
    own_claim: bool = True


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, servers):
        super().__init__()
        self.servers, self.turn = servers, 0
        self.name = f"host-{next(numbers)}"
        self.secret = self.name * 8
        self.units, self.guests, self.said, self.closed = [], {}, [], set()
        self.ask(204, "POST", "/v1/agent/enrol", {"name": self.name, "secret": self.secret})
        self.report()
        self.providers = {card: self.device(card)["providers"][0] for card in CARDS}

    def teardown(self):
        self.ask(204, "DELETE", f"/v1/hosts/{self.name}?force=true")

    def ask(self, status, method, path, body=None, token=None):
        """Each call goes to the other server than the last, so every read follows a write that was made elsewhere."""
        self.turn += 1
        reply = self.servers[self.turn % 2].http(method, path, body, token)
        assert reply.status == status, reply.body
        return reply.body

    def device(self, card):
        return self.ask(200, "GET", f"/v1/devices/{self.name}_{card}")

    # The model.

    def free(self, shape):
        taken = [unit.slots for unit in self.units if unit.card == CARD_OF[shape]]
        fitting = [slots for slots in CARDS[CARD_OF[shape]][shape] if not any(slots & each for each in taken)]
        return [] if self.is_closed(shape) else fitting

    def is_closed(self, shape):
        return bool(self.closed & {"host", CARD_OF[shape]})

    def take(self, shape):
        self.units.append(unit := Unit(CARD_OF[shape], shape, self.free(shape)[0]))
        return unit

    def give(self, unit, uuid):
        """A unit that is being cleaned is given once it is clean."""
        unit.guest = uuid
        if unit.state is None:
            unit.state = "bound" if unit.card == GPU else "preparing"
        self.guests[uuid].state = "bound" if unit.state == "bound" else "preparing"

    def take_back(self, uuid):
        for unit in self.units:
            if unit.guest == uuid:
                unit.guest, unit.state = None, "cleaning"
                if self.guests[uuid].own_claim and unit.claim == uuid:
                    unit.claim = None

    def fail(self, uuid):
        self.take_back(uuid)
        self.guests[uuid].state = "failed"

    def tidy(self):
        self.units = [unit for unit in self.units if unit.state or unit.claim]

    # What users do.

    @rule(shape=CLASSES)
    def request(self, shape):
        uuid, fits = str(UUID(int=next(numbers))), bool(self.free(shape))
        for _ in range(2):  # as after a lost answer
            self.ask(201 if fits else 409, "POST", "/v1/requests", {"profile": shape, "host": self.name, "uuid": uuid})
        if fits:
            self.guests[uuid], unit = Guest(shape, "new"), self.take(shape)
            unit.claim = uuid
            self.give(unit, uuid)

    @rule(shape=CLASSES)
    def claim(self, shape):
        uuid, fits = str(UUID(int=next(numbers))), bool(self.free(shape))
        body = {
            "allocations": {self.providers[CARD_OF[shape]]: {"resources": {shape: 1}}},
            "project_id": "p",
            "user_id": "u",
            "consumer_type": "INSTANCE",
            "consumer_generation": None,
        }
        self.ask(204 if fits else 409, "PUT", f"/placement/allocations/{uuid}", body)
        if fits:
            self.take(shape).claim = uuid

    def bind(self, status, shape, uuid):
        arq = self.ask(201, "POST", ARQS, {"device_profile_name": shape})["arqs"][0]["uuid"]
        target = {"hostname": self.name, "device_rp_uuid": self.providers[CARD_OF[shape]], "instance_uuid": uuid}
        changes = [{"op": "add", "path": f"/{key}", "value": value} for key, value in target.items()]
        self.ask(status, "PATCH", ARQS, {arq: changes})
        return arq

    def unbound_claims(self):
        return [unit for unit in self.units if unit.claim and not unit.state and unit.claim not in self.guests]

    @precondition(lambda self: self.unbound_claims())
    @rule(which=ANY)
    def bind_a_claim(self, which):
        unit = pick(self.unbound_claims(), which)
        if self.is_closed(unit.shape):
            self.bind(409, unit.shape, unit.claim)
        else:
            self.guests[unit.claim] = Guest(unit.shape, "new", self.bind(202, unit.shape, unit.claim), own_claim=False)
            self.give(unit, unit.claim)

    @rule(shape=st.sampled_from(["PGPU", "CUSTOM_PF"]))
    def bind_without_a_claim(self, shape):
        """It may wait for a unit that is being cleaned."""
        uuid = str(UUID(int=next(numbers)))
        coming = [u for u in self.units if (u.shape, u.state, u.claim, u.guest) == (shape, "cleaning", None, None)]
        if self.free(shape) or (coming and not self.is_closed(shape)):
            unit = coming[0] if coming else self.take(shape)
            self.guests[uuid], unit.claim = Guest(shape, "new", self.bind(202, shape, uuid)), uuid
            self.give(unit, uuid)
        else:
            self.bind(409, shape, uuid)

    @precondition(lambda self: any(unit.claim for unit in self.units))
    @rule(which=ANY)
    def end_a_claim(self, which):
        unit = pick([unit for unit in self.units if unit.claim], which)
        self.ask(204, "DELETE", f"/placement/allocations/{unit.claim}")
        unit.claim = None
        self.tidy()

    @precondition(lambda self: self.guests)
    @rule(which=ANY)
    def release(self, which):
        uuid = pick(self.guests, which)
        path = f"{ARQS}/{arq}" if (arq := self.guests[uuid].arq) else f"/v1/requests/{uuid}"
        self.ask(204, "DELETE", path)
        self.ask(404, "DELETE", path)
        self.take_back(uuid)
        del self.guests[uuid]

    # What operators do.

    @rule(what=st.sampled_from(["host", GPU, NIC]))
    def close_or_open(self, what):
        """At most one is closed, or else little would ever fit."""
        what = min(self.closed, default=what)
        self.closed ^= {what}
        verbs = ("resume", "drain") if what == "host" else ("enable", "disable")
        path = f"/v1/hosts/{self.name}" if what == "host" else f"/v1/devices/{self.name}_{what}"
        self.ask(200, "POST", f"{path}/{verbs[bool(self.closed)]}")

    @precondition(lambda self: any(unit.state == "quarantined" for unit in self.units))
    @rule()
    def clean_again(self):
        card = next(unit.card for unit in self.units if unit.state == "quarantined")
        self.ask(200, "POST", f"/v1/devices/{self.name}_{card}/clean")
        for unit in self.units:
            if (unit.card, unit.state) == (card, "quarantined"):
                unit.state = "cleaning"

    # What the host says.

    @rule()
    def report(self):
        """Discovery never changes who has what."""
        devices = []
        for card, shapes in CARDS.items():
            ready = {"handles": [handle(card, 1)]} if card == GPU else {}
            listed = [{"resource_class": name, "placements": slots} | ready for name, slots in shapes.items()]
            parts = [{"key": card, "shapes": listed}]
            devices.append({"address": card, "kind": "other", "driver": "pci", "deployables": parts})
        self.ask(204, "PUT", "/v1/agent/report", {"name": self.name, "devices": devices}, self.secret)

    def tasks(self):
        work = self.ask(200, "GET", "/v1/agent/work", token=self.secret)
        return {(task["address"], task["slots"]): task for task in work["tasks"]}

    def unfinished(self):
        return [unit for unit in self.units if unit.state in ("preparing", "cleaning")]

    @precondition(lambda self: self.unfinished())
    @rule(which=ANY, status=st.sampled_from(["done", "done", "failed", "waiting"]), late=st.booleans())
    def finish(self, which, status, late):
        """A word that is held back is sent once its task has been replaced."""
        unit = pick(self.unfinished(), which)
        task = self.tasks()[unit.card, unit.slots]
        outcome = {"unit": task["unit"], "attempt": task["attempt"], "handle": handle(unit.card, unit.slots)}
        self.said.append(outcome | {"status": "done" if late else status})
        self.ask(204, "POST", "/v1/agent/outcomes", [outcome | {"status": status}], self.secret)
        if status == "failed":
            was = unit.state
            if unit.guest:
                self.fail(unit.guest)
            unit.state = "quarantined" if was == "cleaning" else "cleaning"
        elif status == "done" and unit.state == "preparing":
            unit.state = self.guests[unit.guest].state = "bound"
        elif status == "done":
            unit.state = None
            if unit.guest:
                self.give(unit, unit.guest)
        self.tidy()

    @precondition(lambda self: self.said)
    @rule()
    def repeat_old_words(self):
        current = {(task["unit"], task["attempt"]) for task in self.tasks().values()}
        old = [outcome for outcome in self.said if (outcome["unit"], outcome["attempt"]) not in current]
        self.ask(204, "POST", "/v1/agent/outcomes", old, self.secret)

    # What must hold after each step.

    @invariant()
    def only_what_nobody_has_and_is_clean_is_offered(self):
        for card, shapes in CARDS.items():
            device = self.device(card)
            assert {name: n for name, n in device["free"].items() if n} == {
                name: len(self.free(name)) for name in shapes if self.free(name)
            }
            shown = {(each["resource_class"], each["state"], each["consumer"]) for each in device["units"]}
            assert shown == {(u.shape, u.state or "claimed", u.guest or u.claim) for u in self.units if u.card == card}

    @invariant()
    def the_host_has_a_task_for_each_unit_that_needs_it(self):
        goals = {"preparing": "prepare", "bound": "prepare", "cleaning": "clean", "quarantined": "quarantine"}
        wanted = {(unit.card, unit.slots): goals[unit.state] for unit in self.units if unit.state}
        assert {place: task["goal"] for place, task in self.tasks().items()} == wanted

    @invariant()
    def each_guest_is_told_its_own_unit_once_that_is_prepared(self):
        for uuid, guest in self.guests.items():
            (arq,) = self.ask(200, "GET", f"{ARQS}?instance={uuid}")["arqs"]
            assert arq["state"] == {"preparing": "BindStarted", "bound": "Bound", "failed": "BindFailed"}[guest.state]
            functions = [str(unit.slots) for unit in self.units if unit.guest == uuid and unit.state == "bound"]
            assert arq["attach_handle_info"].get("function") == next(iter(functions), None)


@pytest.fixture
def servers(tmp_path):
    database = ("--database", f"sqlite:///{tmp_path}/splice.db")
    with PreloadedServer(tmp_path, *database) as first, PreloadedServer(tmp_path, *database) as second:
        for name in CARD_OF:
            first.admin.create_profile(name, [{f"resources:{name}": 1}])
        yield first, second
        assert "Traceback" not in first.log.read_text()


def test_every_history_of_one_host_keeps_the_promises(servers):
    chosen = settings(
        max_examples=25,
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Lifecycle(servers), settings=chosen)
