import pynvml

from splice.agent import work
from splice.sim import boards
from tests.agent.test_drivers import build


def test_a_mig_profile_that_is_newer_than_the_binding_is_offered_and_destroyed(monkeypatch):
    newest_index = max(profile.number for profile in boards.BOARDS["H100XM"].profiles)
    monkeypatch.setattr(pynvml, "NVML_GPU_INSTANCE_PROFILE_COUNT", newest_index - 1)
    card, function = build({"kind": "gpu", "board": "H100XM", "max_vfs": 7}, vgpu="mig")
    task = card.settled().task("CUSTOM_VGPU_H100XM_1_20C")
    work.prepare(card.driver, task)
    assert [instance.profile.number for instance in function.gpu.instances.values()] == [newest_index]
    work.clean(card.driver, task)
    assert not function.gpu.instances
