import pytest

from tests.preloaded import PreloadedServer

MISTAKES = [
    ({"resource:PGPU": 1}, "resource:PGPU: unknown key", "Did you mean resources:PGPU?"),
    ({"PGPU": 1}, "PGPU: unknown key", "resources:CLASS"),
    ({"resources:PGPU": 0}, "resources:PGPU: the amount is '0'", "1 or more"),
    ({"resources:PGPU": "-1"}, "resources:PGPU: the amount is '-1'", "1 or more"),
    ({"resources:PGPU": "x"}, "resources:PGPU", "whole number"),
    ({"resources:PGPU": 10**6}, "1000000", "at most 256"),
    ({"resources:pgpu": 1}, "no such resource class", "Did you mean PGPU"),
    ({"resources:PGPU": 1, "trait:CUSTOM_A": "maybe"}, "trait:CUSTOM_A: the value is 'maybe'", "required, forbidden"),
    ({"resources:PGPU": 1, "trait:GOLD": "required"}, "trait:GOLD: no such trait", "CUSTOM_"),
    ({"resources:PGPU": 1, "accel:bitstream": "1"}, "accel:bitstream", "bitstream_id"),
    ({"resources:PGPU": 1, "resources: PGPU": 2}, "twice", "Keep one"),
    ({"trait:CUSTOM_A": "required"}, "groups[0] asks for no device", "resources:PGPU=1"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with PreloadedServer(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.mark.parametrize("path", ["/v1/profiles", "/accelerator/v2/device_profiles"])
@pytest.mark.parametrize(("group", "field", "fix"), MISTAKES)
def test_a_mistyped_profile_names_the_field_and_the_fix_and_changes_nothing(server, path, group, field, fix):
    reply = server.http("POST", path, {"name": "bad", "groups": [group]})
    assert reply.status == 400 and field in str(reply.body).replace("\\", "") and fix in str(reply.body)
    assert server.http("GET", "/v1/profiles/bad").status == 404
    assert server.http("GET", "/placement/traits/CUSTOM_A").status == 404


def test_a_profile_as_people_type_it_equals_a_clean_one(server):
    typed = server.admin.create_profile("typed", [{"resources: PGPU": 2, " trait:CUSTOM_B ": " required"}])
    assert typed.groups == ({"resources:PGPU": "2", "trait:CUSTOM_B": "required"},)
    assert typed.warnings == ("No device has PGPU now.", "No device has CUSTOM_B now.")
