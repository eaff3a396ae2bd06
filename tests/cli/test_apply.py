"""splice apply, with the file that the manual shows."""

import json
import os
import pty
import subprocess

import pytest

from splice.declaration import Declaration, ProjectQuota
from splice.model.errors import Conflict, Forbidden
from tests.explain.site import shared_site  # noqa: F401
from tests.guides.pages import ROOT, steps
from tests.harness import SPLICE

FILE = dict(steps((ROOT / "docs/cli.md").read_text()))["site.toml"]


@pytest.fixture
def site(shared_site, tmp_path):  # noqa: F811
    def apply(content, *options):
        (tmp_path / "site.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return shared_site.server.cli("apply", tmp_path / "site.toml", *options)

    shared_site.apply = apply
    yield shared_site
    shared_site.empty()
    shared_site.admin.apply(Declaration([], [], [], []), prune=True)


def everything(admin):
    return admin.functions(), admin.profiles(), admin.flavors(), admin.quotas()


def test_it_shows_the_difference_and_a_file_as_people_save_it_is_the_same_file(site):
    shown = site.apply(FILE, "--dry-run")
    assert shown.returncode == 3 and "+ flavor train.large\n    + vcpus: 16" in shown.stdout
    assert everything(site.admin) == ([], [], [], [])
    assert site.apply(FILE).stdout.endswith("Applied: 4 created, 0 unchanged.\n")
    made = everything(site.admin)
    assert site.admin.explain_flavor("train.large").fitting == 3
    assert site.admin.quota("research").limits == {"PGPU": 8, "VCPU": None}
    saved = FILE.replace("= 4,", '= " 4",').replace("= 16", '= "16"').replace("PGPU = 8", 'PGPU = "8"')
    again = site.apply(saved.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (again.returncode, again.stdout) == (0, "Nothing to do: 4 unchanged.\n") and everything(site.admin) == made

    changed = json.loads(site.apply(FILE.replace("= 4,", "= 2,").replace(', VCPU = "unlimited"', ""), "--json").stdout)
    assert [(each["kind"], each["action"], len(each["removed"])) for each in changed["edits"]] == [
        ("profile", "change", 1),
        ("quota", "change", 1),
    ]
    assert (
        site.admin.profile(made[1][0].uuid).groups[0]["resources:CUSTOM_NVIDIA_GPU"] == "2"
        and site.admin.functions() == made[0]
    )


def test_prune_deletes_only_of_the_kinds_that_the_file_has_and_nothing_in_use_changes(site):
    site.apply(FILE)
    spare, flavor = site.gpus(1), site.flavor()
    request = site.admin.create_request("trainer")
    refused = site.apply(FILE.replace("= 4,", "= 2,").replace("= 8,", "= 9,"))
    assert refused.returncode == 5 and "line 6: profile trainer: its groups cannot change" in refused.stderr
    assert site.admin.quota("research").limits["PGPU"] == 8 and site.admin.request(request.uuid) == request
    profiles = FILE[FILE.index("[[profile]]") : FILE.index("[[flavor]]")]
    assert f"- profile {spare}" in site.apply(profiles, "--prune").stdout
    assert [each.name for each in site.admin.profiles()] == ["trainer"] and site.admin.flavor(flavor)


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("vcpus = 16", "vcpu = 16", "line 16: Object contains unknown field `vcpu`"),
        ("= 4,", "= true,", "line 9: Expected `int | str`, got `bool`"),
        ('"research"', '""', "line 20: quota : project: give a name"),
        ("PGPU = 8", 'PGPU = "lots"', "line 22: The limit of PGPU is 'lots'"),
        ('"hw:numa_nodes"', '"hw:numa_node"', "line 14: flavor train.large: hw:numa_node: "),
        ("[[quota]]", '[[flavor]]\nname = "train.large"\nvcpus = 1\nram = 1\n[[quota]]', "line 20: flavor train.large"),
    ],
)
def test_a_mistake_names_its_line_and_nothing_is_applied(site, right, wrong, words):
    done = site.apply(FILE.replace(right, wrong))
    assert done.returncode == 1 and words in done.stderr, done.stderr
    assert everything(site.admin) == ([], [], [], [])


def test_every_invalid_flavor_is_reported_with_its_line(site):
    first = '[[flavor]]\nname = "a"\nvcpus = 1\nram = "1X"\nproperties = { "hw:numa_node" = 1 }\n'
    problems = site.apply(first + '[[flavor]]\nname = "b"\nvcpus = 1\nram = "1K"\n').stderr.splitlines()
    assert [problem.partition("site.toml, ")[2].split(": ")[:3] for problem in problems] == [
        ["line 1", "flavor a", "ram"],
        ["line 1", "flavor a", "hw:numa_node"],
        ["line 6", "flavor b", "ram"],
    ]


def test_small_ram_is_questioned_and_a_unit_corrects_it(site):
    content = '[[flavor]]\nname = "x"\nvcpus = 8\nram = 64\nproperties = { "resources:PGPU" = 1 }\n'
    assert 'ram is 64 MB, which is very little for a guest with a GPU. Did you mean "64G"' in site.apply(content).stderr
    corrected = site.apply(content.replace("64", '"64G"') + "projects = []\n")
    assert "    - ram: 64\n    + ram: 65536\n    + projects: []\n" in corrected.stdout


def test_on_a_terminal_it_asks_and_applies_only_the_difference_that_it_showed(site, tmp_path):
    (tmp_path / "site.toml").write_text(FILE)
    for answer, status, meanwhile in (("n", 1, {}), ("y", 5, {"PGPU": 1}), ("y", 0, {})):
        keyboard, terminal = pty.openpty()
        command, pipes = (
            [*SPLICE, "apply", tmp_path / "site.toml"],
            {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT},
        )
        with subprocess.Popen(command, env=site.server.environment, stdin=terminal, **pipes) as process:
            shown = b""
            while b"Apply this?" not in shown:
                shown += (more := process.stdout.read1())
                assert more, shown
            site.admin.set_quota("research", meanwhile)
            os.write(keyboard, f"{answer}\n".encode())
            process.communicate()
        os.close(keyboard), os.close(terminal)
        assert b"+ profile trainer" in shown and process.returncode == status
        assert len(site.admin.profiles()) == (status == 0)


def test_a_mistyped_class_in_a_flavor_is_doubted_and_a_respelt_function_is_a_change(site):
    assert site.apply(FILE).stderr == "Warning: quota research: No token or consumer has the project research now.\n"
    done = site.apply(
        FILE.replace('"nvidia-gpu"', '"NVIDIA-gpu"').replace('"hw:numa_nodes"', '"resources:CUSTOM_NICC"')
    )
    assert "flavor train.large: No host offers CUSTOM_NICC now. Did you mean CUSTOM_NIC" in done.stderr
    assert [each.name for each in site.admin.functions()] == ["NVIDIA-gpu"]
    assert "a name of letters" in site.server.http("POST", "/v1/tokens", {"name": "my team"}).body["message"]


def test_only_an_admin_may_apply(site):
    wanted = Declaration(quota=[ProjectQuota("team", {"PGPU": 99})])
    with pytest.raises(Forbidden):
        site.member("team").apply(wanted, dry_run=True)
    with pytest.raises(Conflict):
        site.admin.apply(wanted, expect="stale")
