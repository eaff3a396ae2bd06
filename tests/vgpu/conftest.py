import uuid

import pytest

from splice.sim.fleet import Fleet
from tests.agent.conftest import captures, shared_server  # noqa: F401
from tests.harness import until
from tests.vgpu.cards import Site


@pytest.fixture
def host(shared_server, tmp_path):  # noqa: F811
    """Starts one host, of a preset or of the cards that `cards.card` describes."""
    fleets = []

    def start(*cards):
        source = cards[0]
        if source not in ("vgpu", "mig"):
            source = tmp_path / "host.toml"
            source.write_text("".join(each.replace("BUS", f"{0x41 + n:x}") for n, each in enumerate(cards)))
        fleets.append(Fleet(*shared_server, tmp_path, source, [f"host-{uuid.uuid4().hex[:8]}"]).start())
        site = Site(*shared_server, *fleets[-1])
        until(site.devices)
        return site

    yield start
    for fleet in fleets:
        fleet.stop()
