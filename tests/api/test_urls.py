"""No URL in a response makes a client of a TLS proxy send its token without TLS."""

from urllib.parse import urljoin
from uuid import uuid4

from keystoneauth1 import adapter, session, token_endpoint

from tests.operations.wire import fetch

PUBLIC = {"Host": "api.example.org"}
# Each with the origin of absolute URLs. Without one, they are relative.
PROXIES = [
    (PUBLIC | {"X-Forwarded-Proto": "https"}, "https://api.example.org"),
    (PUBLIC | {"X-Forwarded-Proto": "HTTPS, http"}, "https://api.example.org"),
    (PUBLIC | {"X-Forwarded-Proto": "https", "Forwarded": "for=192.0.2.1"}, "https://api.example.org"),
    ({"Forwarded": 'proto=https;host="api.example.org:8778", proto=http'}, "https://api.example.org:8778"),
    ({"X-Forwarded-Proto": "https", "X-Forwarded-Host": "api.example.org, inner"}, "https://api.example.org"),
    (PUBLIC | {"X-Forwarded-Proto": "http"}, "http://api.example.org"),
    (PUBLIC, ""),
    ({"X-Forwarded-For": "192.0.2.1"}, ""),
    (PUBLIC | {"X-Forwarded-Proto": "gopher"}, ""),
    ({"X-Forwarded-Proto": "https", "X-Forwarded-Host": "api.example.org/path"}, ""),
]


def test_urls_have_the_origin_that_the_client_used_or_are_relative(server):
    for index, (headers, origin) in enumerate([({}, server.url), *PROXIES]):
        uuid, name = str(uuid4()), f"CUSTOM_{index}"
        inventories = f"/resource_providers/{uuid}/inventories"
        for method, path, body, expected_path in (
            ("POST", "/resource_providers", {"name": uuid, "uuid": uuid}, f"/resource_providers/{uuid}"),
            ("POST", inventories, {"resource_class": "VCPU", "total": 1}, f"{inventories}/VCPU"),
            ("POST", "/resource_classes/", {"name": name}, f"/resource_classes/{name}"),
            ("PUT", f"/resource_classes/{name}_B", None, f"/resource_classes/{name}_B"),
            ("PUT", f"/traits/{name}", None, f"/traits/{name}"),
        ):
            location = server.http(method, f"/placement{path}", body, headers=headers).headers["Location"]
            resolved = urljoin(f"https://client.example.org/placement{path}", location)
            assert resolved == f"{origin or 'https://client.example.org'}/placement{expected_path}", headers
        version = server.http("GET", "/accelerator/v2", headers=headers).body
        assert version["links"][0]["href"] == f"{origin}/accelerator/v2", headers


def test_keystoneauth_follows_a_relative_location_to_its_own_endpoint(server):
    endpoint = f"{server.url}/placement"
    auth = token_endpoint.Token(endpoint, server.token)
    client = adapter.Adapter(session.Session(auth), endpoint_override=endpoint, additional_headers=PUBLIC)
    location = client.post("/resource_providers", json={"name": "p1"}).headers["Location"]
    assert location.startswith("resource_providers/")
    assert client.get(location).json()["name"] == "p1"


def test_the_session_cookie_is_secure_behind_a_tls_proxy(server):
    for extra_headers, is_secure in (({}, False), ({"X-Forwarded-Proto": "https"}, True)):
        headers = {"Sec-Fetch-Site": "same-origin"} | extra_headers
        response = fetch(server, "/sign-in", "POST", headers=headers, body=f"token={server.token}")
        assert ("Secure" in response.headers["Set-Cookie"], response.headers["Location"]) == (is_secure, "/")
