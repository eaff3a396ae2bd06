"""All that is asked of NVIDIA's management library. No call of it creates a vGPU; that is done in sysfs."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_uint, pointer
from functools import partial
from typing import Any

import pynvml as nv

from splice.agent.machine import Fault, Machine
from splice.agent.state import VgpuType
from splice.model import vgpu

# `sriov-manage` fails while any thread has NVML open, and the driver gives a new vGPU whichever place is vacant.
ONE_AT_A_TIME = threading.RLock()
_UNKNOWN = (nv.NVML_ERROR_NOT_SUPPORTED, nv.NVML_ERROR_FUNCTION_NOT_FOUND, nv.NVML_ERROR_INVALID_ARGUMENT)
_TIME_SLICED = 0xFFFFFFFF  # nvml.h calls it INVALID_GPU_INSTANCE_PROFILE_ID
_ROOM = 64  # more instances or placements than any GPU has
_MAX_PROFILE_COUNT = 1024  # ends a listing to which the driver never answers INVALID_ARGUMENT
NVSWITCH = "nvswitch"  # those of one host form one fabric


@contextmanager
def opened(machine: Machine, address: str) -> Iterator[Gpu]:
    library = machine.nvml()
    with ONE_AT_A_TIME:
        try:
            library.nvmlInit()
            try:
                yield Gpu(library, library.nvmlDeviceGetHandleByPciBusId(address))
            finally:
                library.nvmlShutdown()
        except nv.NVMLError as error:
            raise Fault(f"NVML, for {address}: {error}. Check NVIDIA's vGPU Manager with `nvidia-smi vgpu`.") from None


def nvlinks(machine: Machine, addresses: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """For each GPU that NVML reaches, a name for each of its active links, which is the same from both ends."""
    library, found = machine.nvml(), {}
    with ONE_AT_A_TIME, suppress(nv.NVMLError):
        library.nvmlInit()
        try:
            for address in addresses:
                with suppress(nv.NVMLError):
                    found[address] = tuple(sorted(set(_links(library, address))))
        finally:
            library.nvmlShutdown()
    return found


def _links(library: Any, address: str) -> Iterator[str]:
    gpu = library.nvmlDeviceGetHandleByPciBusId(address)
    for link in range(nv.NVML_NVLINK_MAX_LINKS):
        if _if_known(library.nvmlDeviceGetNvLinkState, gpu, link):
            kind = _if_known(library.nvmlDeviceGetNvLinkRemoteDeviceType, gpu, link)
            if kind == nv.NVML_NVLINK_DEVICE_TYPE_SWITCH:  # which may have no PCI address
                yield NVSWITCH
            elif kind == nv.NVML_NVLINK_DEVICE_TYPE_GPU:
                peer = library.nvmlDeviceGetNvLinkRemotePciInfo(gpu, link)
                yield " ".join(sorted([address, f"{peer.domain:04x}:{peer.bus:02x}:{peer.device:02x}.0"]))


def _if_known[T](call: Callable[..., T], *arguments: object) -> T | None:
    """None where the GPU or the driver is too old for the question."""
    try:
        return call(*arguments)
    except nv.NVMLError as error:
        if error.value in _UNKNOWN:
            return None
        raise


def _list_profiles(read_profile: Callable[[int], Any], known_count: int) -> list[Any]:
    """A driver can have more MIG profiles than the binding's `known_count`. INVALID_ARGUMENT ends them."""
    profiles = []
    for index in range(_MAX_PROFILE_COUNT):
        try:
            profiles.append(read_profile(index))
        except nv.NVMLError as error:
            if error.value not in (nv.NVML_ERROR_NOT_SUPPORTED, nv.NVML_ERROR_INVALID_ARGUMENT):
                raise
            if error.value == nv.NVML_ERROR_INVALID_ARGUMENT and index >= known_count:
                break
    return profiles


def _listed(call: Callable[..., object], item: Any, *arguments: object) -> list[Any]:
    items, count = (item * _ROOM)(), c_uint(_ROOM)
    call(*arguments, items, pointer(count))
    return list(items[: count.value])


def _mask(start: int, size: int) -> int:
    return ((1 << size) - 1) << start


class Gpu:
    def __init__(self, library: Any, handle: object) -> None:
        self._nv, self._gpu = library, handle

    # Modes.

    def _can(self, capability: int) -> bool | None:
        answer = _if_known(self._nv.nvmlDeviceGetVgpuCapabilities, self._gpu, capability)
        return None if answer is None else bool(answer)

    def is_mig(self) -> bool:
        return bool((_if_known(self._nv.nvmlDeviceGetMigMode, self._gpu) or [0])[0])

    def set_mig(self, on: bool) -> None:
        if (status := _if_known(self._nv.nvmlDeviceSetMigMode, self._gpu, int(on))) is None:
            raise Fault('This GPU has no MIG. Select it with `vgpu = "equal"`.')
        if status != nv.NVML_SUCCESS:
            raise Fault(f"MIG mode will change only after a reset: {nv.NVMLError(status)}. Reboot the host.")

    def is_mixed(self) -> bool:
        return bool(_if_known(self._nv.nvmlDeviceGetVgpuHeterogeneousMode, self._gpu))

    def set_mixed(self, on: bool) -> None:
        if on and not self._can(nv.NVML_DEVICE_VGPU_CAP_HETEROGENEOUS_TIMESLICE_SIZES):
            raise Fault('This GPU or its driver cannot mix sizes. Select it with `vgpu = "equal"`.')
        self._nv.nvmlDeviceSetVgpuHeterogeneousMode(self._gpu, int(on))

    # Types.

    def types(self, mode: str) -> list[VgpuType]:
        """Those that the GPU can hold in the mode that it is in."""
        library, gpu = self._nv, self._gpu
        profiles = self._profiles() if mode == "mig" else {}
        architecture = library.nvmlDeviceGetArchitecture(gpu)
        fractions = self._can(nv.NVML_DEVICE_VGPU_CAP_FRACTIONAL_MULTI_VGPU)
        shares_gpu = self._can(nv.NVML_DEVICE_VGPU_CAP_HETEROGENEOUS_TIMESLICE_PROFILES)
        shares_guest = _if_known(
            library.nvmlGetVgpuDriverCapabilities, nv.NVML_VGPU_DRIVER_CAP_HETEROGENEOUS_MULTI_VGPU
        )
        found = []
        for number in library.nvmlDeviceGetSupportedVgpus(gpu):
            profile = _if_known(library.nvmlVgpuTypeGetGpuInstanceProfileId, number)
            profile = None if profile == _TIME_SLICED else profile
            if (profile not in profiles) if mode == "mig" else (profile is not None):
                continue
            name, size = library.nvmlVgpuTypeGetName(number), library.nvmlVgpuTypeGetFramebufferSize(number)
            most = library.nvmlVgpuTypeGetMaxInstances(gpu, number)
            own_guest, own_type, own_size = (
                _if_known(library.nvmlVgpuTypeGetCapabilities, number, capability)
                for capability in (
                    nv.NVML_VGPU_CAP_MULTI_VGPU_EXCLUSIVE,
                    nv.NVML_VGPU_CAP_EXCLUSIVE_TYPE,
                    nv.NVML_VGPU_CAP_EXCLUSIVE_SIZE,
                )
            )
            # The driver keeps to one size in equal-size mode, and an old one to one type.
            group = name if own_type or not shares_gpu else str(size) if own_size or mode == "equal" else ""
            if profile is not None:
                if most > profiles[profile].instanceCount:
                    continue  # several of this type share one instance
                places = _listed(
                    library.nvmlDeviceGetGpuInstancePossiblePlacements, nv.c_nvmlGpuInstancePlacement_t, gpu, profile
                )
                placements, group = [_mask(each.start, each.size) for each in places], ""
            elif mode == "mixed":
                starts = library.nvmlDeviceGetVgpuTypeSupportedPlacements(gpu, number)
                placements = [_mask(start, starts.placementSize) for start in starts.placementIds[: starts.count]]
            else:
                placements = [1 << index for index in range(most)]
            whole = most == 1 and profile is None
            per_guest = _if_known(library.nvmlVgpuTypeGetMaxInstancesPerVm, number)
            mixes = shares_guest != 0 and not own_guest
            company = vgpu.company(vgpu.class_of(name), architecture, whole, fractions, per_guest, mixes)
            found.append(VgpuType(number, name, size, most, tuple(sorted(placements)), group, company, profile))
        return found

    # MIG instances.

    def _profiles(self) -> dict[int, Any]:
        """By id. NVML is asked by a number of its own, which is not the id."""
        read_profile = partial(self._nv.nvmlDeviceGetGpuInstanceProfileInfo, self._gpu)
        return {info.id: info for info in _list_profiles(read_profile, nv.NVML_GPU_INSTANCE_PROFILE_COUNT)}

    def instances(self) -> dict[tuple[int, int], Any]:
        """By their profile and slots."""
        found = {}
        for profile in self._profiles() if self.is_mig() else ():
            for each in _listed(self._nv.nvmlDeviceGetGpuInstances, nv.c_nvmlGpuInstance_t, self._gpu, profile):
                place = self._nv.nvmlGpuInstanceGetInfo(each).placement
                found[profile, _mask(place.start, place.size)] = each
        return found

    def _engines(self, instance: object) -> tuple[list[Any], list[Any]]:
        """The compute profiles of an instance, and its compute instances."""

        def read_profile(index: int) -> Any:
            engine_profile = nv.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
            return self._nv.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, engine_profile)

        profiles = _list_profiles(read_profile, nv.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
        listing = self._nv.nvmlGpuInstanceGetComputeInstances
        return profiles, [e for p in profiles for e in _listed(listing, nv.c_nvmlComputeInstance_t, instance, p.id)]

    def cut(self, profile: int, slots: int) -> int:
        """Have a GPU instance on these slots, with one compute instance that fills it. Return its id."""
        if (instance := self.instances().get((profile, slots))) is None:
            place = nv.c_nvmlGpuInstancePlacement_t(first_slot(slots), slots.bit_count())
            instance = self._nv.nvmlDeviceCreateGpuInstanceWithPlacement(self._gpu, profile, pointer(place))
        profiles, engines = self._engines(instance)
        if not engines:
            self._nv.nvmlGpuInstanceCreateComputeInstance(instance, max(profiles, key=lambda p: p.sliceCount).id)
        return int(self._nv.nvmlGpuInstanceGetInfo(instance).id)

    def destroy(self, profile: int, slots: int) -> None:
        if (instance := self.instances().get((profile, slots))) is not None:
            for engine in self._engines(instance)[1]:
                self._nv.nvmlComputeInstanceDestroy(engine)
            self._nv.nvmlGpuInstanceDestroy(instance)


def first_slot(slots: int) -> int:
    return (slots & -slots).bit_length() - 1
