"""Real Splice processes for tests and benchmarks, on loopback and in a folder of their own."""

import http.client
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from splice.client import Client

SPLICE = [sys.executable, "-m", "splice"]
DATABASES = "SPLICE_TEST_DATABASES"  # `pytest --database KIND` sets it; every server then gets a database there


_PORTS = iter(random.Random().sample(range(20_000, 32_000), 12_000))  # the OpenStack tests have fixed ones below


def free_port():
    """Below the range of outgoing connections, one of which could take it while its server is down."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def until(condition, timeout=60, pause=0.02):
    """The first true value of `condition`. The timeout only keeps a broken run from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(pause)
    return value


class Reply(NamedTuple):
    status: int
    body: Any
    headers: http.client.HTTPMessage


class Process:
    """A `splice` command in the background. It can be stopped, killed and started again."""

    def __init__(self, folder, *arguments, environment=None):
        self.folder, self.arguments, self.process = Path(folder), [str(each) for each in arguments], None
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / f"{arguments[0]}.log"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SPLICE_")}
        self.environment = inherited | {"XDG_STATE_HOME": str(self.folder)} | (environment or {})

    def start(self):
        return self.launch()

    def launch(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen([*SPLICE, *self.arguments], env=self.environment, stdout=log, stderr=log)
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)  # for all its threads

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Server(Process):
    def __init__(self, folder, *options, config=None, port=None):
        self.port = port or free_port()
        self.url, self.state = f"http://127.0.0.1:{self.port}", Path(folder) / "state"
        super().__init__(folder, "serve", "--listen", f"127.0.0.1:{self.port}", "--state", self.state, *options)
        if DATABASES in os.environ and "--database" not in options and "database" not in (config or ""):
            from tests.cluster.databases import for_folder

            self.arguments += ["--database", for_folder(self.state)]
        if config is not None:
            (self.folder / "server.toml").write_text(config)
            self.arguments += ["--config", str(self.folder / "server.toml")]

    def start(self):
        return self.launch().wait()

    def wait(self):
        until(self._answers, pause=0.005)
        self.token = (self.state / "admin-token").read_text().strip()
        self.admin = Client(self.url, self.token)
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(OSError):
            return self.http("GET", "/healthz", token="").status == 200

    def port_is_free(self):
        with suppress(OSError), socket.create_server(("127.0.0.1", self.port)):
            return True

    def http(self, method, path, body=None, token=None, headers=None):
        """One request at the wire: as the admin unless a token is given, and at the newest microversions."""
        token = self.token if token is None else token
        defaults = {"Content-Type": "application/json", "OpenStack-API-Version": "placement 1.39, accelerator 2.3"}
        sent = defaults | ({"X-Auth-Token": token} if token else {}) | (headers or {})
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(
                method, path, body if body is None or isinstance(body, bytes) else json.dumps(body), sent
            )
            response = connection.getresponse()
            data, text = response.read(), response.headers.get("Content-Type", "").startswith("text/")
            return Reply(response.status, data.decode() if text else json.loads(data or "null"), response.headers)
        finally:
            connection.close()

    def cli(self, *arguments, token=None):
        """Run a command as a user on the server's own machine would."""
        environment = self.environment | ({} if token is None else {"SPLICE_TOKEN": token})
        return subprocess.run([*SPLICE, *arguments], env=environment, capture_output=True, text=True, timeout=120)

    def simulate(self, *arguments):
        """`splice simulate` against this server, not yet started."""
        return Process(self.folder, "simulate", *arguments)

    def all_free(self, hosts):
        found = self.admin.hosts()
        return len(found) == hosts and all(host.total and host.free == host.total for host in found)
