"""The simulated driver behind the names, arguments and errors of nvidia-ml-py."""

import ctypes
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pynvml as nv

from splice.sim.boards import BOARDS, TYPES, mixed_starts
from splice.sim.kernel import Kernel
from splice.sim.vgpu import Gpu, Instance, per_guest

_ids = itertools.count(1)


def _need(condition: object, code: int = nv.NVML_ERROR_NOT_SUPPORTED) -> None:
    if not condition:
        raise nv.NVMLError(code)


def _fill(items: Any, count: Any, values: list[Any]) -> None:
    items[: len(values)], count.contents.value = values, len(values)


def _id(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0


class Library:
    """Each call is made under the kernel's lock, and only between nvmlInit and nvmlShutdown."""

    def __init__(self, kernel: Kernel, pause: Callable[[float], None]) -> None:
        self._kernel, self._pause, self._calls = kernel, pause, Calls(kernel)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object) -> object:
            if name != "nvmlShutdown":  # a process that is killed closes its files
                self._pause(0)
            with self._kernel.changed:
                _need(name == "nvmlInit" or self._kernel.nvml_clients, nv.NVML_ERROR_UNINITIALIZED)
                return getattr(self._calls, name)(*arguments)

        return call


class Calls:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def nvmlInit(self) -> None:
        self._kernel.nvml_clients += 1

    def nvmlShutdown(self) -> None:
        self._kernel.nvml_clients -= 1

    def nvmlDeviceGetHandleByPciBusId(self, address: str) -> object:
        function = self._kernel.functions.get(address)
        known = function and (function.gpu or function.card.nvlinks) and function.driver == "nvidia"
        _need(known, nv.NVML_ERROR_NOT_FOUND)
        return self._kernel.functions[address].gpu or function

    def _far_end(self, gpu: object, link: int) -> str:
        ends = next(each.card.nvlinks for each in self._kernel.functions.values() if gpu is each or gpu is each.gpu)
        _need(link < len(ends), nv.NVML_ERROR_INVALID_ARGUMENT if ends else nv.NVML_ERROR_NOT_SUPPORTED)
        return ends[link]

    def nvmlDeviceGetNvLinkState(self, gpu: object, link: int) -> int:
        return int(bool(self._far_end(gpu, link)))

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, gpu: object, link: int) -> int:
        is_switch = self._far_end(gpu, link) == "nvswitch"
        return int(nv.NVML_NVLINK_DEVICE_TYPE_SWITCH if is_switch else nv.NVML_NVLINK_DEVICE_TYPE_GPU)

    def nvmlDeviceGetNvLinkRemotePciInfo(self, gpu: object, link: int) -> object:
        domain, bus, device = (int(each, 16) for each in self._far_end(gpu, link)[:-2].split(":"))
        return nv.nvmlPciInfo_t(domain=domain, bus=bus, device=device)

    def nvmlDeviceGetArchitecture(self, gpu: Gpu) -> int:
        return BOARDS[gpu.board].architecture

    def nvmlDeviceGetVgpuCapabilities(self, gpu: Gpu, capability: int) -> int:
        # Fractions in one guest, types on one GPU, and sizes on one GPU: the architecture that each needs.
        return int(BOARDS[gpu.board].architecture >= (5, 5, 7)[capability])

    def nvmlGetVgpuDriverCapabilities(self, capability: int) -> int:
        return 1

    def nvmlDeviceGetSupportedVgpus(self, gpu: Gpu) -> list[int]:
        return [kind.id for kind in gpu.types]

    def nvmlVgpuTypeGetName(self, kind: int) -> str:
        return TYPES[kind].name

    def nvmlVgpuTypeGetFramebufferSize(self, kind: int) -> int:
        return TYPES[kind].gigabytes << 30

    def nvmlVgpuTypeGetMaxInstances(self, gpu: Gpu, kind: int) -> int:
        return TYPES[kind].most

    def nvmlVgpuTypeGetMaxInstancesPerVm(self, kind: int) -> int:
        return per_guest(TYPES[kind])

    def nvmlVgpuTypeGetCapabilities(self, kind: int, capability: int) -> int:
        return 0

    def nvmlVgpuTypeGetGpuInstanceProfileId(self, kind: int) -> int:
        return profile.id if (profile := TYPES[kind].profile) else 0xFFFFFFFF

    def nvmlDeviceGetVgpuHeterogeneousMode(self, gpu: Gpu) -> int:
        _need(BOARDS[gpu.board].architecture >= 7 and not gpu.mig)
        return int(gpu.mixed)

    def nvmlDeviceSetVgpuHeterogeneousMode(self, gpu: Gpu, mode: int) -> None:
        self.nvmlDeviceGetVgpuHeterogeneousMode(gpu)
        _need(not gpu.vgpus, nv.NVML_ERROR_IN_USE)
        gpu.mixed = bool(mode)

    def nvmlDeviceGetVgpuTypeSupportedPlacements(self, gpu: Gpu, kind: int) -> object:
        starts = mixed_starts(TYPES[kind])
        return SimpleNamespace(placementSize=TYPES[kind].gigabytes, count=len(starts), placementIds=[*starts, 0])

    def nvmlDeviceGetMigMode(self, gpu: Gpu) -> list[int]:
        _need(BOARDS[gpu.board].profiles)
        return [int(gpu.mig)] * 2

    def nvmlDeviceSetMigMode(self, gpu: Gpu, mode: int) -> int:
        _need(BOARDS[gpu.board].profiles)
        if gpu.vgpus or gpu.instances:
            return int(nv.NVML_ERROR_IN_USE)
        gpu.mig, gpu.mixed = bool(mode), False
        return 0

    def nvmlDeviceGetGpuInstanceProfileInfo(self, gpu: Gpu, number: int) -> object:
        found = [each for each in BOARDS[gpu.board].profiles if each.number == number]
        _need(gpu.mig)
        _need(number <= max(profile.number for profile in BOARDS[gpu.board].profiles), nv.NVML_ERROR_INVALID_ARGUMENT)
        _need(found)
        return SimpleNamespace(id=found[0].id, instanceCount=found[0].most)

    def nvmlDeviceGetGpuInstancePossiblePlacements(self, gpu: Gpu, profile: int, items: Any, count: Any) -> None:
        (found,) = (each for each in BOARDS[gpu.board].profiles if each.id == profile)
        _fill(items, count, [nv.c_nvmlGpuInstancePlacement_t(start, found.size) for start in found.starts])

    def nvmlDeviceGetGpuInstances(self, gpu: Gpu, profile: int, items: Any, count: Any) -> None:
        ids = [number for number, each in gpu.instances.items() if each.profile.id == profile]
        _fill(items, count, [ctypes.cast(number, nv.c_nvmlGpuInstance_t) for number in ids])

    def nvmlDeviceCreateGpuInstanceWithPlacement(self, gpu: Gpu, profile: int, place: Any) -> object:
        (found,) = (each for each in BOARDS[gpu.board].profiles if each.id == profile)
        _need(gpu.mig and place.contents.size == found.size, nv.NVML_ERROR_INVALID_ARGUMENT)
        _need(gpu.can_cut(found, place.contents.start), nv.NVML_ERROR_INSUFFICIENT_RESOURCES)
        gpu.instances[number := next(_ids)] = Instance(found, place.contents.start)
        return ctypes.cast(number, nv.c_nvmlGpuInstance_t)

    def _instance(self, handle: Any) -> tuple[Gpu, Instance]:
        gpus = (function.gpu for function in self._kernel.functions.values() if function.gpu)
        return next((gpu, gpu.instances[_id(handle)]) for gpu in gpus if _id(handle) in gpu.instances)

    def nvmlGpuInstanceGetInfo(self, handle: Any) -> object:
        found = self._instance(handle)[1]
        return SimpleNamespace(id=_id(handle), placement=SimpleNamespace(start=found.start, size=found.profile.size))

    def nvmlGpuInstanceDestroy(self, handle: Any) -> None:
        gpu, found = self._instance(handle)
        _need(not found.engines and all(v.place != _id(handle) for v in gpu.vgpus.values()), nv.NVML_ERROR_IN_USE)
        del gpu.instances[_id(handle)]

    def nvmlGpuInstanceGetComputeInstanceProfileInfo(self, handle: Any, number: int, engine: int) -> object:
        _need(number < 5, nv.NVML_ERROR_INVALID_ARGUMENT)
        _need((1, 2, 3, 4, 7)[number] <= self._instance(handle)[1].profile.slices)
        return SimpleNamespace(id=number, sliceCount=(1, 2, 3, 4, 7)[number])

    def nvmlGpuInstanceGetComputeInstances(self, handle: Any, profile: int, items: Any, count: Any) -> None:
        found = [each for each in self._instance(handle)[1].engines if each == profile]
        _fill(items, count, [ctypes.cast(handle, nv.c_nvmlComputeInstance_t) for _ in found])

    def nvmlGpuInstanceCreateComputeInstance(self, handle: Any, profile: int) -> None:
        self._instance(handle)[1].engines.append(profile)

    def nvmlComputeInstanceDestroy(self, handle: Any) -> None:
        self._instance(handle)[1].engines.pop()
