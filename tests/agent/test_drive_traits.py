import pytest

from splice.agent import work
from tests.agent.test_drivers import build


@pytest.mark.parametrize(
    ("erase", "expected"),
    [(("crypto-sanitize",), {"HW_NVME_CES"}), (("block-sanitize",), {"HW_NVME_BES"}), (("format",), set())],
)
def test_a_drive_with_vfio_has_the_standard_traits_of_its_sanitize_capabilities(erase, expected):
    card, function = build({"kind": "nvme", "erase": erase})
    work.clean(card.driver, card.task())
    assert function.on_vfio
    assert set(card.driver.describe(())[0].traits) & {"HW_NVME_CES", "HW_NVME_BES"} == expected
