"""Cleaning clears what it reports, or fails. These run the drivers on a simulated host, without a server."""

import errno
from functools import partial

import pytest

from splice.agent import work
from splice.agent.drivers import vfio
from splice.agent.machine import Fault
from splice.agent.scan import PCI
from tests.agent.test_drivers import FIRST, build
from tests.harness import until

SIBLING, ROOT_BUS_ADDRESS = "0000:41:00.1", "0000:00:05.0"
GPU, NIC = {"kind": "gpu"}, {"kind": "nic", "id": "8086:1572"}
DFL = {"kind": "dfl", "id": "8086:0b2b", "max_vfs": 1}
ALVEO = ({"kind": "alveo", "id": "10ee:5004", "group": "management"}, {"address": SIBLING, "kind": "alveo-user"})
QAT = {"kind": "qat", "id": "8086:4940", "max_vfs": 2}
VGPU = GPU | {"id": "10de:2235", "board": "A40", "max_vfs": 2}
SECRET = "the last tenant's data"


def clean_unit(card):
    work.clean(card.driver, card.task())
    return card.driver.note.last_cleaning


def build_root_bus_card(**fields):
    card, _ = build(NIC, GPU | {"address": ROOT_BUS_ADDRESS} | fields, address=ROOT_BUS_ADDRESS)
    return card, get_function(card, ROOT_BUS_ADDRESS)


def get_function(card, address):
    return card.machine._kernel.functions[address]


def replace_reads(monkeypatch, machine, read_file):
    """Have `read_file(path)` answer reads, except where it returns None."""
    read_original = machine.document
    monkeypatch.setattr(
        machine, "document", lambda path: read_original(path) if (data := read_file(path)) is None else data
    )


@pytest.mark.parametrize(
    "companions",
    [
        pytest.param([], id="alone"),
        pytest.param([{"address": SIBLING, "kind": "audio", "reset": "bus"}], id="audio"),
        pytest.param([{"address": SIBLING, "kind": "audio", "group": "own"}], id="audio-in-another-group"),
    ],
)
def test_a_gpu_gets_the_bus_reset_that_clears_its_memory(companions):
    card, gpu = build(GPU, *companions)
    gpu.memory = SECRET
    report = clean_unit(card)
    assert (gpu.memory, report.method, gpu.reset_methods) == ("", "secondary bus reset", ["flr", "bus"])
    assert "and GPU memory" in report.clears


@pytest.mark.parametrize("gpu_id", ["10de:13f2", "10de:17fd", "1002:74a1"])
def test_no_memory_clearing_is_claimed_for_a_gpu_whose_vendor_documents_none(gpu_id):
    assert "not known to clear GPU memory" in clean_unit(build(GPU | {"id": gpu_id})[0]).clears


def test_a_gpu_whose_bus_has_another_device_gets_a_function_reset_and_says_so():
    card, gpu = build(GPU, NIC | {"address": "41:01.0"})
    report = clean_unit(card)
    assert (report.method, get_function(card, "0000:41:01.0").resets) == ("function-level reset", 0)
    assert "not known to clear GPU memory" in report.clears and gpu.resets == 1


def test_a_companion_without_a_function_reset_is_reset_with_its_bus():
    card, _ = build(NIC, NIC | {"address": SIBLING, "reset": "bus"}, address=[FIRST, SIBLING])
    get_function(card, SIBLING).memory = SECRET
    clean_unit(card)
    assert get_function(card, SIBLING).memory == ""


@pytest.mark.parametrize(
    ("companion_reset", "fault", "message"),
    [
        ("none", None, f"{SIBLING} has no function reset"),
        ("function", "reset_fails", f"{SIBLING} failed: Input/output error"),
        ("function", "flr_times_out", f"{SIBLING} failed: it did not respond"),
        ("bus", "dies_on_reset", f"{SIBLING} failed: it did not respond"),
    ],
)
def test_a_companion_that_was_not_reset_fails_the_cleaning(companion_reset, fault, message):
    card, _ = build(NIC, NIC | {"address": SIBLING, "reset": companion_reset}, address=[FIRST, SIBLING])
    if fault:
        setattr(get_function(card, SIBLING), fault, True)
    with pytest.raises(Fault, match=message):
        clean_unit(card)


def test_a_timed_out_function_reset_does_not_fall_through_to_another_method():
    card, function = build(NIC)
    clean_unit(card)
    function.flr_times_out = True
    with pytest.raises(Fault, match="did not respond"):
        clean_unit(card)
    assert (function.resets, function.reset_methods, card.driver.note.last_cleaning) == (1, ["flr", "bus"], None)


def test_a_pm_reset_is_replaced_by_a_bus_reset_or_refused():
    card, function = build(NIC | {"reset": "pm"})
    function.memory = SECRET
    assert (clean_unit(card).method, function.memory) == ("secondary bus reset", "")
    card, function = build_root_bus_card(reset="pm")
    with pytest.raises(Fault, match="only a `pm` reset"):
        clean_unit(card)
    assert function.resets == 0


@pytest.mark.parametrize("has_flr", [True, False])
def test_a_kernel_without_reset_method_is_trusted_only_with_an_flr_capable_function(monkeypatch, has_flr):
    card, _ = build_root_bus_card()
    config = bytearray(256)
    config[0x34], config[0x40:0x42], config[0x60], config[0x67] = 0x40, b"\x01\x60", 0x10, 0x10 * has_flr
    replace_reads(monkeypatch, card.machine, lambda path: bytes(config) if path.endswith("/config") else None)
    exists = card.machine.exists
    monkeypatch.setattr(card.machine, "exists", lambda path: exists(path) and not path.endswith("/reset_method"))
    if has_flr:
        assert clean_unit(card).method == "function-level reset"
    else:
        with pytest.raises(Fault, match="no function reset"):
            clean_unit(card)


def test_the_report_names_the_operators_command_once():
    card, _ = build(GPU, clean_command="true")
    assert [clean_unit(card).method for _ in range(2)] == ["secondary bus reset, then clean_command"] * 2
    assert clean_unit(build(GPU, reset=False, clean_command="true")[0]).method == "clean_command"


def test_an_intel_fpgas_memory_is_cleared_or_reported_as_not_cleared():
    card, function = build(DFL)
    card.settled()
    function.vfs[0].memory = SECRET
    assert "and the card's DRAM" in clean_unit(card).clears and function.vfs[0].memory == ""
    function.region.clear_fails = True
    with pytest.raises(Fault, match=r"Clearing memory bank inf0 .* failed"):
        clean_unit(card)
    function.region.can_clear_memory = False
    assert "not the card's DRAM" in clean_unit(card).clears


def test_an_alveo_that_retains_its_memory_or_does_not_return_is_not_clean():
    card, manager = build(*ALVEO)
    assert clean_unit(card).method == "hot reset by xbmgmt"
    get_function(card, SIBLING).dies_on_reset = True
    with pytest.raises(Fault, match=f"{SIBLING} did not respond"):
        clean_unit(card)
    manager.region.retains_memory = True
    assert "--retention disable" in card.driver.refusal()


@pytest.mark.parametrize(
    ("selector", "ignored_attribute", "message"),
    [
        ({"mdev_types": "small"}, "/remove", "still exists after its removal"),
        ({"vgpu": "equal"}, "/current_vgpu_type", "kept the vGPU"),
    ],
)
def test_a_removal_that_had_no_effect_fails_the_cleaning(monkeypatch, selector, ignored_attribute, message):
    fields = VGPU | {"vendor_vfio": True} if "vgpu" in selector else {"mdev_pool": 1, "mdev_types": {"small": 1}}
    card, _ = build(GPU | fields, **selector)
    task = card.settled().task()
    work.prepare(card.driver, task)
    write = card.machine.write
    with monkeypatch.context() as patch:
        patch.setattr(card.machine, "write", lambda path, value: path.endswith(ignored_attribute) or write(path, value))
        with pytest.raises(Fault, match=message):
            work.clean(card.driver, task)
    work.clean(card.driver, task)
    assert card.driver.note.last_cleaning.method.endswith("removal")


def test_an_unreadable_vgpu_type_is_not_taken_for_no_vgpu(monkeypatch):
    card, _ = build(VGPU | {"vendor_vfio": True}, vgpu="equal")
    task = card.settled().task()
    work.prepare(card.driver, task)

    def fail_type_reads(path):
        if path.endswith("/current_vgpu_type"):
            raise OSError(errno.EIO, "Input/output error", path)

    replace_reads(monkeypatch, card.machine, fail_type_reads)
    with pytest.raises(OSError, match="current_vgpu_type"):
        work.clean(card.driver, task)


@pytest.mark.parametrize(
    ("fields", "reason"), [({"boot_display": True}, "boot display"), ({"iommu": False}, "no IOMMU group")]
)
def test_a_vgpu_selector_gets_the_safety_checks(fields, reason):
    assert reason in build(VGPU | fields, vgpu="equal")[0].driver.refusal()


def test_a_stopped_qat_is_unhealthy_until_it_is_started():
    card, function = build(QAT, vfs=2)
    assert card.settled().driver.ailment() is None
    card.machine.write(state_path := f"{PCI}/{FIRST}/qat/state", "down")
    assert f"echo up > {state_path}" in card.driver.ailment()
    card.machine.write(state_path, "up")
    assert card.driver.ailment() is None and len(card.settled().shapes()["CUSTOM_QAT"].handles) == len(function.vfs)


def test_a_qat_that_the_agent_stopped_to_change_its_services_is_started_again(monkeypatch):
    card, function = build(QAT, vfs=2, qat_services="dc")
    write = card.machine.write

    def fail_start(path, value):
        if value == "up":
            raise Fault("The agent was killed.")
        write(path, value)

    with monkeypatch.context() as patch, pytest.raises(Fault, match="killed"):
        patch.setattr(card.machine, "write", fail_start)
        card.settled()
    assert card.driver.ailment() is None
    card.settled()
    assert function.qat == {"state": "up", "cfg_services": "dc"}


@pytest.mark.parametrize(
    ("queries", "expected_error"),
    [
        (["alive"], None),
        (["skipped", "alive"], None),
        (["skipped", "skipped"], "stopped or restarting"),
        (["failed"], "no heartbeat"),
        (["skipped", "failed"], "no heartbeat"),
        ([], "Mount debugfs"),
    ],
)
def test_a_qat_without_a_state_attribute_is_judged_by_its_heartbeat(monkeypatch, queries, expected_error):
    card, function = build(QAT, vfs=2)
    function.qat, results = {}, iter(queries)
    values = {"queries_sent": 0, "queries_failed": 0, "config": 1}

    def read_heartbeat(path):
        directory, _, name = path.rpartition("/")
        if not queries or directory != f"/sys/kernel/debug/qat_4xxx_{FIRST}/heartbeat":
            return None
        if name == "status":
            result = next(results)
            values["queries_sent"] += result != "skipped"
            values["queries_failed"] += result == "failed"
            values[name] = 0 if result == "alive" else -1
        return f"{values[name]}\n\0".encode()

    replace_reads(monkeypatch, card.machine, read_heartbeat)
    error = card.driver.ailment()
    assert expected_error in error if expected_error else error is None


def test_a_blocked_unbind_fails_the_step_and_succeeds_when_repeated(monkeypatch):
    card, function = build(GPU)
    kernel, task = card.machine._kernel, card.task()
    vfio.bind(card.machine, FIRST)
    with kernel.changed:
        kernel.start_guest("guest", (FIRST,), defined=False)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="still blocked"):
        patch.setattr(card.machine, "write", partial(card.machine.write, timeout=0.01))
        vfio.release(card.machine, FIRST)
    assert "still blocked" in card.driver.refusal()
    with kernel.changed:
        del kernel.guests["guest"]
        kernel.changed.notify_all()
    until(lambda: not card.machine.find_blocked_call(FIRST))
    work.clean(card.driver, task)
    assert function.driver == "vfio-pci"


def test_a_vgpu_card_has_cyborgs_trait_for_its_default_type_only():
    card, _ = build(VGPU, vgpu="equal", vgpu_default="A40-24Q")
    card.driver.settle(())
    (report,) = card.driver.describe(())
    assert [trait for trait in report.traits if "_A40_" in trait] == ["CUSTOM_NVIDIA_2235_A40_24Q"]
