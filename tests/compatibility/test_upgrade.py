"""What a release left behind works in this one, and so does its agent."""

import gzip
import io
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from splice.sim.fleet import Fleet
from tests.compatibility.write_fixtures import FIXTURES, HOST_SPEC, VERSIONS
from tests.harness import until
from tests.instances.guests import Guests, parts, parts_in
from tests.preloaded import PreloadedServer

FIRST_RELEASE_COMMIT = "2ea7fdf"


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("source", ["database", "backup"])
def test_stored_deployment_continues_where_it_stopped(tmp_path, source, version):
    fixtures = FIXTURES / version
    server = PreloadedServer(tmp_path / "server")
    server.state.mkdir()
    for archive in fixtures.glob("splice.db*.gz" if source == "database" else "backup.db.gz"):
        (server.state / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    if source == "backup":
        server.cli("database", "restore", server.state / "backup.db", *server.arguments[3:]).check_returncode()
    elif "--database" in server.arguments:
        pytest.skip("the fixture is an SQLite database")
    with server:
        admin = server.admin
        assert admin.instance("pending").progress.operation == "create"
        fleet = Fleet(server.url, None, tmp_path, HOST_SPEC, ["h1"])  # no token: it must not need to enrol
        host = fleet["h1"]
        host.folder.mkdir()
        shutil.copy(fixtures / "agent.json", host.folder)
        host.libvirt().define((fixtures / "domain.xml").read_text())
        [request] = admin.requests()
        host.write(request.bindings[0].handle, "files")
        with fleet:
            # After a restore, the guest may have been created and moved since, so its stored XML is not defined.
            expected_state = "running" if source == "database" else "failed"
            assert admin.finish(admin.instance("pending")).state == expected_state
            existing = Guests(admin).act("existing", "start")
            assert (existing.state, existing.drift) == ("running", None)
            assert parts_in(host.libvirt().find("existing").live) == parts(existing)
            assert admin.request(request.uuid).state == "bound"
            assert host.read(request.bindings[0].handle) == "files"
            assert admin.audit() == []
            admin.delete_request(request.uuid)
            drive_name = f"h1_{request.bindings[0].handle.address}"
            until(lambda: admin.device(drive_name).state == "free")
            assert host.read(request.bindings[0].handle) == ""


def test_agent_of_the_first_release_works_with_this_server(server, tmp_path):
    command = ["git", "-C", Path(__file__).parents[2], "archive", FIRST_RELEASE_COMMIT, "src"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"needs a git checkout that has the commit {FIRST_RELEASE_COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as sources:
        sources.extractall(tmp_path)
    agent = server.simulate(HOST_SPEC, "--host", "h1")
    agent.environment["PYTHONPATH"] = str(tmp_path / "src")
    with agent:
        admin = server.admin
        until(lambda: server.all_free(1) and admin.host("h1").room)
        assert all(device.last_cleaning is None for device in admin.devices())  # which only newer agents report
        guests = Guests(admin)
        guests.flavor("both", 2, 1024, resources__PGPU=1, resources__CUSTOM_SSD=1)
        assert guests.create("guest", "both", start=True).state == "running"
        guests.delete("guest")
        until(lambda: server.all_free(1))
