"""splice demo"""

import os
import select
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import typer

from splice.cli.output import connect
from splice.model.errors import SpliceError, Unavailable

app = typer.Typer()
_SPLICE = [sys.executable, "-m", "splice"]
_HOSTS, _GPUS = 3, 8
_PATIENCE = 15  # seconds
_DOMAIN = "<domain type='kvm'><os><type machine='q35'>hvm</type></os><features><acpi/></features></domain>"


@app.command()
def demo() -> None:
    """Show the main job on simulated hosts, with the real server, agent and commands. Leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="splice-demo-") as folder, socket.create_server(("127.0.0.1", 0)) as probe:
        listen = f"127.0.0.1:{probe.getsockname()[1]}"
        probe.close()
        os.environ.update(XDG_STATE_HOME=folder, SPLICE_URL="")
        os.environ.pop("SPLICE_TOKEN", None)
        _say(f"Start a server and {_HOSTS} simulated hosts with {_GPUS} GPUs each.")
        with (
            chdir(folder),
            _running(f"serve --listen {listen}", Path(folder), lambda: connect().hosts() == []),
            _running(f"simulate gpu --hosts {_HOSTS}", Path(folder), _all_free),
        ):
            _story()
            _guest_story()
            if _wants_dashboard():
                _dashboard(Path(folder))
    _say("To try this yourself, run `splice serve` and `splice simulate gpu`. The server's URL shows the dashboard.")


def _story() -> None:
    _run("host list")
    _say("Give a name to what a guest needs.")
    _run("profile create two-gpus resources:PGPU=2")
    _say("Ask for it. Splice chooses the host, claims and binds in one step.")
    _run("request create two-gpus")
    request = connect().requests()[0]
    _run(f"device list --host {request.host}")
    _say("A request that cannot fit is told why.")
    _run("profile create nine-gpus resources:PGPU=9")
    _run("request create nine-gpus", status=6)
    _say("Release the GPUs. They are offered again only after their host has reset them.")
    _run(f"request delete {request.uuid}")
    if not _soon(_all_free):
        raise Unavailable("The GPUs were not cleaned.")
    _run(f"device list --host {request.host}")
    _say("Both are clean and free again.")


def _guest_story() -> None:
    _say("Splice can run the guest too. A flavor takes Nova's extra specs.")
    specs = "--property hw:numa_nodes=2 --property hw:cpu_policy=dedicated --property resources:PGPU=4"
    _run(f"flavor create train --vcpus 8 --ram 65536 {specs}")
    _say("One command puts it on a host, with pinned CPUs and GPUs on the same NUMA nodes.")
    Path("guest.xml").write_text(_DOMAIN)
    _run("instance create trainer --flavor train --xml guest.xml --start")
    _say("Give it a NIC while it runs.")
    _run("profile create nic resources:CUSTOM_NIC=1")
    _run("port create uplink --profile nic --vlan 42")
    _run("instance attach trainer --port uplink")
    _say("Resize it to one GPU. What it had stays held until the resize is confirmed.")
    _run("flavor create infer --vcpus 4 --ram 16384 --property resources:PGPU=1")
    _run("instance resize trainer --flavor infer")
    _run("instance confirm trainer")
    _say("Move it to another host, and change your mind.")
    _run("instance move trainer")
    _run("instance revert trainer")
    _run("instance delete trainer")
    if not _soon(_all_free):
        raise Unavailable("The devices were not cleaned.")
    _run("host list")
    _say("Splice remembers who held what.")
    _run("history --project admin --limit 4")


def _wants_dashboard() -> bool:
    """A terminal may have nobody at it, so silence is no."""
    with suppress(OSError):
        if sys.stdout.isatty() and os.tcgetpgrp(0) == os.getpgrp():
            _say(f"Press Enter within {_PATIENCE} s to look around the dashboard, or type n to end.")
            return bool(select.select([0], [], [], _PATIENCE)[0]) and sys.stdin.readline().lower()[:1] in ("\n", "y")
    return False


def _dashboard(folder: Path) -> None:
    from splice.transport import locate

    client, others = connect(), {"mig": "CUSTOM_VGPU_H100XM_2_20C", "vgpu": "CUSTOM_VGPU_A40_8C"}

    def ready(preset: str) -> bool:
        return any(
            host.name == f"{preset}-1" and host.room and host.free.get(others[preset]) for host in client.hosts()
        )

    with (
        _running("simulate mig", folder, lambda: ready("mig")),
        _running("simulate vgpu", folder, lambda: ready("vgpu")),
    ):
        for preset, name in others.items():
            client.create_flavor(f"{preset}-slice", 4, 16384, properties={f"resources:{name}": 1})
        guests = {"train": ("trainer", 2), "infer": ("chat", 5), "mig-slice": ("lab", 4), "vgpu-slice": ("desk", 7)}
        for (flavor, (name, count)), project in zip(guests.items(), ["vision", "speech"] * 2, strict=True):
            client.create_instances(name, flavor, _DOMAIN, count=count, start=True, project=project)
        url, token = locate()
        _say(f"Open {url} and sign in with this token:")
        typer.echo(token)
        _say("Press Enter to end.")
        with suppress(KeyboardInterrupt):
            sys.stdin.readline()


def _all_free() -> bool:
    hosts = connect().hosts()
    return len(hosts) == _HOSTS and all(host.room and host.total and host.free == host.total for host in hosts)


def _say(text: str) -> None:
    typer.secho(f"\n# {text}", bold=True)


def _run(command: str, status: int = 0) -> None:
    typer.secho(f"\n$ splice {command}", fg="cyan")
    if subprocess.run([*_SPLICE, *shlex.split(command)], stderr=subprocess.STDOUT).returncode != status:
        raise SpliceError(f"`splice {command}` did not end as it should.")


@contextmanager
def _running(command: str, folder: Path, ready: Callable[[], bool]) -> Iterator[None]:
    typer.secho(f"$ splice {command} &", fg="cyan")
    log = folder / f"{command}.log"
    with log.open("w") as file, subprocess.Popen([*_SPLICE, *command.split()], stdout=file, stderr=file) as process:
        try:
            if not _soon(lambda: process.poll() is not None or ready()) or process.poll() is not None:
                raise Unavailable(f"`splice {command}` did not start:\n{log.read_text()}")
            yield
        finally:
            process.terminate()


def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(SpliceError):
            if condition():
                return True
        time.sleep(0.05)
    return False
