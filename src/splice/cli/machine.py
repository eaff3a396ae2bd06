"""Commands that run on a host, or stand in for hosts."""

import contextlib
import gc
import logging
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from splice.model.errors import Invalid

app = typer.Typer()


@app.command()
def discover(
    sysfs: Annotated[Path | None, typer.Option(metavar="DIR", help="Read a captured /sys instead.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take `libvirt_folders` and `nova_config` from this file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every device as JSON.")] = False,
) -> None:
    """Show this machine's accelerators, and a configuration that selects them. Changes nothing."""
    import msgspec

    from splice.agent import discover as discovery
    from splice.agent.config import Config, load
    from splice.agent.machine import Linux

    folder = sysfs or Path("/sys")
    root = next(
        (path for path in (folder, folder / "sys") if (path / "bus").is_dir() or (path / "class").is_dir()), None
    )
    if root is None:
        raise Invalid(f"{folder} is not a sysfs tree. Give --sysfs the folder that holds bus/pci/devices.")
    found = discovery.discover(Linux(sysfs and root), load(config, Config) if config else None)
    if sysfs and not as_json:
        print("A captured tree does not show which devices processes, addresses, libvirt or Nova use.\n")
    print(msgspec.json.format(msgspec.json.encode(found)).decode() if as_json else "\n".join(discovery.describe(found)))


@app.command()
def agent(
    config: Annotated[Path, typer.Option(metavar="FILE", help="Which devices to offer, and to which server.")] = Path(
        "/etc/splice/agent.toml"
    ),
) -> None:
    """Offer this host's selected devices, and prepare and clean them."""
    from splice.agent.config import Config, load
    from splice.agent.service import serve

    if not config.exists():
        raise Invalid(f"There is no {config}. `splice discover` prints a configuration to start from.")
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    serve(load(config, Config))


@app.command()
def simulate(
    source: Annotated[
        str, typer.Argument(metavar="PRESET|FILE", help="gpu, vgpu, mig, fpga, smartnic, nvme, fake, or a file.")
    ],
    hosts: Annotated[int | None, typer.Option(metavar="N", min=1, help="How many hosts.  [default: 1]")] = None,
    host: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Name a host; may be repeated.")] = None,
    state: Annotated[Path | None, typer.Option(metavar="DIR", help="Where the hosts keep their identities.")] = None,
) -> None:
    """Run real agents, in one process, on simulated hardware."""
    from splice.sim.fleet import Fleet
    from splice.transport import locate, state_home

    if host and hosts not in (None, len(set(host))):
        raise Invalid(f"--hosts {hosts} disagrees with the {len(set(host))} given by --host. Use one or the other.")
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    url, token = locate()
    fleet = Fleet(url, token, state or state_home() / "simulate", source, host or hosts or 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.setswitchinterval(0.5)  # each of thousands of threads that waits for the GIL wakes this often
    with contextlib.suppress(KeyboardInterrupt):
        fleet.start()
        gc.freeze()
        print(f"Simulated hosts reporting to {url}: {len(fleet.hosts)}. Ctrl-C stops them.", flush=True)
        while not all(each.failure for each in fleet):
            time.sleep(1)
        raise next(each.failure for each in fleet if each.failure)
