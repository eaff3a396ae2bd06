"""Liveness does not depend on the wall clock."""

import os

from splice.sim.fleet import Fleet
from tests.harness import Server, until

# Adds the modification time of CLOCK_FILE, in seconds, to the wall clock of the process that imports it.
SITECUSTOMIZE = """import os, time
get_real_time = time.time
time.time = lambda: get_real_time() + os.stat(os.environ["CLOCK_FILE"]).st_mtime
"""


def test_dead_host_becomes_silent_after_the_servers_clock_is_set_back(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (clock_file := tmp_path / "clock").touch()
    os.utime(clock_file, (86400, 86400))
    server = Server(tmp_path / "server", config="silent_after = 3")
    server.environment |= {"PYTHONPATH": str(tmp_path), "CLOCK_FILE": str(clock_file)}
    with server, Fleet(server.url, server.token, tmp_path / "hosts", "fake", 2) as fleet:
        until(lambda: server.all_free(2))
        os.utime(clock_file, (0, 0))
        fleet["fake-1"].stop()
        until(lambda: server.admin.host("fake-1").state == "silent")
        assert server.admin.host("fake-2").state == "up"
