"""Against what real drivers showed, and against NVIDIA's own table and library."""

import inspect
import re
import tarfile

import pynvml
import pytest

from splice.agent.drivers import mdev, nvidia, nvml
from splice.agent.machine import Fault, Linux, text
from splice.agent.scan import MDEV_PARENTS
from splice.agent.state import VgpuType
from splice.model import vgpu
from splice.model.budget import Budget
from splice.sim.boards import TYPES
from splice.sim.nvml import Calls

CALLED = set(re.findall(r"\.(nvml[A-Z]\w+)", inspect.getsource(nvml)))


@pytest.fixture
def table(captures):
    """How many of each type one GPU holds."""
    found = re.findall(r"(?m)^ {12}(\S+): (\d+)$", (captures / "nvidia-vgpu-types.yaml").read_text())
    return {name: int(count) for name, count in found}


@pytest.fixture
def machine(captures, tmp_path):
    with tarfile.open(captures / "harvester-nvidia-vgpu-sysfs.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Linux(next(tmp_path.glob("**/sys")))


def test_every_name_in_nvidias_table_is_understood(table):
    names = [vgpu.parse(vgpu.class_of(name)) for name in table]
    assert len({vgpu.class_of(f"NVIDIA {name}") for name in table}) == len(names) == 710
    assert len({name.board for name in names}) == 51 and sum(name.slices > 0 for name in names) == 239
    assert [sum(name.series == series for name in names) for series in "CQ"] == [480, 230]
    assert not any(vgpu.never_legal({vgpu.class_of(name): 2}, {}) for name in table)


def test_the_simulated_boards_hold_what_nvidias_table_says(table):
    ours = {
        kind.name.split()[1]: kind.most for kind in TYPES.values() if kind.series in "QC" and kind.board[0] not in "MP"
    }
    assert ours == {name: table[name] for name in ours}


def test_a_vendor_vfio_vf_lists_its_types(machine):
    found = nvidia.creatable(machine, "0000:26:00.4")
    assert (len(found), found[1147], found[2164]) == (23, "NVIDIA L40S-1Q", "NVIDIA L40S-3B")
    assert {vgpu.parse(vgpu.class_of(name)).board for name in found.values()} == {"L40S"}


def test_a_budget_with_one_4q_offers_what_the_captured_a2_did(machine):
    vf, types = "0000:08:01.7", {}
    for number, kind in enumerate(mdev.types_of(machine, vf)):
        about = text(machine, f"{MDEV_PARENTS}/{vf}/mdev_supported_types/{kind.type}/description")
        size, most = map(int, re.search(r"framebuffer=(\d+)M.*max_instance=(\d+)", about).groups())
        name, slots = vgpu.class_of(kind.name), tuple(1 << index for index in range(most))
        types[name] = VgpuType(number, kind.name, size, most, slots, str(size), vgpu.company(name, 7, most == 1))
    budget = Budget(tuple((name, kind.placements) for name, kind in types.items()), terms=nvidia.terms_of(types, 16))
    assert len(budget.counts()) == 15
    offered = budget.claimed({"guest": {"CUSTOM_VGPU_A2_4Q": 1}}).counts()
    assert offered.keys() == set(map(vgpu.class_of, nvidia.creatable(machine, vf).values())) and len(offered) == 3


def test_the_simulated_library_takes_the_arguments_of_the_real_one():
    assert len(CALLED) > 20
    for name in CALLED:
        inspect.signature(getattr(pynvml, name)).bind(*list(inspect.signature(getattr(Calls, name)).parameters)[1:])


def test_a_real_driver_exports_every_function_that_is_called(captures):
    exported = set((captures / "nvidia-smi-h100-mig.txt").read_text().split())
    for name in CALLED - {"nvmlInit"}:
        function = inspect.unwrap(getattr(pynvml, name))
        symbols = set(re.findall(r'_nvmlGetFunctionPointer\("(\w+)"', inspect.getsource(function)))
        assert symbols and symbols <= exported, name


def test_the_real_library_explains_a_gpu_that_it_cannot_reach():
    with pytest.raises(Fault, match="vGPU Manager"), nvml.opened(Linux(), "ffff:ff:1f.7"):
        pass
