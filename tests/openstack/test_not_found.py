"""Splice recognises the 404 responses of the real services, and the mock's are the same."""

import asyncio
from uuid import uuid4

import pytest

from splice.model.errors import Unavailable
from splice.openstack import not_found, settings
from splice.openstack.cloud import Cloud
from splice.openstack.service import Refused
from tests.openstack.cloud import KEYSTONE
from tests.openstack_mock.cloud import create_not_found_response


@pytest.mark.brief
@pytest.mark.only("beside")
def test_a_missing_resource_is_distinguished_from_a_missing_route(cloud):
    client = Cloud(settings.Keystone(KEYSTONE, "splice", "pw"), settings.Nova(), settings.Endpoint(), None)
    uuid = str(uuid4())
    assert cloud.attempt("compute", "GET", f"/servers/{uuid}")[:2] == create_not_found_response(uuid)[:2]
    assert asyncio.run(client.server(uuid)) is None
    for method, subpath in (("GET", "/inventories"), ("GET", "/allocations"), ("DELETE", "")):
        assert asyncio.run(not_found.call_provider(client.placement, method, uuid, subpath)) is None
    with pytest.raises(Unavailable, match="not Placement's own response"):
        asyncio.run(not_found.call_provider(client.placement, "GET", uuid, "/unknown"))
    with pytest.raises(Refused) as raised:
        asyncio.run(anext(client.glance.download(f"/images/{uuid}/file")))
    assert raised.value.answer == 404 and raised.value.request_id
