import pytest

from tests.robustness.world import populated


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with populated(tmp_path_factory.mktemp("world")) as made:
        yield made
