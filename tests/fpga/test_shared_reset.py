"""An Alveo's reset also reaches a second FPGA of its board or its bus."""

import pytest

from tests.harness import until

FPGA_TEMPLATE = """
    {{ address = "{slot}.0", id = "10ee:513c", kind = "alveo", group = "{slot}.0", vpd_serial = "{serial}" }},
    {{ address = "{slot}.1", id = "10ee:513d", kind = "alveo-user" }},
"""


@pytest.mark.parametrize(("second_slot", "second_serial"), [("b0:00", "U30"), ("af:01", "OTHER")], ids=["board", "bus"])
def test_an_fpga_is_not_reset_while_another_that_shares_the_reset_is_bound(site, tmp_path, second_slot, second_serial):
    cards = FPGA_TEMPLATE.format(slot="af:00", serial="U30")
    cards += FPGA_TEMPLATE.format(slot=second_slot, serial=second_serial)
    (spec := tmp_path / "u30.toml").write_text(f'card = [{cards}]\ndevice = [{{ id = "10ee:513c" }}]')
    site.start(spec)
    released, kept = (site.request({"resources:FPGA": 1}) for _ in range(2))
    released_handle, kept_handle = (request.bindings[0].handle for request in (released, kept))
    for handle in (released_handle, kept_handle):
        site.host.write(handle, "secret")
    site.admin.delete_request(released.uuid)
    manager = released_handle.address[:-1] + "0"
    until(lambda: "would also reset" in str(site.device(manager).units[0].detail))
    assert site.host.read(kept_handle) == "secret"
    site.release(kept)
    assert [site.host.read(handle) for handle in (released_handle, kept_handle)] == ["", ""]
    assert until(lambda: site.device(manager).last_cleaning).method == "hot reset by xbmgmt"
