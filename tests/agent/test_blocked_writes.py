"""A sysfs write that blocks times out, and its device is refused until the write has returned."""

import os

import pytest

from splice.agent.config import Config, Selector
from splice.agent.drivers import vfio
from splice.agent.machine import Fault, Linux, identify_devices
from splice.agent.survey import explain, survey
from tests.agent.bench import BEHIND_SWITCH, PLAIN
from tests.harness import until

MDEV = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0"


def test_a_blocked_write_times_out_and_fails_further_calls_on_its_device_until_it_returns(tmp_path):
    machine, directory = Linux(tmp_path), tmp_path / "bus/pci/devices" / PLAIN
    directory.mkdir(parents=True)
    (directory / "driver_override").write_text("(null)\n")
    os.mkfifo(tmp_path / "unbind")  # opening it blocks until there is a reader
    with pytest.raises(TimeoutError) as raised:
        machine.write(f"{tmp_path}/unbind", PLAIN, timeout=0.05)
    assert explain(raised.value) == machine.find_blocked_call(PLAIN)
    assert f"'{PLAIN}' to {tmp_path}/unbind is still blocked" in explain(raised.value)
    assert machine.find_blocked_call(BEHIND_SWITCH) is None
    with pytest.raises(TimeoutError, match="unbind is still blocked"):
        machine.write(f"{directory}/driver_override", "vfio-pci")
    with pytest.raises(TimeoutError, match="unbind is still blocked"):
        vfio.is_with_host(machine, PLAIN)
    assert (tmp_path / "unbind").read_text() == f"{PLAIN}\n"
    until(lambda: not machine.find_blocked_call(PLAIN))
    assert vfio.is_with_host(machine, PLAIN)


def test_a_tool_that_survives_its_timeout_blocks_its_device_until_it_exits(tmp_path, monkeypatch):
    monkeypatch.setattr("splice.agent.machine._KILL_TIMEOUT", 0.05)
    machine = Linux()
    os.mkfifo(fifo := tmp_path / "fifo")
    # A process in another session survives the signal, as one that is blocked in the kernel does.
    with pytest.raises(Fault, match="did not finish"):
        machine.run("setsid", "--fork", "sh", "-c", f"cat {fifo}", PLAIN, timeout=2)
    assert "is still blocked" in machine.find_blocked_call(PLAIN)
    fifo.write_text("")
    until(lambda: not machine.find_blocked_call(PLAIN))


def test_a_card_is_refused_while_its_unbind_is_blocked(bench):
    def get_refusal():
        return survey(bench.machine, Config(selectors=(Selector(address=PLAIN),)), {})[0][PLAIN].driver.refusal()

    vfio.bind(bench.machine, PLAIN)
    with bench.guest(PLAIN):
        with pytest.raises(TimeoutError):
            bench.machine.write("/sys/bus/pci/drivers/vfio-pci/unbind", PLAIN, timeout=0.05)
        assert "still blocked" in get_refusal()
    until(lambda: get_refusal() is None)


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("/sys/bus/pci/drivers_probe", PLAIN, {PLAIN}),
        (f"/sys/devices/pci0000:40/0000:40:01.0/{PLAIN}/reset", "1", {PLAIN}),
        (f"/sys/devices/pci0000:40/0000:40:01.0/{PLAIN}/{MDEV}/remove", "1", {PLAIN, MDEV}),
        ("/sys/devices/virtual/mtty/mtty/mdev_supported_types/mtty-1/create", MDEV, {"mtty", MDEV}),
    ],
)
def test_a_write_is_attributed_to_its_device_and_not_to_the_bridges_above(path, value, expected):
    assert identify_devices(path, value) == expected
