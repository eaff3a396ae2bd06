"""The dashboard, with tokens of the real Keystone."""

import pytest

from tests.dashboard.test_pages import cookie, sign_in
from tests.openstack.cloud import Cloud
from tests.openstack.deployment import keystone_server
from tests.operations.wire import fetch

pytestmark = pytest.mark.brief


def test_a_keystone_token_signs_in_with_its_own_roles(tmp_path):
    with keystone_server(tmp_path) as server:
        assert b"openstack token issue" in fetch(server, "/", headers={}).data
        assert sign_in(server, "nonsense").status == 401
        admin, member = (cookie(sign_in(server, Cloud().token(user))) for user in ("admin", "demo"))
        paths = ("/", "/capacity", "/history?project=demo", "/hosts/none")
        assert [fetch(server, path, headers=admin).status for path in paths] == [200, 200, 200, 404]
        assert [fetch(server, path, headers=member).status for path in paths] == [303, 200, 403, 403]
