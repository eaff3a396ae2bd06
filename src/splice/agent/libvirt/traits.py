"""The standard traits of a host, which Nova's libvirt driver would report for its CPU and its QEMU."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import os_traits

from splice import cpus
from splice.agent.machine import Machine, text

# By Linux's flag, where the trait is not the flag in upper case without underscores.
_X86_TRAITS = frozendict({
    "aes": ("AESNI",),
    "amd_ssbd": ("AMD_SSBD",),
    "bmi1": ("BMI",),
    "fma": ("FMA3",),
    "gfni": ("AVX512GFNI",),
    "md_clear": ("INTEL_MD_CLEAR",),
    "pclmulqdq": ("CLMUL",),
    "pni": ("SSE3",),
    "rtm": ("TSX",),
    "sha_ni": ("SHA",),
    "svm": ("SVM", "AMD_SVM"),
    "vaes": ("AVX512VAES",),
    "virt_ssbd": ("AMD_VIRT_SSBD",),
    "vmx": ("VMX", "INTEL_VMX"),
    "vpclmulqdq": ("AVX512VPCLMULQDQ",),
})  # fmt: skip
_CAPABILITY_PREFIXES = frozendict({
    "arch": ("HW_ARCH_", "COMPUTE_ARCH_"),
    "devices/disk/enum[@name='bus']/value": ("COMPUTE_STORAGE_BUS_",),
    "devices/video/enum[@name='modelType']/value": ("COMPUTE_GRAPHICS_MODEL_",),
})  # fmt: skip


def read_traits(machine: Machine, capabilities: Element) -> tuple[str, ...]:
    """`capabilities` is libvirt's <domainCapabilities>."""
    candidates = {"COMPUTE_NODE", *_list_cpu_traits(machine), *_list_hypervisor_traits(capabilities)}
    return tuple(sorted(candidates.intersection(os_traits.get_traits())))


def read_address_bits(machine: Machine) -> int | None:
    match = re.search(r"(\d+) bits physical", _read_cpu_field(machine, "address sizes"))
    return int(match[1]) if match else None


def _read_cpu_field(machine: Machine, name: str) -> str:
    """Only the first processor's entry is read, because the whole file takes the kernel long on a large host."""
    cpuinfo = machine.read("/proc/cpuinfo", size=8192).decode(errors="replace")
    match = re.search(rf"^{name}\s*:(.*)\n", cpuinfo, re.MULTILINE)
    return match[1] if match else ""


def _list_cpu_traits(machine: Machine) -> Iterator[str]:
    for flag in _read_cpu_field(machine, "flags").split():
        yield from (f"HW_CPU_X86_{name}" for name in _X86_TRAITS.get(flag, [flag.replace("_", "").upper()]))
    yield from (f"HW_CPU_AARCH64_{flag.upper()}" for flag in _read_cpu_field(machine, "Features").split())
    if len(cpus.parse(text(machine, "/sys/devices/system/cpu/cpu0/topology/thread_siblings_list"))) > 1:
        yield "HW_CPU_HYPERTHREADING"


def _list_hypervisor_traits(capabilities: Element) -> Iterator[str]:
    def list_values(path: str) -> list[str]:
        return [re.sub("[-.]", "_", element.text or "").upper() for element in capabilities.iterfind(path)]

    for path, prefixes in _CAPABILITY_PREFIXES.items():
        yield from (prefix + value for prefix in prefixes for value in list_values(path))
    if "YES" in list_values("os/loader/enum[@name='secure']/value"):
        yield "COMPUTE_SECURITY_UEFI_SECURE_BOOT"
    if "EMULATOR" in list_values("devices/tpm/enum[@name='backendModel']/value"):
        yield from (f"COMPUTE_SECURITY_{model}" for model in list_values("devices/tpm/enum[@name='model']/value"))
        versions = list_values("devices/tpm/enum[@name='backendVersion']/value")
        yield from (f"COMPUTE_SECURITY_TPM_{version}" for version in versions)
