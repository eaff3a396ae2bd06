"""A small fleet in which every state can be seen. `python -m tests.dashboard.scene FOLDER` takes its pictures."""

import sys
import tempfile
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from pathlib import Path

from splice.client import Client
from splice.sim.fleet import Fleet
from tests.harness import Server, until

DOMAIN = "<domain type='kvm'><os><type machine='q35'>hvm</type></os><features><acpi/></features></domain>"
PRESETS = {"gpu": 4, "mig": 2, "vgpu": 1, "nvme": 1, "fpga": 1, "smartnic": 1}
TOP = {"x": 0, "y": 0, "width": 1280, "height": 776}
PINNED = {"hw:numa_nodes": 1, "hw:cpu_policy": "dedicated"}
FLAVORS = {
    "train.4xh100": (16, 131072, PINNED | {"resources:PGPU": 4}),
    "train.2xh100": (8, 65536, PINNED | {"resources:PGPU": 2}),
    "train.5xh100": (16, 131072, PINNED | {"resources:PGPU": 5}),
    "infer.h100": (4, 32768, {"resources:PGPU": 1}),
    "mig.1g": (2, 16384, {"resources:CUSTOM_VGPU_H100XM_1_10C": 1}),
    "mig.3g": (4, 32768, {"resources:CUSTOM_VGPU_H100XM_3_40C": 1}),
    "desk.a40": (4, 16384, {"resources:CUSTOM_VGPU_A40_8C": 1}),
}
GUESTS = [  # name, flavor, host, count, project
    ("llm-train", "train.4xh100", "gpu-1", 1, "research"),
    ("whisper", "infer.h100", "gpu-1", 1, "speech"),
    ("segment", "train.2xh100", "gpu-2", 3, "vision"),
    ("pretrain", "train.4xh100", "gpu-3", 2, "research"),
    ("embed", "mig.3g", "mig-1", 1, "search"),
    ("notebook", "mig.1g", "mig-1", 6, "research"),
    ("desk", "desk.a40", "vgpu-1", 4, "vision"),
]


@contextmanager
def scene(folder, presets=PRESETS):
    """The server, with `hosts` by name and `tokens` for a manager and a member of the project `vision`."""
    with Server(folder / "server") as server, ExitStack() as fleets:
        admin, server.hosts = server.admin, {}
        for preset, count in presets.items():
            spec = _linked(folder) if preset == "gpu" else preset
            server.hosts |= fleets.enter_context(Fleet(server.url, server.token, folder, spec, count)).hosts
        until(lambda: all(device.state == "free" for device in admin.devices() if device.kind in ("gpu", "nic")))
        until(lambda: all(host.room for host in admin.hosts() if "gpu" in host.name or "mig" in host.name))
        for name, (vcpus, ram, properties) in FLAVORS.items():
            admin.create_flavor(name, vcpus, ram, properties=properties)
        admin.create_profile("one-gpu", [{"resources:PGPU": 1}])
        for name, flavor, host, count, project in GUESTS:
            for made in admin.create_instances(name, flavor, DOMAIN, host, count=count, start=True, project=project):
                assert admin.finish(made).state == "running"
        server.tokens = {role: admin.create_token(role, [role], "vision").secret for role in ("manager", "member")}
        member, host = Client(server.url, server.tokens["member"]), server.hosts["gpu-1"]
        broken, stuck = (member.create_request("one-gpu", "gpu-1") for _ in range(2))
        host.set(broken.bindings[0].handle, reset_fails=True)
        host.hold(stuck.bindings[0].handle, guest="stray")
        for request in (broken, stuck):
            member.delete_request(request.uuid)
        server.broken, server.stuck = (f"gpu-1_{each.bindings[0].handle.address}" for each in (broken, stuck))
        until(lambda: admin.device(server.broken).state == "quarantined" and admin.device(server.stuck).detail)
        if "fpga" in presets:
            _use_functions(admin)
        admin.set_quota("vision", {"PGPU": 20})
        admin.disable_device("gpu-4_0000:b4:00.0")
        yield server
        assert "Traceback" not in server.log.read_text(), server.log.read_text()


def _linked(folder):
    """The preset `gpu`, with NVLink among the four GPUs of each NUMA node."""
    text = files("splice.sim").joinpath("presets/gpu.toml").read_text()
    selectors = "".join(
        f'[[device]]\naddress = "0000:{bus}:00.0"\nnvlink = "board-{number // 4}"\n'
        for number, bus in enumerate(["13", "14", "33", "34", "93", "94", "b3", "b4"])
    )
    (folder / "gpu.toml").write_text(text.replace('[[device]]\nid = "10de:2330"\n', selectors))
    return folder / "gpu.toml"


def _use_functions(admin):
    until(lambda: len(admin.bitstreams()) == 5)
    until(lambda: all(d.state == "free" for host in ("fpga-1", "smartnic-1") for d in admin.devices(host)))
    admin.create_function("gzip", bitstreams=["gzip-d5005", "gzip-arria10"])
    admin.create_profile("gzip", [{"resources:CUSTOM_GZIP": 1}])
    admin.create_profile("ipsec", [{"resources:FPGA": 1, "resources:CUSTOM_NIC_X": 1, "accel:bitstream_id": "3AFE"}])
    made = [admin.wait(admin.create_request(name)) for name in ("gzip", "gzip", "ipsec")]
    admin.delete_request(made[0].uuid)
    until(lambda: all(device.state != "cleaning" for device in admin.devices("fpga-1")))


def main():
    from tests.dashboard.browser import chromium, signed_in

    with tempfile.TemporaryDirectory() as folder, scene(Path(folder)) as server, chromium() as browser:
        pages = {"fleet": "/", "host": "/hosts/gpu-1", "mig": "/hosts/mig-1", "device": f"/devices/{server.broken}"}
        pages |= {name: f"/{name}" for name in ("capacity", "history", "usage")}
        pages |= {name: f"/hosts/{name}-1" for name in ("vgpu", "fpga", "smartnic")}
        pages["explain"] = "/explain?what=flavor:train.5xh100"
        for scheme in ("light", "dark"):
            with signed_in(browser, server, color_scheme=scheme) as page:
                for name, path in pages.items():
                    page.goto(server.url + path)
                    page.screenshot(path=Path(sys.argv[1], f"{name}-{scheme}.png"), full_page=True)
                page.goto(server.url + pages["host"])
                page.screenshot(path=Path(sys.argv[1], f"readme-{scheme}.png"), clip=TOP)


if __name__ == "__main__":
    main()
