"""Each guide's `splice` commands, in order, through a shell, against a real server and simulated hosts."""

import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack, suppress
from importlib.resources import files
from pathlib import Path

import pytest

from splice.agent.config import Config, load
from splice.client import Client
from splice.model.errors import SpliceError
from tests.guides.pages import PAGES, ROOT, steps
from tests.harness import Process, Server, free_port, until

# The preset of each guide, and the commands that it shows but that need what this test has not: OpenStack, a file or
# database of the reader's, or a server and hosts other than those that are running.
GUIDES = {
    "README.md": ("gpu", "splice (serve|simulate)"),
    "cli.md": ("gpu", None),
    "explain.md": ("gpu", "splice explain req-"),
    "fpga.md": ("fpga", "splice simulate"),
    "hosts.md": ("gpu", "splice simulate"),
    "instances.md": ("gpu", None),
    "monitoring.md": ("gpu", None),
    "production.md": ("gpu", "splice database"),
    "quotas.md": ("gpu", None),
    "requests.md": ("gpu", None),
    "server.md": ("gpu", None),
    "smartnics.md": ("smartnic", "splice simulate"),
}
OTHERWISE = {"standalone.md", "openstack.md"}  # below, and by `make test-openstack`


def shell(line, folder, environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", line], cwd=folder, env=environment | {"PATH": path}, stdin=subprocess.DEVNULL,
        capture_output=True, text=True, timeout=300,
    )  # fmt: skip
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def test_every_page_with_commands_is_run():
    having = {page.name for page in PAGES if any(line.startswith("splice ") for _, line in steps(page.read_text()))}
    assert having - OTHERWISE == set(GUIDES)


@pytest.mark.parametrize("page", [page for page in PAGES if page.name in GUIDES], ids=lambda page: page.name)
def test_the_commands_of_a_guide_succeed(page, tmp_path):
    (preset, beyond), text = GUIDES[page.name], page.read_text()
    if domain := re.search(r"`guest.xml`:\n\n```xml\n(.*?)```", text, re.S):
        (tmp_path / "guest.xml").write_text(domain[1])
    with Server(tmp_path) as server, server.simulate(preset, "--hosts", 2):
        until(lambda: server.all_free(2))
        until(lambda: preset != "gpu" or all(host.room for host in server.admin.hosts()))
        for kind, line in steps(text):
            if kind != "sh":
                (tmp_path / kind).write_text(line)
            elif line.startswith("splice ") and not (beyond and re.match(beyond, line)):
                uuid = server.admin.requests()[-1].uuid if " UUID" in line else ""
                shell(line.replace(" UUID", f" {uuid}"), tmp_path, server.environment)


def test_from_bare_hosts_to_a_first_gpu_guest(tmp_path):
    """The simulator stands in for the host and its systemd unit, with the guide's selectors, token and certificate."""
    text = (ROOT / "docs/standalone.md").read_text().replace("0.0.0.0:7470", "127.0.0.1:7470")
    for shown, here in ((":7470", f":{free_port()}"), ("splice.example.com", "localhost"), ("/etc/splice", tmp_path)):
        text = text.replace(shown, str(here))
    server, printed = Process(tmp_path, "serve", "--config", "server.toml"), {}

    def hosts():
        with suppress(SpliceError):
            token = (tmp_path / "splice/server/admin-token").read_text().strip()
            return [Client(agent.url, token, agent.ca_file).hosts()]

    (tmp_path / "agent.toml").write_text(dict(steps(text))["agent.toml"])
    agent = load(tmp_path / "agent.toml", Config)
    with ExitStack() as running:
        for kind, line in steps(text):
            if kind != "sh":
                (tmp_path / kind).write_text(line)
            elif line == f"splice {' '.join(server.arguments)} &":
                with pytest.MonkeyPatch.context() as patch:
                    patch.chdir(tmp_path)
                    running.enter_context(server)
                until(lambda: (tmp_path / "splice/local-server.json").exists() and hosts())
            elif line.endswith("enable --now splice-agent"):
                cards = re.findall(
                    r"\[\[(?:card|node)]].*?\n\n", files("splice.sim").joinpath("presets/gpu.toml").read_text(), re.S
                )
                selectors = "[libvirt]" + (tmp_path / "agent.toml").read_text().partition("[libvirt]")[2]
                assert tomllib.loads(selectors)["device"]
                (tmp_path / "lab.toml").write_text("".join(cards) + selectors)
                login = {
                    "SPLICE_URL": agent.url,
                    "SPLICE_CA": agent.ca_file,
                    "SPLICE_TOKEN": Path(agent.token_file).read_text(),
                }
                running.enter_context(Process(tmp_path / "host", "simulate", tmp_path / "lab.toml", environment=login))
                until(lambda: any(host.room and host.free == {"PGPU": 8} for host in hosts()[0]))
            elif line.startswith(("splice ", "openssl ")):
                printed[" ".join(line.split()[1:3])] = shell(line, tmp_path, server.environment)
        assert "8/8 PGPU" in printed["host list"] and "1 host fits flavor one-gpu" in printed["explain one-gpu"]
        assert re.search(r"state: +running.*PGPU +Bound", printed["instance show"], re.S)
        until(lambda: hosts()[0][0].free == {"PGPU": 8})
