"""Reading flavors as OpenStack prints them, and translating PCI aliases. No server is needed."""

import json
from types import SimpleNamespace

import pytest
import yaml
from msgspec.structs import replace

from splice.cli import nova_flavors, pci_aliases
from splice.cli.openstack_output import parse_mapping
from splice.hosting import FlavorSpec
from splice.model.errors import Invalid

PROPERTIES = {"Accelerator:Model": "Tesla T4", "resources:PGPU": "2"}
PROPERTIES_TEXT = "Accelerator:Model='Tesla T4', resources:PGPU='2'"
DESCRIPTION = 'It\'s "fast", or so'
API = {
    "OS-FLV-DISABLED:disabled": True, "OS-FLV-EXT-DATA:ephemeral": 5, "description": DESCRIPTION, "disk": 30, "id": "7",
    "name": "1.10", "os-flavor-access:is_public": False, "ram": 40960, "rxtx_factor": 1.0, "swap": 512, "vcpus": 8,
}  # fmt: skip
SHOW = API | {"access_project_ids": ["llm", "bio"], "properties": PROPERTIES}
ROW = {
    "ID": "7", "Name": "1.10", "RAM": 40960, "Disk": 30, "Ephemeral": 5, "VCPUs": 8, "Is Public": False, "Swap": 512,
    "RXTX Factor": 1.0, "Properties": PROPERTIES,
}  # fmt: skip
SHELL = """os_flv_disabled_disabled="True"
os_flv_ext_data_ephemeral="5"
access_project_ids="['llm', 'bio']"
description="It's \\"fast\\", or so"
disk="30"
id="7"
name="1.10"
os_flavor_access_is_public="False"
properties="{'Accelerator:Model': 'Tesla T4', 'resources:PGPU': '2'}"
ram="40960"
rxtx_factor="1.0"
swap="512"
vcpus="8"
"""
CSV = """"ID","Name","RAM","Disk","Ephemeral","VCPUs","Is Public","Swap","RXTX Factor","Properties"
"7","1.10",40960,30,5,8,False,512,1.0,"{'Accelerator:Model': 'Tesla T4', 'resources:PGPU': '2'}"
"""
ALIAS = "pci_passthrough:alias"


def format_table(header, *rows):
    header_line, *lines = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join(["+---+---+", header_line, "+---+---+", *lines, "+---+---+"])


def read_specs(text, unset_keys=()):
    return [nova_flavors.convert_flavor(record, unset_keys).spec for record in nova_flavors.list_flavor_records(text)]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(json.dumps(SHOW), id="json"),
        pytest.param(json.dumps(SHOW | {"properties": PROPERTIES_TEXT, "access_project_ids": "llm, bio"}), id="old"),
        pytest.param(json.dumps(SHOW | {"properties": {}, "extra_specs": PROPERTIES}), id="both-fields"),
        pytest.param(yaml.safe_dump(SHOW), id="yaml"),
        pytest.param(yaml.safe_dump(SHOW).replace("'1.10'", "1.10"), id="yaml-unquoted"),
        pytest.param(SHELL, id="shell"),
        pytest.param(SHELL.replace("\n", "\r\n"), id="shell-crlf"),
        pytest.param(
            "$ openstack flavor show 7\n"
            + format_table(["Field", "Value"], *(SHOW | {"properties": PROPERTIES_TEXT}).items()),
            id="table",
        ),
        pytest.param(
            format_table(
                ["Property", "Value"],
                *(API | {"access_project_ids": "llm,bio", "extra_specs": json.dumps(PROPERTIES)}).items(),
            ),
            id="novaclient",
        ),
    ],
)
def test_output_of_flavor_show_is_read_whole(text):
    (spec,) = read_specs(text)
    expected = FlavorSpec("1.10", 8, 40960, 36, PROPERTIES, DESCRIPTION, projects=("llm", "bio"), disabled=True)
    assert replace(spec, ram=int(spec.ram)) == expected


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(json.dumps([ROW]), id="json"),
        pytest.param(yaml.safe_dump([ROW]), id="yaml"),
        pytest.param(CSV, id="csv"),
        pytest.param(f"Flavors\n\n{CSV} \n".replace('",', '", ').replace("\n", "\r"), id="csv-edited"),
        pytest.param(format_table(ROW, (ROW | {"Properties": PROPERTIES_TEXT}).values()), id="table"),
        pytest.param(json.dumps({"flavor": API | {"extra_specs": PROPERTIES, "links": []}}), id="api"),
        pytest.param(json.dumps({"flavors": [API | {"extra_specs": PROPERTIES}]}), id="api-list"),
    ],
)
def test_private_flavor_without_its_projects_stays_private(text):
    (spec,) = read_specs(text)
    assert (spec.name, int(spec.ram), spec.disk, spec.properties, spec.projects) == ("1.10", 40960, 36, PROPERTIES, ())


def test_documents_from_a_shell_loop_are_all_read():
    text = json.dumps(SHOW, indent=2) + "\n" + json.dumps(SHOW | {"name": "other"}, indent=2)
    assert [spec.name for spec in read_specs(text)] == ["1.10", "other"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("resources:PGPU=1", {"resources:PGPU": "1"}),
        ("a=1 resources:PGPU = 2;", {"a": "1", "resources:PGPU": "2"}),
        ("a='x', resources:PGPU=1, b=\"y\"", {"a": "x", "resources:PGPU": "1", "b": "y"}),
        (f"{ALIAS}=a:1,b:2 hw:numa_nodes=1", {ALIAS: "a:1,b:2", "hw:numa_nodes": "1"}),
        (f"{ALIAS}='a:1, b:2', Owner Name='Bob's', c=''", {ALIAS: "a:1, b:2", "Owner Name": "Bob's", "c": ""}),
        ("{u'resources:PGPU': u'1'}", {"resources:PGPU": "1"}),
    ],
)
def test_properties_as_text_lose_no_key(text, expected):
    assert parse_mapping(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([{key: value for key, value in ROW.items() if key != "Properties"}]), "flavor list --long"),
        (json.dumps({"flavor": API}), "microversion 2.61"),
        (json.dumps({"flavors": [SHOW], "flavors_links": [{"rel": "next"}]}), "one page of a longer list"),
        (json.dumps(SHOW | {"properties": "resources:PGPU"}), "is not key='value'"),
        (json.dumps(SHOW | {"properties": ["resources:PGPU=1"]}), "must map keys to text"),
        (json.dumps(SHOW | {"extra_specs": {"resources:PGPU": "1"}}), "given twice"),
        (json.dumps(SHOW | {"resources:VGPU": 1}), "'resources:VGPU' is not a field"),
        (json.dumps(SHOW | {"metadata": {"resources:VGPU": 1}}), "'metadata' is not a field"),
        (json.dumps(SHOW | {"public": False}), "'public' is not a field"),
        (json.dumps(SHOW | {"os-flavor-access:is_public": "N/A"}), "Use true or false"),
        (json.dumps(SHOW)[:-1] + ', "properties": {}}', "'properties' is given twice"),
        (yaml.safe_dump(SHOW) + yaml.safe_dump(SHOW | {"name": "other"}), "'name' is given twice"),
        (format_table(["Field", "Value"], *SHOW.items(), ("", "resources:VGPU='1'")), "wrapped"),
        (format_table(["Field", "Value"], *SHOW.items()).rpartition("\n")[0], "cut off"),
        (format_table(["Field", "Value"], *SHOW.items()).replace("| os-", "os-"), "is not a row of the table"),
        ("False\n5\n30\n", "does not name its fields"),
        ("[]", "has no flavors"),
    ],
)
def test_file_that_could_lose_a_device_or_a_restriction_is_refused(text, message):
    with pytest.raises(Invalid, match=message):
        read_specs(text)


def test_unsetting_a_device_key_is_reported():
    flavor = nova_flavors.convert_flavor(SHOW | {"properties": {ALIAS: "T4:2"}}, [ALIAS])
    assert (flavor.spec.properties, flavor.warnings) == ({}, [f"--unset {ALIAS} leaves out what it requested: T4:2."])


def translate_request(request, *options, properties=()):
    devices = [
        SimpleNamespace(vendor_id="10de", product_id="1eb8", total={"PGPU": 1, "CUSTOM_INFERENCE": 1}),
        SimpleNamespace(vendor_id="15b3", product_id="101d", total={"CUSTOM_NIC": 8}),
    ]
    aliases = pci_aliases.group_by_name(map(pci_aliases.parse_alias_option, options))
    return pci_aliases.translate_aliases({ALIAS: request, **dict(properties)}, aliases, lambda: devices)


def test_aliases_become_request_groups():
    t4 = (
        '{"name": "T4", "vendor_id": "10DE", "product_id": "1EB8", "device_type": "type-PF", "numa_policy": "required"}'
    )
    assert translate_request("T4:1, audio:2,T4:1", t4, "audio=none") == {
        "resources_T4:PGPU": "2",
        "trait_T4:CUSTOM_NVIDIA_1EB8": "required",
        "hw:pci_numa_affinity_policy": "required",
    }
    assert translate_request(
        "a.b:1", '{"name": "a.b", "resource_class": "gpu", "traits": "big-ram,HW_GPU_API_VULKAN"}'
    ) == {
        "resources_a_b:CUSTOM_GPU": "1",
        "trait_a_b:CUSTOM_BIG_RAM": "required",
        "trait_a_b:HW_GPU_API_VULKAN": "required",
    }
    assert translate_request("g:1", "g=PGPU", properties={"resources_g:PGPU": "3"}) == {
        "resources_g:PGPU": "3",
        "resources_g_:PGPU": "1",
    }


@pytest.mark.parametrize(
    ("request_text", "options", "message"),
    [
        ("a:1,b:1", [], "(?s)'a' is defined in Nova's.*'b' is defined in Nova's"),
        ("a", ["a=PGPU"], "is not NAME:COUNT"),
        ("a:1", ["a=10de:10fa"], "no host offers whole"),
        ("a:1", ["a=15b3:101d"], "no host offers whole"),
        ("a:1", ["a=10de:1eb8", "a=10de:2330"], "2 alternatives"),
    ],
)
def test_alias_that_cannot_be_translated_is_refused(request_text, options, message):
    with pytest.raises(Invalid, match=message):
        translate_request(request_text, *options)
