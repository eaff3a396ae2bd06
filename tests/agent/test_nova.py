import pytest

from splice.agent.machine import Fault, Linux
from splice.agent.nova import NovaClaims
from splice.agent.scan import Function

VF = Function("0000:82:10.2", "8086", "10ca", parent="0000:82:00.0")


def claim(tmp_path, content):
    (tmp_path / "nova.conf").write_bytes(content.encode())
    return NovaClaims(Linux(), [str(tmp_path)]).claim(VF)


@pytest.mark.parametrize(
    ("content", "claimed"),
    [
        ('[pci]\ndevice_spec = {"vendor_id": "8086", "product_id": "10CA"}', True),
        ('[pci]\ndevice_spec = {"vendor_id": "8086", "product_id": "10c9"}', False),
        ('[pci]\r\ndevice_spec = {"address": "82:00.0"}\r\ndevice_spec = {"address": "83:00.0"}\r\n', True),
        ('[pci]\ndevice_spec = [{"address": "*:83:*.*"},\n   {"address": ":82:10."}]', True),
        ('[pci]\ndevice_spec = {"address": "*:83:*.*"}', False),
        ('[pci]\npassthrough_whitelist = \'{"address": {"bus": "8[12]", "function": "[2-7]"}}\'', True),
        ('[pci]\ndevice_spec = {"address": {"bus": "82", "function": "[3-7]"}}', False),
        ("[DEFAULT]\npci_passthrough_whitelist = {}", True),
        ('[pci]\n#device_spec = {}\ndevice_spec =\nalias = {"vendor_id": "8086"}', False),
        ('[pci]\ndevice_spec = {"devname": "no-such-nic"}', False),
        ("[devices]\nenabled_mdev_types = a, b\n[mdev_b]\ndevice_addresses = 0000:81:00.0,0000:82:10.2", True),
        ("[devices]\nenabled_mdev_types = a\n[mdev_b]\ndevice_addresses = 0000:82:10.2", False),
    ],
)
def test_novas_ways_of_claiming_a_device_are_understood(tmp_path, content, claimed):
    assert bool(claim(tmp_path, content)) is claimed


@pytest.mark.parametrize("spec", ['{"address": ', '{"vendor_id": "intel"}', "7"])
def test_a_claim_that_cannot_be_read_is_not_taken_for_none(tmp_path, spec):
    with pytest.raises(Fault, match=r"Cannot tell which devices Nova claims in .*nova\.conf"):
        claim(tmp_path, f"[pci]\ndevice_spec = {spec}")
