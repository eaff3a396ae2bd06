"""A name is refused, or else stays text: in commands, XML, logs, terminals and pages."""

import io
import re
from html.parser import HTMLParser
from urllib.parse import quote
from uuid import uuid4
from xml.etree import ElementTree

import pytest

from splice.model.errors import Invalid
from splice.sim import fpga
from splice.sim.fleet import Fleet
from splice.sim.machine import SimulatedMachine
from tests.fpga.place import D5005
from tests.harness import until
from tests.instances.guests import BARE, Guests

MARKUP = "\"'><blink x=1>&amp;{{7*7}}$(id);%s"
WORST = MARKUP + "\x1b[2J\nFORGED line"
BAD_NAMES = [MARKUP, "a b", "a\n", "a;b", "a`b`", "a'", "a<b", "..", "é", "a\0"]


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found, self.text = set(), ""
        self.feed(page.decode())

    def handle_starttag(self, tag, attributes):
        self.found |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_names_of_bitstreams_hosts_profiles_and_instances_hold_nothing_that_needs_quoting(world):
    host, file = world.permitted("/agent/"), fpga.gbs(D5005, "f")
    for name in BAD_NAMES:
        for line, body, token in (
            ("POST /v1/agent/enrol", {"name": name, "secret": str(uuid4())}, None),
            ("PUT /v1/agent/report", {"name": name, "devices": []}, host),
            ("POST /v1/profiles", {"name": name, "groups": [{"resources:PGPU": 1}]}, None),
            ("POST /accelerator/v2/device_profiles", [{"name": name, "groups": [{"resources:PGPU": 1}]}], None),
            ("POST /v1/instances", {"name": name, "flavor": "gpu", "xml": BARE}, None),
            (f"PUT /v1/bitstreams/{quote(name, '').replace('.', '%2E')}", file, None),
        ):
            assert world.send(line, body, token).status == 400, (line, name)
    with pytest.raises(Invalid):
        world.admin.upload_bitstream("--force", io.BytesIO(file))


def test_what_a_bitstream_is_called_reaches_no_command(world, tmp_path, monkeypatch):
    commands, run = [], SimulatedMachine.run
    monkeypatch.setattr(SimulatedMachine, "run", lambda self, *w, **k: commands.append(w) or run(self, *w, **k))
    with Fleet(world.server.url, world.server.token, tmp_path, "fpga", ["fpga"]):
        world.admin.upload_bitstream("telling", io.BytesIO(fpga.gbs(D5005, "f")), function_name=MARKUP)
        world.admin.create_profile("loaded", [{"resources:FPGA": 1, "accel:function_name": MARKUP}])
        until(lambda: (host := world.admin.host("fpga")).free == host.total)
        assert world.admin.wait(world.admin.create_request("loaded")).state == "bound"
    assert any(world.admin.bitstream("telling").sha256 in " ".join(each) for each in commands)
    assert not re.search("telling|blink", str(commands))


def test_free_text_stays_text_in_pages_terminals_logs_and_xml(world):
    admin, host = world.admin, world.permitted("/agent/")
    handle = {"type": "PCI", "address": "0000:01:00.0", "physical_network": WORST}
    part = {"key": "k", "shapes": [{"resource_class": "CUSTOM_ODD", "placements": [1, 2], "handles": [handle, None]}]}
    part["obstacles"] = [{"slots": 2, "reason": WORST}]
    card = {"address": "a", "kind": "gpu", "driver": "pci", "deployables": [part]}
    cards = [card | dict.fromkeys(("model", "vendor", "serial", "switch", "root_port"), WORST)]
    cards.append({"address": MARKUP, "kind": "gpu", "driver": WORST, "problem": WORST})
    assert world.send("PUT /v1/agent/report", {"name": "odd", "devices": cards}, host).status == 204
    admin.create_profile("odd", [{"resources:CUSTOM_ODD": 1}], WORST)
    (binding,) = admin.create_request("odd").bindings
    admin.create_flavor(MARKUP, 1, 512, properties={"resources:PGPU": 1})
    Guests(admin).create("odd", MARKUP, project=WORST)
    world.send(f"DELETE /v1/profiles/{quote(WORST, '')}")

    assert ElementTree.fromstring(binding.xml).find(".//blink") is None
    assert admin.instance("odd").flavor == MARKUP
    pages = ["/hosts/odd", "/devices/odd_a", "/capacity", "/usage", "/history", "/explain", f"/hosts/{quote(MARKUP)}"]
    for path in pages:
        page = Tags(world.send(f"GET {path}").data)
        assert "blink" not in page.found and MARKUP in page.text, path
    for command in ("device list", "device show odd_a", "profile show odd", "instance show odd"):
        shown = world.server.cli(*command.split()).stdout
        assert MARKUP in shown and not re.search("\x1b|^FORGED", shown, re.MULTILINE), command
    refused = world.server.cli("host", "show", WORST).stderr
    assert MARKUP in refused and "\x1b" not in refused
    log = world.server.log.read_text()
    assert "FORGED" in log and not re.search("\x1b|^FORGED", log, re.MULTILINE)
