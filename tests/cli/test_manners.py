"""What all commands have in common."""

import json
import os
import subprocess
import sys

import typer

from splice.cli import build
from tests.explain.site import shared_site, site  # noqa: F401
from tests.harness import SPLICE

GROUPS = {name: each for name, each in typer.main.get_command(build()).commands.items() if hasattr(each, "commands")}


def test_every_noun_has_the_same_verbs_and_each_verb_has_json():
    for noun, group in GROUPS.items():
        assert noun == "database" or {"list", "show", "delete"} <= set(group.commands), noun
        for verb, command in group.commands.items():
            assert command.help and any("--json" in each.opts for each in command.params), (noun, verb)


def test_help_imports_neither_the_client_nor_the_server():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", *SPLICE[1:], "--help"], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in imports.stderr.splitlines()}
    assert "typer" in loaded and not loaded & {"msgspec", "urllib3", "rich", "sqlalchemy", "falcon", "asyncio"}


def test_the_shell_completes_commands_and_names(site):  # noqa: F811
    def completions(line, **more):
        words = line.replace(":", " : ").split()  # as bash splits it
        asked = {"_SPLICE_COMPLETE": "complete_bash", "COMP_WORDS": "\n".join(words), "COMP_CWORD": str(len(words) - 1)}
        done = subprocess.run(SPLICE, env=site.server.environment | asked | more, capture_output=True, text=True)
        assert not done.stderr
        return done.stdout.split()

    site.admin.create_profile("trainer", [{"resources:PGPU": 1}])
    assert completions("splice qu") == ["quota"]
    assert completions("splice request create tra") == ["trainer"]
    assert completions("splice device show gpu-2_0000:3") == ["33:00.0", "34:00.0"]
    assert completions("splice device show gpu-2_0000:d1:") == ["00.0"]
    assert completions("splice host drain g", SPLICE_TOKEN="wrong") == []


def test_a_request_is_named_by_the_start_of_its_uuid(site):  # noqa: F811
    request = site.member("team").create_request(site.gpus(1))
    assert (
        site.server.http("GET", f"/v1/requests/{request.uuid[:6]}", token=site.admin.create_token("t").secret).status
        == 404
    )
    assert (
        site.server.cli("request", "delete", request.uuid[:6].upper()).stdout == f"Released request {request.uuid}.\n"
    )


def test_json_is_utf8_in_any_locale(site):  # noqa: F811
    site.admin.create_profile("accents", [{"resources:PGPU": 1}], "Zoë")
    command, plain = [*SPLICE, "profile", "show", "accents"], site.server.environment | {"PYTHONIOENCODING": "ascii"}
    assert json.loads(subprocess.check_output([*command, "--json"], env=plain))["description"] == "Zoë"
    assert rb"Zo\xeb" in subprocess.check_output(command, env=plain)


def test_a_reader_that_leaves_early_causes_no_traceback(site):  # noqa: F811
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*SPLICE, "device", "list"], env=site.server.environment, stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert done.stderr == b""
