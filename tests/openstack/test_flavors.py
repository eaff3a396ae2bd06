"""A standalone flavor means what it means to Nova, wherever Nova gives it a meaning."""

import json
import subprocess

import pytest

from splice import cpus
from tests.instances.flavors import BOTH_REFUSE, NOVA_HAS, NOVA_LACKS, totals
from tests.openstack import stack


@pytest.mark.brief
def test_flavors_are_translated_as_nova_translates_them(server):
    refused = [(4, 2048, specs) for specs, _ in BOTH_REFUSE] + [flavor for flavor, *_ in NOVA_LACKS.values()]
    flavors = [flavor for flavor, *_ in NOVA_HAS.values()]
    command = [stack.VENV / "bin/python", stack.HERE / "peer/flavors.py"]
    novas = json.loads(subprocess.check_output(command, input=json.dumps(flavors + refused), text=True))
    assert novas[len(flavors) :] == [None] * len(refused)
    for name, (vcpus, ram, specs), nova in zip(NOVA_HAS, flavors, novas, strict=False):
        view = server.admin.create_flavor(name, vcpus, ram, 0, specs)
        cells = [[sorted(cpus.parse(c.cpus)), sorted(cpus.parse(c.dedicated)), c.memory_mb] for c in view.cells]
        traits = {g.name: [list(g.required), list(g.forbidden)] for g in view.groups if not g.name.startswith("node.")}
        assert {"totals": totals(view), "cells": cells, "traits": traits} == nova, name
