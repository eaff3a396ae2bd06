"""A good body for each route that takes one, and a good query for each that reads one."""

from uuid import UUID, uuid4

from tests.instances.guests import XML, disk
from tests.openstack.cloud import binding


def bodies(world):
    """By a pattern of the route. Made anew for each use, since names and generations are used up."""
    name, uuid, provider = f"n{uuid4().hex}", str(uuid4()), world.provider
    generation = world.send(f"GET /placement/resource_providers/{provider}").json()["generation"]
    current = {"resource_provider_generation": generation}
    inventory = {"total": 99, "reserved": 1, "min_unit": 1, "max_unit": 8, "step_size": 1, "allocation_ratio": 2.0}
    inventories = current | {"inventories": {"VCPU": inventory}}
    claim = {"allocations": {provider: {"resources": {"VCPU": 1}}}, "mappings": {"": [provider]}}
    claim |= {"project_id": "p", "user_id": "u", "consumer_generation": None, "consumer_type": "INSTANCE"}
    profile = {"name": name, "groups": [{"resources:PGPU": "1", "trait:CUSTOM_X": "preferred"}], "description": "d"}
    specs = {"resources:PGPU": 1, "hw:numa_nodes": "1", "hw:numa_cpus.0": "0-1", "hw:numa_mem.0": "2048"}
    flavor = {"name": name, "vcpus": 2, "ram": 2048, "disk": 1, "properties": specs}
    handle = {"type": "PCI", "address": "0000:01:00.0", "companions": ["0000:01:00.1"], "physical_network": "n"}
    shape = {"resource_class": "CUSTOM_CARD", "placements": [1, 2], "handles": [handle, None]}
    part = {"key": "k", "shapes": [shape], "traits": ["CUSTOM_T"], "obstacles": [{"slots": 2, "reason": "r"}]}
    part |= {"intake": [{"resource_class": "CUSTOM_CARD", "slots": 1}], "confirm": "c"}
    card = {"address": "0000:01:00.0", "kind": "gpu", "driver": "pci", "serial": name, "numa_node": 0, "model": "m"}
    node = {"number": 0, "socket": 0, "shared": [0], "dedicated": [1], "memory_mb": 4096, "huge_mb": {"2048": 2048}}
    compute = {"nodes": [node], "cpu_ratio": 2.0, "disk_gb": 10, "strangers": ["s"], "problem": None}
    return {
        "POST /placement/resource_providers": {"name": name, "uuid": uuid, "parent_provider_uuid": provider},
        "PUT /placement/resource_providers/{uuid}": {"name": name, "parent_provider_uuid": None},
        "PUT .*/aggregates": current | {"aggregates": [uuid]},
        "PUT .*/{uuid}/traits": current | {"traits": ["HW_CPU_X86_AVX"]},
        "POST .*/inventories": inventory | {"resource_class": "DISK_GB"},
        "PUT .*/inventories": inventories,
        "PUT .*/inventories/{name}": current | inventory,
        "P.* /placement/resource_classes.*": {"name": f"CUSTOM_{name.upper()}"},
        "POST /placement/allocations": {uuid: claim},
        "PUT /placement/allocations/{uuid}": claim,
        "POST /placement/reshaper": {"inventories": {provider: inventories}, "allocations": {uuid: claim}},
        "POST .*/device_profiles": [profile | {"uuid": uuid}],
        "POST .*/accelerator_requests": {"device_profile_name": "one"},
        "PATCH .*/accelerator_requests.*": {world.arq: binding("gpu-2", world.device.providers[0], uuid)},
        "PATCH .*/program": [{"op": "replace", "path": "/program", "value": [{"image_uuid": uuid}]}],
        "POST .*/host_ranking": {"groups": {"a": ["one", 0]}, "hosts": ["gpu-1"], "isolate": True},
        "POST .*/attributes": {"deployable_id": 1, "key": name, "value": "v"},
        "POST /v1/profiles": profile,
        "POST /v1/requests": {"profile": "one", "host": "gpu-1", "uuid": uuid},
        "POST /v1/flavors": flavor,
        "POST /v1/ports": {"profile": "nic", "name": name, "mac": f"02{uuid[-10:]}", "vlan": 5, "project": "red"},
        "POST /v1/instances": {"name": name, "flavor": "gpu", "xml": XML.format(disk("/{name}")), "host": "gpu-1"}
        | {"ports": [], "count": 2, "start": False, "project": "red", "uuid": uuid},
        "POST /v1/instances/.*": {"flavor": "gpu", "host": "gpu-2", "profile": "one", "port": None, "force": True},
        "PATCH /v1/quotas/.*": {"limits": {"PGPU": 100, "VCPU": None}, "unset": []},
        "POST /v1/functions": profile
        | {"groups": [{"resources:PGPU": 1}, {"resources:CUSTOM_NIC": 1}], "bitstreams": []},
        "POST /v1/devices/.*/program": {"bitstream": "b"},
        "POST /v1/apply": {
            "profile": [profile],
            "flavor": [flavor],
            "quota": [{"project": "p", "limits": {"PGPU": 1}}],
        },
        "POST /v1/tokens": {"name": name, "roles": ["reader"], "project": "p", "expires_in": 5},
        "POST /v1/import.*": snapshot(),
        "POST /v1/agent/enrol": {"name": name, "secret": name},
        "PUT /v1/agent/report": {"name": name, "devices": [card | {"deployables": [part]}]},
        "PUT /v1/agent/guests": {"compute": compute, "statuses": [{"uuid": uuid, "running": True}]},
        "POST /v1/agent/outcomes": [{"unit": uuid, "attempt": 0, "status": "done", "detail": "", "handle": handle}],
    }


def snapshot():
    root, child, guest, device, part, other = (str(UUID(int=n)) for n in range(6))
    stock = {"generation": 1, "root": root, "inventories": {"PGPU": {"total": 2, "reserved": 0, "step_size": 1}}}
    held = {"project": "p", "user": "u", "type": None, "generation": 1, "allocations": {child: {"PGPU": 1}}}
    card = {"number": 1, "host": "h", "address": "0000:01:00.0", "kind": "gpu", "vendor_id": "1", "product_id": "2"}
    arq = {"profile": "p", "group": 0, "project": "p", "state": "Bound", "host": "h", "provider": child}
    arq |= {"instance": guest, "handle": {"type": "PCI", "address": "0000:01:00.0"}, "handle_uuid": other}
    dated = {
        "profiles": {other: {"name": "p", "description": None, "groups": [{"resources:PGPU": "1"}]}},
        "devices": {device: card | {"model": None, "disabled": False}},
        "deployables": {
            part: {"number": 1, "device": device, "name": "h_k", "key": "k", "provider": child, "units": 2}
        },
        "attributes": {other: {"deployable": part, "key": "rc", "value": "PGPU"}},
        "arqs": {other: arq},
    }
    return {
        "traits": ["CUSTOM_T"],
        "providers": {root: stock | {"name": "h", "parent": None}, child: stock | {"name": "h_k", "parent": root}},
        "consumers": {guest: held},
    } | {kind: {uuid: each | {"created": 1.0} for uuid, each in found.items()} for kind, found in dated.items()}


def queries(world):
    """Of the compatible APIs and the dashboard. Those of the native API are in its OpenAPI document."""
    uuid = world.provider
    group = {"resources": "VCPU:1", "required": "!HW_CPU_X86_AVX", "member_of": f"!in:{uuid}", "in_tree": uuid}
    wide = {"limit": "5", "group_policy": "none", "root_required": "!HW_CPU_X86_AVX", "same_subtree": "_a"}
    filters = {"filters.field": "limit", "filters.value": "1"}
    return {
        "/placement/allocation_candidates": group | {f"{key}_a": value for key, value in group.items()} | wide,
        "/placement/resource_providers": group | {"name": "spare", "uuid": uuid},
        "/history": {"host": "gpu-1", "project": "red", "since": "2020-01-01", "marker": ""},
        "/usage": {"since": "2020-01-01"},
        "/": {"q": "gpu", "page": "1"},
        "/explain": {"what": "profile:one", "host": "gpu-1"},
        "/placement/traits": {"name": "startswith:HW", "associated": "true"},
        "/placement/usages": {"project_id": "red", "user_id": "u", "consumer_type": "all"},
        "/accelerator/v2/device_profiles": {"name": "one,nic"},
        "/accelerator/v2/accelerator_requests": {"instance": world.request.uuid, "bind_state": "resolved"},
        "/accelerator/v2/devices": {"hostname": "gpu-1", "type": "GPU", "vendor": "10de"} | filters,
        "/accelerator/v2/deployables": filters,
        "/accelerator/v2/attributes": {"deployable_id": "1", "key": "rc"} | filters,
    }
