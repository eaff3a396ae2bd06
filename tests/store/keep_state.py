"""Store a small state of the current schema version in states/: python -m tests.store.keep_state

Once a version is released, its file never changes.
"""

import gzip
import tempfile
from pathlib import Path

from splice.sim.fleet import Fleet
from splice.store.schema import VERSION
from tests.fpga.place import Site
from tests.harness import Server, until
from tests.instances.guests import Guests


def fill(server, site):
    admin, guests = server.admin, Guests(server.admin)
    for preset in ("gpu", "vgpu", "mig", "nvme", "smartnic", "fpga"):
        site.enter_context(Fleet(server.url, server.token, site.folder / preset, preset))
    until(lambda: len(hosts := admin.hosts()) == 6 and all(host.total for host in hosts) and admin.host("gpu-1").room)
    admin.create_token("alice", project="vision")
    admin.set_quota("vision", {"PGPU": 4})
    admin.create_function("zip", bitstreams=[site.upload("zip-d5005").id])
    for name, wanted in {
        "gpu": "PGPU",
        "vgpu": "CUSTOM_VGPU_A40_16C",
        "zip": "CUSTOM_ZIP",
        "nic": "CUSTOM_NIC",
    }.items():
        admin.create_profile(name, [{f"resources:{wanted}": 1}])
        assert admin.wait(admin.create_request(name)).state == "bound"
    admin.delete_request(admin.create_request("gpu").uuid)  # for the history
    admin.create_port("nic", "eth", "02:00:00:00:00:42", 42)
    guests.flavor("pair", 8, 8192, resources__PGPU=2, hw__cpu_policy="dedicated")
    guests.create("trainer", "pair")
    admin.drain_host("mig-1")
    deployable = server.http("GET", "/accelerator/v2/deployables").body["deployables"][0]["id"]
    note = {"deployable_id": deployable, "key": "rack", "value": "7"}
    assert server.http("POST", "/accelerator/v2/attributes", note).status == 201


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, Site(server, Path(folder)) as site:
        fill(server, site)
        server.cli("database", "backup", backup := Path(folder, "backup"), "--state", server.state).check_returncode()
        (Path(__file__).with_name("states") / f"{VERSION}.db.gz").write_bytes(gzip.compress(backup.read_bytes()))
