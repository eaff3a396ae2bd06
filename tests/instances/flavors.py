"""Flavors with the translation that each must have. tests/openstack compares the same table with Nova's own."""

# name: (vcpus, ram, specs), the amounts of all groups together, and each cell's CPUs, pinned CPUs and memory.
NOVA_HAS = {
    "plain": ((4, 2048, {}), {"VCPU": 4, "MEMORY_MB": 2048}, []),
    "shared": ((4, 2048, {"hw:cpu_policy": "shared"}), {"VCPU": 4, "MEMORY_MB": 2048}, []),
    "dedicated": ((4, 2048, {"hw:cpu_policy": "dedicated"}), {"PCPU": 4, "MEMORY_MB": 2048}, [("0-3", "0-3", 2048)]),
    "pcpu": ((2, 512, {"resources:PCPU": "2"}), {"PCPU": 2, "MEMORY_MB": 512}, [("0-1", "0-1", 512)]),
    "mask": (
        (8, 4096, {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "0-3,7", "hw:numa_nodes": "2"}),
        {"VCPU": 3, "PCPU": 5, "MEMORY_MB": 4096},
        [("0-3", "0-3", 2048), ("4-7", "7", 2048)],
    ),
    "negative mask": (
        (4, 512, {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "^0-1"}),
        {"VCPU": 2, "PCPU": 2, "MEMORY_MB": 512},
        [("0-3", "2-3", 512)],
    ),
    "two nodes": (
        (4, 2048, {"hw:numa_nodes": "2"}),
        {"VCPU": 4, "MEMORY_MB": 2048},
        [("0-1", "", 1024), ("2-3", "", 1024)],
    ),
    "uneven": (
        (
            6,
            3072,
            {
                "hw:numa_nodes": "2",
                "hw:numa_cpus.0": "0,5",
                "hw:numa_cpus.1": "1-4",
                "hw:numa_mem.0": "1024",
                "hw:numa_mem.1": "2048",
            },
        ),
        {"VCPU": 6, "MEMORY_MB": 3072},
        [("0,5", "", 1024), ("1-4", "", 2048)],
    ),
    "small pages": ((2, 1024, {"hw:mem_page_size": "small"}), {"VCPU": 2, "MEMORY_MB": 1024}, [("0-1", "", 1024)]),
    "huge pages": ((2, 1024, {"hw:mem_page_size": "2MB"}), {"VCPU": 2, "MEMORY_MB": 1024}, [("0-1", "", 1024)]),
    "override": (
        (4, 2048, {"resources:VCPU": "0", "resources:CUSTOM_METAL": "1"}),
        {"CUSTOM_METAL": 1, "MEMORY_MB": 2048},
        [],
    ),
    "granular cpus": (
        (4, 512, {"resources1:VCPU": "1", "resources2:VCPU": "3", "group_policy": "none"}),
        {"VCPU": 4, "MEMORY_MB": 512},
        [],
    ),
    "groups": (
        (
            2,
            512,
            {
                "resources1:VGPU": "1",
                "trait1:CUSTOM_A": "required",
                "resources_b:VGPU": "2",
                "trait_b:CUSTOM_B": "forbidden",
                "trait:HW_CPU_X86_AVX2": "required",
                "group_policy": "isolate",
            },
        ),
        {"VCPU": 2, "MEMORY_MB": 512, "VGPU": 3},
        [],
    ),
}
NOVA_LACKS = {
    "by amounts": (
        (8, 4096, {"resources:VCPU": "2", "resources:PCPU": "6", "hw:numa_nodes": "2"}),
        {"VCPU": 2, "PCPU": 6, "MEMORY_MB": 4096},
        [("0-3", "1-3", 2048), ("4-7", "5-7", 2048)],
    ),
    "amounts and mask": (
        (8, 512, {"resources:VCPU": "2", "resources:PCPU": "6", "hw:cpu_dedicated_mask": "0-5"}),
        {"VCPU": 2, "PCPU": 6, "MEMORY_MB": 512},
        [("0-7", "0-5", 512)],
    ),
}
# For 4 CPUs and 2048 MB: specs, and the words of the refusal.
BOTH_REFUSE = [
    ({"hw:cpu_policy": "pinned"}, "Use one of: shared, dedicated, mixed"),
    ({"hw:cpu_policy": "mixed"}, "mixed needs hw:cpu_dedicated_mask"),
    ({"hw:cpu_dedicated_mask": "0"}, "it needs hw:cpu_policy=mixed"),
    ({"hw:cpu_policy": "dedicated", "hw:cpu_dedicated_mask": "0"}, "it needs hw:cpu_policy=mixed"),
    ({"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "0-3"}, "some, but not all"),
    ({"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "1,4"}, "some, but not all"),
    ({"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "3-1"}, "not a CPU or a range"),
    ({"hw:cpu_policy": "shared", "resources:PCPU": "4"}, "Make them agree"),
    ({"resources:PCPU": "3"}, "makes 3, not the 4"),
    ({"hw:numa_nodes": "3"}, "cannot be split evenly"),
    ({"hw:numa_nodes": "0"}, "1 or more"),
    ({"hw:numa_nodes": "2", "hw:numa_cpus.0": "0-1", "hw:numa_cpus.1": "2-3"}, "hw:numa_mem.N for each N"),
    ({"hw:numa_nodes": "1", "hw:numa_cpus.0": "0-2", "hw:numa_mem.0": "2048"}, "each of 0-3 one node"),
    ({"hw:numa_nodes": "1", "hw:numa_cpus.0": "0-3", "hw:numa_mem.0": "1024"}, "add up to 1024"),
    ({"hw:mem_page_size": "huge"}, "not a page size"),
]
ONLY_SPLICE_REFUSES = [
    ({"hw:cpu_polcy": "dedicated"}, "Did you mean hw:cpu_policy?"),
    ({"hw:numa_cpu.1": "0"}, "Did you mean hw:numa_cpus.1?"),
    ({"resource:PGPU": "1"}, "Did you mean resources:PGPU?"),
    ({"resources:PGUP": "1"}, "Did you mean PGPU"),
    ({"resources:PGPU": "-1"}, "whole number"),
    ({"trait:CUSTOM_A": "preferred"}, "required, forbidden"),
    ({"trait1:CUSTOM_A": "required"}, "asks for nothing"),
    ({"hw:mem_page_size": "3GB"}, "whole number of pages"),
    ({"hw:cpu_sockets": "3"}, "cannot multiply"),
    ({"hw:numa_devices.0": "1"}, "no node 0"),
    ({"hw:numa_nodes": "1", "resources_gpu:PGPU": "1", "hw:numa_devices.0": "gpu"}, "Did you mean _gpu?"),
    ({"resources:PGPU": "1", "resources: PGPU": "2"}, "given twice"),
    ({"Resources:PGPU": "1"}, "Did you mean resources:PGPU?"),
    ({"PGPU": "1"}, "Did you mean resources:PGPU?"),
    ({"group_polcy": "none"}, "Did you mean group_policy?"),
    ({"hw_numa_nodes": "2"}, "Did you mean hw:numa_nodes?"),
    ({"pci_passthrough:alias": "T4:1"}, "resources:PGPU=N"),
    ({"pci_passthru:alias": "T4:1"}, "does not know this key"),
    ({"aggregate_instance_extra_specs:gpu": "true"}, "trait:CUSTOM_NAME=required"),
    ({"site:note": "x, resources:PGPU"}, "Make that a key of its own"),
    ({"accel:device_profile": "nothing"}, "no device profile nothing"),
]


def totals(view):
    """As Nova counts: what a guest takes of its nodes is part of what it takes of its host, but for huge pages."""
    amounts = {}
    for group in view.groups:
        for name, amount in group.resources.items():
            if not name.startswith("CUSTOM_NUMA_"):
                name = "MEMORY_MB" if name.startswith("CUSTOM_HUGE_") else name
                amounts[name] = amounts.get(name, 0) + amount
    return amounts
