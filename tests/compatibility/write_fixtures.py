"""Write the fixtures of the current schema version: python -m tests.compatibility.write_fixtures

Once a version is released, its fixtures never change.
"""

import gzip
import json
import tempfile
from pathlib import Path

from splice.sim.fleet import Fleet
from splice.store.schema import VERSION
from tests.compatibility import encodings
from tests.harness import Server, until
from tests.instances.guests import BARE, Guests

FIXTURES = Path(__file__).with_name("fixtures")
VERSIONS = [f"{number:04}" for number in range(1, int(VERSION) + 1)]
HOST_SPEC = FIXTURES / "host.toml"


def write_deployment(scratch, output_directory):
    """Write a database, its backup, `agent.json` and a domain, while one instance is between two steps."""
    with Server(scratch / "server") as server, Fleet(server.url, server.token, scratch, HOST_SPEC, ["h1"]) as fleet:
        admin = server.admin
        until(lambda: server.all_free(1) and admin.host("h1").room)
        admin.create_profile("disk", [{"resources:CUSTOM_SSD": 1}])
        assert admin.wait(admin.create_request("disk")).state == "bound"
        guests = Guests(admin)
        guests.flavor("gpu", 2, 1024, resources__PGPU=1)
        guests.create("existing", "gpu")
        fleet["h1"].stop()
        admin.create_instances("pending", "gpu", BARE, start=True)
        server.cli("database", "backup", scratch / "backup.db", "--state", server.state).check_returncode()
        server.stop()
        (output_directory / "domain.xml").write_text(fleet["h1"].libvirt().find("existing").config + "\n")
    sources = {"splice.db": server.state / "splice.db", "backup.db": scratch / "backup.db"}
    if (write_ahead_log := server.state / "splice.db-wal").exists():
        sources["splice.db-wal"] = write_ahead_log
    for name, source in sources.items():
        (output_directory / f"{name}.gz").write_bytes(gzip.compress(source.read_bytes(), mtime=0))
    (output_directory / "agent.json").write_bytes((scratch / "h1/agent.json").read_bytes())


def write_fixtures(scratch):
    output_directory = FIXTURES / VERSION
    output_directory.mkdir(exist_ok=True)
    root_types = encodings.list_root_types(scratch)
    documents = {"keys": encodings.describe_keys(root_types), "examples": encodings.build_examples(root_types)}
    for name, document in documents.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(document.items()))
        (output_directory / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_deployment(scratch, output_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        write_fixtures(Path(scratch_directory))
