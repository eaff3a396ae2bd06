import json
import re

import pytest

from tests.harness import Server


def test_the_demo_tells_the_whole_story(tmp_path):
    result = Server(tmp_path).cli("demo")
    assert result.returncode == 0, result.stdout + result.stderr
    before, after = result.stdout.split("splice request delete")
    assert before.count("<hostdev") == len(re.findall(r" used +0/1 PGPU", before)) == 2
    assert "have fewer than 9 free PGPU" in before
    assert len(re.findall(r" free +1/1 PGPU", after)) == 8
    assert "it was train on" in after and after.count("8/8 PGPU") == 3


def test_a_request_from_profile_to_release(server, gpus):
    assert server.cli("profile", "create", "pair", "resources:PGPU=1", "resources: CUSTOM_NIC = 1").returncode == 0
    request = json.loads(server.cli("request", "create", "pair", "--json").stdout)
    addresses = [each["handle"]["address"] for each in request["bindings"]]
    assert " ".join(addresses) in server.cli("request", "list").stdout
    assert server.cli("request", "show", request["uuid"]).stdout.count("</hostdev>") == 2
    assert request["uuid"] in server.cli("device", "show", f"{request['host']}_{addresses[0]}").stdout
    assert server.cli("request", "delete", request["uuid"]).returncode == 0
    assert json.loads(server.cli("request", "list", "--json").stdout) == []


def test_mistakes_get_one_sentence_and_a_status_for_their_kind(server):
    server.admin.create_profile("trainer", [{"resources:PGPU": 1}])
    for arguments, status, words in (
        ("request create trainr", 4, "Did you mean trainer?"),
        ("request create trainer --host nowhere", 4, "There is no host nowhere"),
        ("profile create p resources:PGPU", 1, "Write KEY=VALUE"),
        ("profile create p [{", 1, "not valid JSON"),
        ("profile show ../hosts", 4, "could not be found"),
        ("token create t --role boss", 1, "Use one of: admin"),
    ):
        result = server.cli(*arguments.split())
        assert (result.returncode, result.stdout) == (status, "") and words in result.stderr, result.stderr
    assert "not valid here" in server.cli("host", "list", token="wrong").stderr
    server.stop()
    assert "Is it running?" in server.cli("host", "list").stderr
    server.start()


def test_a_description_cannot_drive_the_terminal(server):
    server.admin.create_profile("p", [{"resources:PGPU": 1}], "\x1b[2J[bold]x")
    assert r"\x1b[2J[bold]x" in server.cli("profile", "show", "p").stdout


@pytest.mark.parametrize("same", [True, False])
def test_the_local_admin_token_goes_only_to_the_local_server(server, tmp_path, same):
    with Server(tmp_path / "other") as other:
        server.environment["SPLICE_URL"] = server.url if same else other.url
        assert ("This needs a token" in server.cli("host", "list").stderr) != same
