import re
import tomllib
from dataclasses import replace
from pathlib import Path

from splice.agent.scan import Function
from tests.agent.test_drivers import build
from tests.harness import until

PAGE = (Path(__file__).parents[2] / "docs/hardware.md").read_text()


def test_the_driver_in_the_manual_is_found_chosen_and_called(server, tmp_path):
    code, points = re.search(r"```python\n(# acme_driver.py.*?)```\n\n```toml\n(.*?)```", PAGE, re.S).groups()
    ((group, entries),) = tomllib.loads(points)["project"]["entry-points"].items()
    (tmp_path / "acme_driver.py").write_text(code)
    (installed := tmp_path / "acme-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nacme = {entries['acme']}\n")
    (spec := tmp_path / "lab.toml").write_text(
        '[[card]]\naddress = "41:00.0"\nid = "1234:0001"\n[[device]]\nid = "1234:*"'
    )
    hosts = server.simulate(spec)
    hosts.environment["PYTHONPATH"] = str(tmp_path)
    with hosts:  # a simulated host has no acme-wipe, so the first cleaning fails by that name
        (device,) = until(lambda: [each for each in server.admin.devices() if each.state == "quarantined"])
    assert "CUSTOM_ACME_REVISION_UNKNOWN" in device.traits and "acme-wipe 0000:41:00.0" in device.detail


def test_a_card_that_a_driver_finds_off_the_pci_bus_is_healthy():
    card, _ = build({"kind": "gpu"})
    driver = replace(card.driver, card=Function("0000:0c:00.0", "1234", "0001"))  # as `Driver.find` returns it
    assert driver.ailment() is None
