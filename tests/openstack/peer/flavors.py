"""Print Nova's own translation of the flavors on standard input: each a list of vCPUs, MB and extra specs."""

import json
import sys

from nova import exception, objects

objects.register_all()

from nova.scheduler.utils import ResourceRequest  # noqa: E402
from nova.virt import hardware  # noqa: E402


def translate(vcpus, ram, specs):
    flavor = objects.Flavor(name="f", vcpus=vcpus, memory_mb=ram, root_gb=0, ephemeral_gb=0, swap=0, extra_specs=specs)
    try:
        topology = hardware.numa_get_constraints(flavor, objects.ImageMeta(properties=objects.ImageMetaProps()))
    except exception.NovaException:
        return None
    request = ResourceRequest.from_request_spec(objects.RequestSpec(flavor=flavor, is_bfv=False))
    groups = {
        name or "": [sorted(group.required_traits), sorted(group.forbidden_traits)]
        for name, group in request._rg_by_id.items()
    }
    cells = (
        [[sorted(cell.total_cpus), sorted(cell.pcpuset), cell.memory] for cell in topology.cells] if topology else []
    )
    return {"totals": request.merged_resources(), "cells": cells, "traits": groups}


print(json.dumps([translate(*flavor) for flavor in json.load(sys.stdin)]))
