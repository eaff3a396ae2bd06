"""No request gives a 500: good ones with each part spoilt in turn, and junk. SPOIL=all tries every value everywhere."""

import itertools
import json
import os
import re
from urllib.parse import quote, urlencode

import pytest

from tests.instances.guests import Guests
from tests.robustness import examples
from tests.robustness.world import ROUTES

GONE = object()
TEXTS = ["", " ", "\0", "a\r\nb: c", "é€😀", "\ud800", "²", "9" * 5000, "-1", "%s{0}'\"<&"]
TEXTS += ["in:", "!", ":", ",", "x" * 300]
NUMBERS = [0, -1, 3, 2**31, 2**63, 10**30, -(10**30), 1.5, 1e308, float("nan")]
SHAPES = [GONE, None, True, [], {}, [None], {"": {}}, "x", 1]
JUNK = [b"", b"null", b"[]", b"{}", b"[{}]", b'{"a":[]}', b"\xff", b'{"name":"\\ud800"}', b"[" * 100_000, b"1e999"]
STRIDE = 1 if os.environ.get("SPOIL") == "all" else 7
NOT_NOW = "/import|/program|/instances/|PUT .*/resource_classes"  # their good bodies do not suit this state
WRITES = [line for line in ROUTES if line.startswith(("POST", "PUT", "PATCH"))]


def places(value, path=()):
    for key, part in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        kinds = TEXTS if isinstance(part, str) else NUMBERS if isinstance(part, int | float) else []
        yield from ((path, list(value).index(key) if isinstance(key, str) else key, new) for new in [*kinds, *SHAPES])
        yield from places(part, (*path, list(value).index(key) if isinstance(key, str) else key))
        yield from ((path, list(value).index(key), (text,)) for text in TEXTS if isinstance(key, str))


def spoilt(value, path, position, new):
    """Steps are positions, because keys differ each time. A tuple is a new key."""
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    key, part = pairs[at := path[0] if path else position]
    new = spoilt(part, path[1:], position, new) if path else new
    pairs[at : at + 1] = [] if new is GONE else [(new[0], part) if isinstance(new, tuple) else (key, new)]
    return dict(pairs) if isinstance(value, dict) else [part for _, part in pairs]


def example(world, line):
    return next((body for pattern, body in examples.bodies(world).items() if re.fullmatch(pattern, line)), None)


def check(world, url, body=None, token=None, headers=None):
    reply = world.send(url, body, token, headers)
    assert reply.status < 500, (url[:300], str(body)[:1000], headers, world.server.log.read_text()[-2500:])
    return reply


@pytest.mark.parametrize("line", WRITES)
def test_no_body_gives_a_500(world, line):
    url, token = world.filled(line), world.permitted(line)
    for junk in JUNK:
        check(world, url, junk, token)
    if (good := example(world, line)) is None:
        assert check(world, url, b"{", token).status != 400 or not ROUTES[line].max_body, "it needs an example"
        return
    reply = check(world, url, good, token)
    assert reply.status < 300 or re.search(NOT_NOW, line), reply.data
    for place in itertools.islice(places(good), 0, None, STRIDE):
        if reply.status < 300:
            undo(world, line, reply)
        reply = check(world, url, json.dumps(spoilt(example(world, line), *place)).encode(), token)


def undo(world, line, reply):
    """So that the next body does not merely meet a conflict."""
    if line == "POST /v1/requests":
        world.admin.delete_request(reply.json()["uuid"])
    elif line == "POST /v1/instances":
        for each in reply.json():
            Guests(world.admin).delete(world.admin.finish(world.admin.instance(each["uuid"])).uuid)
    elif line.startswith("PATCH /accelerator/v2/accelerator_requests"):
        world.send(world.filled(line), {world.arq: [{"op": "remove", "path": "/hostname"}]})
    elif line == "PUT /placement/allocations/{uuid}":
        world.send(f"DELETE {reply.url}")
    elif line == "POST /placement/resource_providers/{uuid}/inventories":
        world.send(world.filled(line).replace("POST", "DELETE") + "/DISK_GB")


def test_no_import_gives_a_500(server):
    good = examples.snapshot()
    assert server.http("POST", "/v1/import?dry_run=true", good).status == 200
    for place in itertools.islice(places(good), 0, None, STRIDE):
        reply = server.http("POST", "/v1/import?dry_run=true", spoilt(good, *place))
        assert reply.status < 500, (spoilt(good, *place), server.log.read_text()[-2500:])


def test_no_query_gives_a_500(world):
    document = world.send("GET /v1/openapi.json").json()
    native = {
        f"/v1{path}": {each["name"]: "1" for each in methods["get"]["parameters"] if each["in"] == "query"}
        for path, methods in document["paths"].items()
        if "get" in methods and "{" not in path
    }
    for path, good in (examples.queries(world) | native).items():
        assert path in native or check(world, f"GET {path}?{urlencode(good)}").status == 200, path
        for key, value in good.items():
            rest = "" if path in native else urlencode({other: each for other, each in good.items() if other != key})
            texts = [*TEXTS, *(value[:-1] + each for each in TEXTS), *(f"{value},{each}" for each in TEXTS)]
            quoted = [quote(each, errors="surrogatepass") for each in texts[:: 1 + STRIDE // 4]]
            for text in [*quoted, f"1&{key}=1", "%"]:
                check(world, f"GET {path}?{rest}&{key}={text}")


def test_no_path_or_header_gives_a_500(world):
    headers = ["OpenStack-API-Version", "Accept", "Content-Type", "X-Service-Token", "Host", "Forwarded", "Cookie"]
    headers += ["X-Forwarded-Host", "Authorization", "Origin", "Range", "X-Auth-Token"]
    values = ["", "\xff", ";", "a/b;q=x", "placement", "placement 1.", "placement 1." + "9" * 5000, "[", "x:y", 'a="']
    cases = itertools.cycle(itertools.product(values, headers))
    for line in ROUTES:
        for text in TEXTS[:: 1 + STRIDE // 4] if "{" in line else ():
            check(world, re.sub(r"\{\w+\}", lambda _, t=text: quote(t, "", errors="surrogatepass"), line), b"{}")
        for value, name in itertools.islice(cases, 120 // STRIDE) if not line.startswith("DELETE") else ():
            check(world, world.filled(line), None if line.startswith("GET") else b"{}", headers={name: value})
