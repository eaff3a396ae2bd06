"""What a unit counts as depends on the hardware, not on the names that it has been given."""

import pytest

from splice.devices.arqs import MAX_UNBOUND_PER_PROJECT
from splice.model.errors import OverQuota
from splice.sim.fleet import Fleet
from tests.harness import until
from tests.openstack.cloud import ARQS

HOST = """
[[card]]
address = "41:00.0"
id = "10de:2330"
kind = "gpu"
[[card]]
address = "42:00.0"
id = "15b3:1021"
kind = "nic"
max_vfs = 4
[[card]]
address = "43:00.0"
id = "8086:3e92"
kind = "gpu"
mdev_pool = 2
mdev_types = { i915-GVTg_V5_8 = 1 }

[[device]]
id = "10de:2330"
resource_class = "CUSTOM_H100"
[[device]]
id = "15b3:1021"
vfs = 2
resource_class = "CUSTOM_FAST_VF"
[[device]]
id = "8086:3e92"
mdev_types = ["i915-GVTg_V5_8"]
resource_class = "CUSTOM_DESKTOP"
"""


def test_a_unit_counts_as_its_kind_under_any_class_and_function_and_after_a_restart(server, tmp_path):
    (tmp_path / "host.toml").write_text(HOST)
    admin = server.admin
    with Fleet(server.url, server.token, tmp_path / "hosts", tmp_path / "host.toml"):
        until(lambda: server.all_free(1) and len(admin.hosts()[0].total) == 3)
        for custom_class, default_class in (
            ("CUSTOM_H100", "PGPU"),
            ("CUSTOM_FAST_VF", "CUSTOM_NIC"),
            ("CUSTOM_DESKTOP", "VGPU"),
        ):
            admin.create_profile(custom_class, [{f"resources:{custom_class}": 1}])
            assert not admin.set_quota("admin", {default_class: 0}).warnings
            assert f"may have 0 {default_class}" in admin.explain_profile(custom_class).over_quota
            with pytest.raises(OverQuota, match=f"may have 0 {default_class}"):
                admin.create_request(custom_class)
        admin.delete_quota("admin")

        admin.create_function("offload", [{"resources:CUSTOM_H100": 1}, {"resources:CUSTOM_FAST_VF": 1}])
        admin.create_profile("offload", [{"resources:CUSTOM_OFFLOAD": 1}])
        admin.set_quota("admin", {"PGPU": 0})
        admin.create_request("offload")
        assert admin.quota().used == {"CUSTOM_OFFLOAD": 1, "CUSTOM_FAST_VF": 1, "CUSTOM_NIC": 1}
        admin.set_quota("admin", {"PGPU": 1})
        admin.create_request("offload")
        admin.create_function("offload", [{"resources:CUSTOM_DESKTOP": 1}], replace=True)
        expected = {"CUSTOM_OFFLOAD": 2, "CUSTOM_FAST_VF": 1, "CUSTOM_NIC": 1, "CUSTOM_H100": 1, "PGPU": 1}
        assert admin.quota().used == expected
    server.kill()
    assert server.start().admin.quota().used == expected


def test_a_project_has_a_limited_number_of_unbound_arqs(server):
    server.admin.create_profile("wide", [{"resources:PGPU": 250}])
    ann, bob = (server.admin.create_token(name, project=name).secret for name in ("ann", "bob"))

    def create_arqs(token):
        return server.http("POST", f"/accelerator/v2{ARQS}", {"device_profile_name": "wide"}, token)

    for _ in range(MAX_UNBOUND_PER_PROJECT // 250):
        uuids = [arq["uuid"] for arq in create_arqs(ann).body["arqs"]]
    refused = create_arqs(ann)
    assert refused.status == 409 and "may have 10,000 accelerator requests" in refused.body["error_message"]
    assert create_arqs(bob).status == 201
    for deleted_uuids, expected_status in ((uuids[1:], 409), (uuids[:1], 201)):
        assert server.http("DELETE", f"/accelerator/v2{ARQS}?arqs={','.join(deleted_uuids)}", token=ann).status == 204
        assert create_arqs(ann).status == expected_status
