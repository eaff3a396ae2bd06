from uuid import uuid4

import pytest

from tests.cluster.databases import KINDS, start_database


@pytest.fixture(scope="module", params=KINDS)
def database(request):
    with start_database(KINDS[request.param]) as running:
        yield running


@pytest.fixture
def name():
    return f"splice_{uuid4().hex}"
