import json
import re

import pytest

from splice.client import Client
from splice.model.errors import Conflict, Forbidden, NoFit, NotFound, SpliceError
from tests.instances.flavors import BOTH_REFUSE, NOVA_HAS, NOVA_LACKS, ONLY_SPLICE_REFUSES, totals
from tests.preloaded import PreloadedServer

TABLE = NOVA_HAS | NOVA_LACKS


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with PreloadedServer(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.mark.parametrize("name", TABLE)
def test_a_flavor_is_translated_as_the_table_says(server, name):
    (vcpus, ram, specs), amounts, cells = TABLE[name]
    view = server.admin.create_flavor(name, vcpus, ram, 0, specs)
    assert totals(view) == amounts
    assert [(cell.cpus, cell.dedicated, cell.memory_mb) for cell in view.cells] == cells


@pytest.mark.parametrize(("specs", "words"), BOTH_REFUSE + ONLY_SPLICE_REFUSES)
def test_a_misspelt_or_contradictory_spec_is_refused(server, specs, words):
    with pytest.raises(SpliceError, match=re.escape(words)):
        server.admin.create_flavor("bad", 4, 2048, 0, specs)
    assert server.http("GET", "/v1/flavors/bad").status == 404


def test_a_profiles_groups_are_brought_in_and_it_cannot_then_be_deleted(server):
    server.admin.create_profile("dp", [{"resources:FPGA": 1, "trait:CUSTOM_X": "required"}])
    view = server.admin.create_flavor("with-dp", 1, 512, 0, {"accel:device_profile": "dp"})
    assert [(g.name, g.resources, g.required) for g in view.groups[1:]] == [("profile.0", {"FPGA": 1}, ("CUSTOM_X",))]
    with pytest.raises(Conflict, match="flavor with-dp"):
        server.admin.delete_profile("dp")


@pytest.mark.parametrize("properties", [{"hw:numa_nodes": "2", "quota:x": "1"}, "hw:numa_nodes='2', quota:x='1'"])
def test_what_the_openstack_client_prints_can_be_imported(server, tmp_path, properties):
    shown = {"name": "m1.x", "vcpus": 2, "ram": 512, "disk": 10, "OS-FLV-EXT-DATA:ephemeral": 5, "swap": 100, "id": "1"}
    (file := tmp_path / "flavor.json").write_text("\ufeff" + json.dumps(shown | {"properties": properties}))
    assert "quota:x: Splice does not know this key" in server.cli("flavor", "import", file).stderr
    made = json.loads(server.cli("flavor", "import", file, "--unset", "quota:x", "--json").stdout)
    server.admin.delete_flavor("m1.x")
    assert (made["disk"], made["properties"], len(made["cells"])) == (16, {"hw:numa_nodes": "2"}, 2)


def test_sizes_take_units(server):
    specs = {"hw:numa_nodes": 1, "hw:numa_cpus.0": "0", "hw:numa_mem.0": "64 GiB", "hw:mem_page_size": "1G"}
    view = server.admin.create_flavor("units", 1, "64G", "1.5T", specs | {"resources1:DISK_GB": "2T"})
    assert (view.ram, view.disk, view.cells[0].memory_mb) == (65536, 1536, 65536)
    assert view.properties["resources1:DISK_GB"] == "2048"


@pytest.mark.parametrize(
    ("ram", "specs", "is_questioned"),
    [
        (64, {"resources:PGPU": 1}, True),
        ("512", {"resources:A40-8Q": 1}, True),
        (64, {}, True),
        ("64M", {"resources:PGPU": 1}, False),
        (512, {}, False),
    ],
)
def test_ram_that_looks_like_gigabytes_is_questioned(server, ram, specs, is_questioned):
    warnings = server.admin.create_flavor("tiny", 1, ram, 0, specs).warnings
    server.admin.delete_flavor("tiny")
    assert any(f'Did you mean "{ram}G"' in warning for warning in warnings) == is_questioned


def test_descriptive_keys_are_stored_and_request_nothing(server):
    specs = {"Accelerator:Model": "Tesla T4", "scs:cpu-type": "shared-core", ":category": "gpu", "Cost Centre": "7"}
    view = server.admin.create_flavor("described", 1, 512, 0, specs)
    assert (view.properties, totals(view)) == (specs, {"VCPU": 1, "MEMORY_MB": 512})


def test_private_or_disabled_flavor_is_hidden_and_unusable(server):
    server.admin.create_flavor("secret", 1, 512, projects=["llm", "vision"])
    server.admin.create_flavor("retired", 1, 512, disabled=True)
    llm, bio = (Client(server.url, server.admin.create_token(name, project=name).secret) for name in ("llm", "bio"))
    assert llm.flavor("secret").projects == ("llm",)
    assert not {"secret", "retired"} & {flavor.name for flavor in bio.flavors()}
    for read in (bio.flavor, bio.explain_flavor):
        with pytest.raises(NotFound):
            read("secret")
    with pytest.raises(NotFound) as caught:
        bio.flavor("secre")
    assert "secret" not in str(caught.value)
    for name, project, error in (("secret", "bio", Forbidden), ("retired", "llm", Forbidden), ("secret", "llm", NoFit)):
        with pytest.raises(error):
            server.admin.create_instances("vm", name, "<domain/>", project=project)


def test_import_reports_every_problem_then_imports_every_flavor(server, tmp_path):
    sizes = {"vcpus": 2, "ram": 2048}
    gpu_specs = {"pci_passthrough:alias": "T4:2", "hw:cpu_polcy": "shared", "Accelerator:Model": "Tesla T4"}
    flavors = [
        {"name": "gpu", **sizes, "extra_specs": gpu_specs, "os-flavor-access:is_public": False},
        {"name": "cpu", **sizes, "properties": "quota:cpu_shares=5", "OS-FLV-DISABLED:disabled": True},
    ]
    (path := tmp_path / "flavors.json").write_text(json.dumps({"flavors": flavors}))
    problems = server.cli("flavor", "import", path).stderr.splitlines()
    assert [problem.split(": ")[:2] for problem in problems] == [
        ["flavor gpu", "pci_passthrough:alias"],
        ["flavor gpu", "hw:cpu_polcy"],
        ["flavor cpu", "quota:cpu_shares"],
    ]
    assert server.http("GET", "/v1/flavors/cpu").status == 404
    (config := tmp_path / "nova.conf").write_text('[pci]\nalias = {"name": "T4",\n  "resource_class": "PGPU"}\n')
    options = "--nova-config", config, "--unset", "hw:cpu_polcy", "--unset", "quota:cpu_shares", "--json"
    cpu, gpu = json.loads(server.cli("flavor", "import", path, *options).stdout)
    assert gpu["properties"] == {"Accelerator:Model": "Tesla T4", "resources_T4:PGPU": "2"}
    assert (gpu["projects"], gpu["disabled"], cpu["projects"], cpu["disabled"]) == ([], False, None, True)
    assert server.cli("flavor", "import", path, *options, "--project", "llm").returncode == 5
