"""The checker passes small true histories, and names what is wrong with each false one."""

import ast
import sys
from pathlib import Path

import pytest

from tests.faults import checker

GPU, PF, VF, DRIVE = "0000:11:00.0", "0000:21:00.0", "0000:21:10.0", "0000:41:00.0"
HOST = {"state": "up", "free": {"PGPU": 1}, "total": {"PGPU": 1}, "room": {"VCPU": 8}}


def call(time, method, path, status, answer=None, body=None):
    """It takes half a second."""
    asked = {"start": time, "server": 0, "method": method, "path": path, "body": body}
    return asked | {"end": time + 0.5, "status": status, "answer": answer}


def view(uuid, part):
    return {"uuid": uuid, "state": "bound", "host": "h", "bindings": [{"handle": part and {"address": part}}]}


def made(time, uuid, part=GPU, status=201, answer=None):
    return call(time, "POST", "/v1/requests", status, view(uuid, part) if status == 201 else answer, {"uuid": uuid})


def seen(time, uuid, part=GPU):
    return call(time, "GET", f"/v1/requests/{uuid}", 200 if part else 404, view(uuid, part) if part else {})


def deleted(time, uuid, status=204):
    return call(time, "DELETE", f"/v1/requests/{uuid}", status)


def claimed(time, uuid, name):
    body = {"allocations": {"nic": {"resources": {name: 1}}}}
    return call(time, "PUT", f"/placement/allocations/{uuid}", 204, body=body)


def did(time, event, guest, part=GPU, found=None):
    return {"time": time, "event": event, "guest": guest, "part": part, "found": found and f"<data of {found}>"}


def verdict(*lines, host=HOST, left=(), contents=None):
    layout = {
        "parents": {VF: PF, "0000:21:10.2": PF},
        "drives": [DRIVE],
        "contents": contents or {},
        "mdevs": [],
        "guests": [],
    }
    history = [call(-1, "GET", "/v1/hosts/h", 200, HOST), {"phase": "begin"}, *(c for c in lines if "event" not in c)]
    tree = {"resource_providers": [{"uuid": "nic", "name": f"h_{PF}"}]}
    history += [call(80, "GET", "/placement/resource_providers?in_tree=h", 200, tree)]
    history += [
        {"phase": "end"},
        call(90, "GET", "/v1/hosts/h", 200, host),
        call(90, "GET", "/v1/instances", 200, {"items": []}),
    ]
    history += [call(91, "GET", "/v1/requests", 200, {"items": list(left)})]
    ends = [{"time": time, "event": event, "agent": None, **layout} for time, event in ((-1, "first"), (99, "last"))]
    hardware = [{"host": host_name, **line} for line in ends for host_name in ("h", "other")]
    hardware += [{"host": "h", **line} for line in lines if "event" in line]
    return {violation.kind for violation in checker.check(history, hardware)}


def restored(backup_time, time):
    return {"backup": [backup_time, backup_time + 0.5], "restore": [time, time + 0.5], "reported": time + 2}


def failed(time, uuid, detail=None):
    return call(time, "GET", f"/v1/requests/{uuid}", 200, view(uuid, None) | {"state": "failed", "detail": detail})


def refused_start(time):
    answer = view("a", None) | {"state": "busy", "progress": None, "failure": f"The domain b also names {GPU}."}
    return call(time, "POST", "/v1/instances/a/start", 202, answer, {})


def confirmed_during_step(seconds):
    instance = {"uuid": "a", "host": "h", "state": "running", "progress": None, "flavor": "f", "unconfirmed": None}
    return [
        call(0, "POST", "/v1/instances", 202, {}, {"uuid": "a", "flavor": "f"}),
        call(1, "POST", "/v1/instances/a/move", 202, {}, {}),
        {"server_clock_step": seconds, "start": 2, "end": 3},
        call(4, "GET", "/v1/instances/a", 200, instance | {"bindings": [], "attachments": []}),
    ]


def swapped(time):
    """The GPU and the card at the next bus exchange their addresses, and a second later the agent has reported."""
    renumbering = {"time": time, "event": "renumbered", "original_buses": {"11": "12", "12": "11"}}
    return renumbering, {"time": time + 1, "event": "reported"}


DIRTY = "A guest that Splice does not know has used the unit."
NEXT_GPU = "0000:12:00.0"
HELD_BY_A = [made(0, "a"), seen(1, "a")]
REFUSED = {"code": "no_database"}
CASES = {
    "one holder after another": ([made(0, "a"), seen(1, "a"), deleted(2, "a"), seen(3, "a", None), made(4, "b")], None),
    "a grant during a release": ([made(0, "a"), deleted(2, "a"), made(1.9, "b")], None),
    "a release that got no answer": ([made(0, "a"), deleted(1, "a", 0), seen(2, "a"), seen(3, "a", None)], None),
    "a lost call that lands late": ([made(0, "a", status=0), made(1, "a"), deleted(2, "a"), seen(3, "a")], None),
    "a read during a write": ([made(0, "a"), seen(0.2, "a", None)], None),
    "two told of one card": ([made(0, "a"), made(1, "b")], "twice"),
    "a PF and its VF": ([made(0, "a", PF), made(1, "b", VF)], "twice"),
    "claims on both VFs": ([claimed(0, "a", "CUSTOM_VF"), claimed(1, "b", "CUSTOM_VF")], None),
    "three claims on two VFs": (
        [claimed(0, "a", "CUSTOM_VF"), made(1, "b", VF), claimed(2, "c", "CUSTOM_VF")],
        "twice",
    ),
    "claims on a PF and its VF": ([claimed(0, "a", "CUSTOM_PF"), claimed(1, "b", "CUSTOM_VF")], "twice"),
    "a release that had not happened": ([made(0, "a"), deleted(1, "a", 0), made(2, "b"), seen(3, "a")], "twice"),
    "a handle is gone": ([made(0, "a"), call(1, "GET", "/v1/requests/a", 200, view("a", None))], "lost"),
    "two domains name one card": ([did(0, "hold", "a"), did(1, "hold", "b")], "twice"),
    "a domain takes the PF of another's VF": ([did(0, "hold", "a", VF), did(1, "hold", "b", PF)], "twice"),
    "another's data": ([did(0, "open", "b", found="a")], "dirty"),
    "a card reset under its guest": ([did(0, "open", "a"), did(1, "close", "a")], "lost"),
    "a stopped guest's drive erased": ([did(0, "open", "a", DRIVE), did(1, "open", "a", DRIVE)], "lost"),
    "a request vanishes": ([made(0, "a"), seen(1, "a", None)], "lost"),
    "a release is undone": ([made(0, "a"), deleted(1, "a"), seen(2, "a")], "lost"),
    "a handle changes": ([made(0, "a"), seen(1, "a", DRIVE)], "lost"),
    "a server lags": ([made(0, "a"), seen(1, "a", None), seen(2, "a")], "stale"),
    "time runs backwards": ([made(0, "a", status=0), seen(1, "a"), seen(2, "a", None), seen(3, "a")], "stale"),
    "a refusal that changed something": ([made(0, "a", status=503, answer=REFUSED), seen(1, "a")], "stale"),
    "a server's own error": ([deleted(0, "a", 500)], "failed"),
    "a restore forgets a later request": ([restored(0, 3), made(1, "a"), seen(6, "a", None), made(7, "b")], None),
    "a restore keeps a later request": ([restored(0, 3), made(1, "a"), seen(6, "a")], "lost"),
    "a restore forgets an earlier request": ([*HELD_BY_A, restored(2, 4), seen(7, "a", None)], "lost"),
    "a restore undoes an earlier release": ([made(0, "a"), deleted(1, "a"), restored(2, 4), seen(7, "a")], "lost"),
    "a restore fails a former holder": (
        [*HELD_BY_A, restored(2, 5), deleted(3, "a"), made(4, "b"), seen(6, "a"), failed(8, "a"), made(9, "c")],
        None,
    ),
    "a restore fails an unchanged request": ([*HELD_BY_A, restored(2, 4), failed(7, "a")], "failed"),
    "a restored holder's card is given again": (
        [*HELD_BY_A, restored(2, 5), deleted(3, "a"), seen(8, "a"), made(9, "b")],
        "twice",
    ),
    "an unchanged holder's card is given again": ([*HELD_BY_A, restored(2, 4), made(5, "b")], "twice"),
    "a forgotten guest's data is handed over": (
        [restored(0, 3), made(1, "a"), made(6, "b"), did(7, "open", "b", found="a")],
        "dirty",
    ),
    "a forgotten guest's card is reset": (
        [restored(0, 3), made(1, "a"), did(2, "open", "a"), did(6, "close", "a")],
        "lost",
    ),
    "a forgotten domain is removed": ([restored(0, 3), made(1, "a"), did(6, "removed", "a")], None),
    "a domain is left without a restore": ([made(1, "a"), deleted(2, "a"), did(6, "removed", "a")], "leaked"),
    "a guest runs on two hosts": ([did(0, "open", "a"), did(1, "open", "a") | {"host": "other"}], "twice"),
    "a handle follows its card": (
        [*HELD_BY_A, *swapped(2), seen(2.2, "a"), seen(4, "a", NEXT_GPU), made(5, "b")],
        None,
    ),
    "a start waits for an outdated domain": ([*swapped(0), refused_start(2)], None),
    "two domains name one card without a renumbering": ([refused_start(2)], "failed"),
    "a move's deadline passes in a clock step": (confirmed_during_step(2 * 86400), None),
    "a move is confirmed before its deadline": (confirmed_during_step(3600), "lost"),
    "a card gets a second provider": (
        [call(0, "PUT", "/placement/allocations/a", 204, body={"allocations": {"new": {"resources": {"PGPU": 1}}}})],
        "twice",
    ),
    "a renumbering fails a bind in progress": ([made(0, "a", None), *swapped(2), failed(4, "a", DIRTY)], None),
    "a renumbering fails a finished bind": ([*HELD_BY_A, *swapped(2), failed(4, "a", DIRTY)], "failed"),
    "a handle keeps its address": ([*HELD_BY_A, *swapped(2), seen(4, "a")], "lost"),
    "a card is given again at its new address": ([*HELD_BY_A, *swapped(2), made(4, "b", NEXT_GPU)], "twice"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_history_is_judged_by_what_it_shows(case):
    lines, kind = CASES[case]
    assert verdict(*lines) == ({kind} if kind else set())


@pytest.mark.parametrize("end", [{"host": HOST | {"free": {}}}, {"left": ["a"]}, {"contents": {GPU: "<data of a>"}}])
def test_whatever_is_left_at_the_end_is_a_leak(end):
    assert verdict(**end) == {"leaked"}


def test_a_run_in_which_nothing_worked_does_not_pass():
    history = [{"phase": "begin"}, *(made(n, "a", status=409) | {"again": False} for n in range(9)), {"phase": "end"}]
    assert len(list(checker.idleness(history, []))) == len(checker.WORK) + 1


def test_the_checker_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(checker.__file__).read_text())))
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert names and names <= sys.stdlib_module_names
