import pytest

from tests.harness import Server


@pytest.fixture
def on_sqlite(tmp_path):
    """A server that keeps its default database under `pytest --database` too."""
    with Server(tmp_path / "server", config='database = ""') as running:
        yield running
