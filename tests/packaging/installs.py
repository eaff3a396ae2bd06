"""Splice as others get it: installed into an empty environment, away from the checkout. Needs a package index."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from splice.sim.fleet import Fleet
from tests.harness import Server, free_port, until

ROOT = Path(__file__).parents[2]
PYTHONS = [sys.executable, *os.environ.get("PYTHONS", "").split()]
PIP = ["-m", "pip", "--disable-pip-version-check"]


def run(*command, cwd, succeeds=True):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SPLICE_"))}
    done = subprocess.run(
        command, cwd=cwd, env=environment | {"XDG_STATE_HOME": str(cwd)}, capture_output=True, text=True, timeout=900
    )
    assert (done.returncode == 0) == succeeds and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it would be committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, *PIP, "wheel", "--no-deps", repository, cwd=folder)
    return next(folder.glob("splice-*-py3-none-any.whl"))


@pytest.fixture
def nobody():
    """An address that is the test's own, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def install(python, source, folder, *options):
    """Without the pins, as a user's pip would resolve it."""
    run(python, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/python", *PIP, "install", "--no-compile", *options, source, cwd=folder)
    return folder / "venv/bin/splice"


@pytest.mark.parametrize("python", PYTHONS)
def test_the_wheel_needs_no_compiler_runs_the_demo_and_says_how_to_get_an_extra(python, wheel, nobody, tmp_path):
    splice = install(python, wheel, tmp_path, "--only-binary", ":all:")
    assert "<hostdev" in run(splice, "demo", cwd=tmp_path)
    installed = run(splice.with_name("python"), *PIP, "freeze", cwd=tmp_path)
    assert "falcon" in installed and not re.search(
        r"(?im)^(keystone|nova|.*placement|.*cyborg|oslo.messaging|libvirt)", installed
    )

    (tmp_path / "keystone.toml").write_text(
        f'[keystone]\nauth_url = "http://{nobody}"\nusername = "u"\npassword = "p"\n'
    )
    (tmp_path / "agent.toml").write_text(f'url = "http://{nobody}"\n[libvirt]\nuri = "test:///default"\n')
    backup, pip = ["database", "backup", "copy.db", "--database"], f"{splice.with_name('python')}"
    for extra, command in (
        (
            "openstack",
            ["serve", "--listen", f"127.0.0.1:{free_port()}", "--auth", "keystone", "--config", "keystone.toml"],
        ),
        ("libvirt", ["agent", "--config", "agent.toml"]),
        ("postgresql", [*backup, f"postgresql://{nobody}/splice"]),
        ("mariadb", [*backup, f"mysql://{nobody}/splice"]),
    ):
        advice = re.search(
            rf"{re.escape(pip)}\S* -m pip install 'splice\[{extra}]'",
            said := run(splice, *command, cwd=tmp_path, succeeds=False),
        )
        assert advice, said
    run("sh", "-c", advice[0], cwd=tmp_path)
    assert "pip install" not in run(splice, *command, cwd=tmp_path, succeeds=False)


def test_an_install_from_a_git_url_runs_the_demo(repository, tmp_path):
    assert "<hostdev" in run(install(sys.executable, f"git+{repository.as_uri()}", tmp_path), "demo", cwd=tmp_path)


@pytest.fixture(scope="module")
def nova_wheel(repository, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("nova_wheel")
    run(sys.executable, *PIP, "wheel", "--no-deps", repository / "plugins/nova", cwd=output_directory)
    return next(output_directory.glob("splice_nova-*-py3-none-any.whl"))


def test_splice_nova_follows_splices_ranking_with_nova_on_python_3_11(repository, tmp_path):
    python = tmp_path / "venv/bin/python"
    install((ROOT / ".peers/python3.11").resolve(), "nova", tmp_path, "-c", ROOT / "tests/openstack/requirements.txt")
    nova_packages = set(run(python, *PIP, "list", "--format=freeze", cwd=tmp_path).splitlines())
    run(python, *PIP, "install", "./plugins/nova", cwd=repository)
    packages = set(run(python, *PIP, "list", "--format=freeze", cwd=tmp_path).splitlines())
    assert [line.partition("==")[0] for line in packages ^ nova_packages] == ["splice-nova"]

    with Server(tmp_path / "server") as server, Fleet(server.url, server.token, tmp_path, "gpu", ["cn2"]):
        until(lambda: server.all_free(1))
        server.admin.create_profile("gpu", [{"resources:PGPU": 1}])
        (tmp_path / "nova.conf").write_text(
            f"[placement]\nauth_type = admin_token\nendpoint = {server.url}\ntoken = {server.token}\n"
            f"[cyborg]\nendpoint_override = {server.url}/accelerator/v2\n[splice]\ntimeout = 60\n"
        )
        output = run(python, Path(__file__).with_name("nova_scheduler.py"), tmp_path / "nova.conf", cwd=tmp_path)
    assert json.loads(output.splitlines()[0]) == {"python": [3, 11], "hosts": ["cn2", "cn1", "cn3"]}, output


def test_splice_and_splice_nova_share_an_environment_and_no_file(wheel, nova_wheel, tmp_path):
    python = install(sys.executable, wheel, tmp_path, "--no-deps").with_name("python")

    def list_importable_modules():
        program = "import importlib.util as u; print(*filter(u.find_spec, ['splice.client', 'splice.nova']))"
        return run(python, "-B", "-c", program, cwd=tmp_path).split()

    assert list_importable_modules() == ["splice.client"]
    run(python, *PIP, "install", "--no-deps", nova_wheel, cwd=tmp_path)
    assert list_importable_modules() == ["splice.client", "splice.nova"]
    run(python, *PIP, "uninstall", "-y", "splice", cwd=tmp_path)
    assert list_importable_modules() == ["splice.nova"]
