"""The stack's hypervisor ignores handles, so those that it was given go through Nova's libvirt driver too."""

import json
from xml.etree import ElementTree

import pytest

from tests.openstack import stack
from tests.openstack.cloud import FAKE
from tests.openstack.deployment import GPU, GPUS, given


@pytest.mark.only("whole")
@pytest.mark.brief
def test_handles_become_host_devices_in_the_domain(site, cloud, tmp_path):
    groups = (GPU, GPU, {"resources:CUSTOM_VF": "1"}, {"resources:CUSTOM_MDEV_NVIDIA_12": "1"}, FAKE)
    uuid = cloud.boot(cloud.flavor("every-kind", *groups))
    host = site.agent(cloud.host(uuid))
    (mdev,) = host.kernel.mdevs
    variables = {"ARQS": json.dumps(given(cloud, uuid)), "MDEV": mdev, "RESULT": tmp_path / "domain.xml"}
    stack.run("python", "-m", "unittest", "domain.Boot", PYTHONPATH=stack.HERE / "peer", **variables)
    domain = ElementTree.parse(variables["RESULT"])

    functions = {
        "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(each.get(part), 16) for part in ("domain", "bus", "slot", "function")))
        for each in domain.iterfind("devices/hostdev[@type='pci'][@managed='yes']/source/address")
    }
    (vf,) = functions - set(GPUS)
    assert functions == {*GPUS, vf} and vf.startswith("0000:51:") and vf != "0000:51:00.0"
    assert {host.function(address).driver for address in functions} == {"vfio-pci"}
    assert [each.get("uuid") for each in domain.iterfind("devices/hostdev[@type='mdev']/source/address")] == [mdev]
    assert len(domain.findall("devices/hostdev")) == 4
