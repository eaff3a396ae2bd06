import json

import pytest

from splice.agent.config import Config, load
from splice.agent.scan import Function
from splice.agent.survey import check_drivers, survey
from splice.model.errors import Invalid
from tests.agent.bench import BEHIND_SWITCH, DISK, NIC, PLAIN

CARD = Function("0000:4a:00.0", "10de", "20b5")


def read(tmp_path, content):
    (tmp_path / "agent.toml").write_bytes(content.encode())
    config = load(tmp_path / "agent.toml", Config)
    check_drivers(config)
    return config


@pytest.mark.parametrize(
    "line",
    [
        'address = "0000:4a:00.0"',
        'address = " 4A:00.0 "',
        'address = "00000000:4A:00.0"',
        'address = "pci_0000_4a_00_0"',
        'address = "0x0000:0x4a:0x00.0x0"',
        'address = ["41:00.0", "4a:00.0"]',
        'address = "41:00.0, 4a:00.0"',
        'id = "10DE:20B5"',
        'id = "0x10de:0X20b5"',
        'id = "[10de:20b5]"',
        'id = "10de:*"',
    ],
)
def test_a_card_is_selected_however_tools_spell_it(tmp_path, line):
    (selector,) = read(tmp_path, f"\ufeff[[device]]\r\n{line}\r\n").selectors
    assert selector.matches(CARD)
    assert not selector.matches(Function("0000:4b:00.0", "8086", "20b5"))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('adress = "41:00.0"', "Did you mean address"),
        ('address = "41:00"', "Write it as 0000:41:00.0"),
        ('address = ""', "not a PCI address"),
        ("address = []", "Give `address`, `id` or `parent`"),
        ('id = "*:*"', "Write it as 10de:2330"),
        ("vfs = 2", "Give `address`, `id` or `parent`"),
        ('id = "10de:*"\nvfs = -1', r">= 0 - at `device\[0\].vfs`"),
        ('id = "10de:*"\nresource_class = "GPU"', "Did you mean .*PGPU"),
        ('id = "10de:*"\ntraits = ["fast"]', "is CUSTOM_ followed by"),
        ('id = "10de:*"\ndriver = "nvm"', "Did you mean nvme"),
        ('id = "10de:*"\nreset = false', "needs a `clean_command`"),
        ('id = "10de:*"\nclean_command = "wipe \'x"', "`clean_command`.*quotation"),
        ('id = "10de:*"\n[libvirt]\nshared_storage = "/srv, /mnt"', "`shared_storage` .* is not one absolute path"),
        ('id = "10de:*"\n[libvirt]\nshared_storage = ["srv"]', "`shared_storage` 'srv' is not one absolute path"),
        ('id = "10de:*"\npf_class = "CUSTOM_X"', "needs `vfs`"),
        ('id = "10de:*"\n[libvirt]\nurl = "https://a"', "line 4.*Move `url` above the first table"),
        ('id = "10de:*"\ntoken_file = "/a"', "Move `token_file` above the first table"),
        ('id =\u00a0"10de:*"', "non-breaking"),
        ('parent = "mtty"', "needs `mdev_types`"),
        ("id = 10de:2330", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, lines, message):
    with pytest.raises(Invalid, match=message):
        read(tmp_path, f"[[device]]\n{lines}\n")


def test_an_address_wins_over_an_id_and_sets_class_and_traits(tmp_path, bench):
    config = read(
        tmp_path,
        f'''[[device]]\nid = "1234:11e8"
        [[device]]\naddress = "{PLAIN}"\nresource_class = "custom_edu"\ntraits = "custom_a"\nphysnet = "vlan-3"''',
    )
    devices, remarks = survey(bench.machine, config, {})
    own, other = (devices[address].report((), None).deployables[0] for address in (PLAIN, BEHIND_SWITCH))
    assert (own.shapes[0].resource_class, other.shapes[0].resource_class, remarks) == ("CUSTOM_EDU", "CUSTOM_PCI", [])
    assert set(own.traits) - set(other.traits) == {"CUSTOM_A", "CUSTOM_PHYSNET_VLAN_3", "CUSTOM_VLAN_3"}


@pytest.mark.parametrize(
    ("lines", "remark"),
    [
        ('address = "82:10.0"', f"is a VF. Select its card, {NIC}"),
        ('address = "77:00.0"', "no card matches 0000:77:00.0"),
        (f'address = "{DISK}"\ndriver = "pci"', "The pci driver cannot drive"),  # it would not erase
    ],
)
def test_a_selector_that_selects_nothing_says_why(tmp_path, bench, lines, remark):
    bench.machine.write(f"/sys/bus/pci/devices/{NIC}/sriov_numvfs", "1")
    devices, remarks = survey(bench.machine, read(tmp_path, f"[[device]]\n{lines}"), {})
    assert devices == {} and remark in remarks[0]


def test_a_single_path_needs_no_brackets(tmp_path):
    config = read(tmp_path, 'nova_config = "/a b"\nlibvirt_folders = "/c"\n[libvirt]\nshared_storage = "/srv"')
    assert (config.nova_config, config.libvirt_folders, config.libvirt.shared_storage) == (
        ("/a b",),
        ("/c",),
        ("/srv",),
    )


@pytest.mark.parametrize(
    ("command", "syntax"),
    [
        ("logger start && wipe", "&&"),
        ("logger start&&wipe", "&&"),
        ("logger start; wipe", ";"),
        ("logger start\nwipe", "\n"),
        ("cat zeros | wipe", "|"),
        ("cat /dev/zero >/dev/card", ">"),
        ("rm -f /var/cache/card/*", "*"),
        ("wipe $SPLICE_UNIT", "$SPLICE_UNIT"),
        ('wipe "${SPLICE_UNIT}"', "${SPLICE_UNIT}"),
        ("wipe `cat unit`", "`"),
        ("MODE=all wipe", "MODE="),
        ("sh -c 'logger start' && wipe", "&&"),
        (["logger", "start", "&&", "wipe"], "&&"),
        (["logger start && wipe"], "&&"),
        (["wipe", "--unit=$SPLICE_UNIT"], "$SPLICE_UNIT"),
    ],
)
def test_a_clean_command_that_needs_a_shell_is_refused(tmp_path, command, syntax):
    with pytest.raises(Invalid, match="no shell runs it") as raised:
        read(tmp_path, f'[[device]]\nid = "10de:*"\nclean_command = {json.dumps(command)}')
    assert repr(syntax) in str(raised.value)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ('sh -ec "logger start && wipe $SPLICE_UNIT"', ("sh", "-ec", "logger start && wipe $SPLICE_UNIT")),
        ("wipe\N{NO-BREAK SPACE}--all", ("wipe", "--all")),  # as copied from a web page
        (["sh", "-ec", "a && b"], ("sh", "-ec", "a && b")),
        ("wipe --services 'sym;asym' \\\n  --all\n", ("wipe", "--services", "sym;asym", "--all")),
        ("find /a -name '*' -exec wipe {} \\;", ("find", "/a", "-name", "*", "-exec", "wipe", "{}", ";")),
    ],
)
def test_quoted_shell_syntax_is_an_argument(tmp_path, command, expected):
    (selector,) = read(tmp_path, f'[[device]]\nid = "10de:*"\nclean_command = {json.dumps(command)}').selectors
    assert selector.clean_command == expected


def survey_tables(tmp_path, bench, *tables):
    devices, warnings = survey(bench.machine, read(tmp_path, "".join(f"[[device]]\n{t}\n" for t in tables)), {})
    return devices[NIC], warnings


def test_an_address_table_keeps_the_settings_of_an_id_table_that_it_does_not_override(tmp_path, bench):
    device, warnings = survey_tables(
        tmp_path,
        bench,
        'id = "8086:10c9"\nvfs = 4\nphysnet = "a"\ntraits = "CUSTOM_A"\nclean_command = "wipe"\nkeep_ready = false',
        f'address = "{NIC}"\nphysnet = "b"\ntraits = "CUSTOM_B"\nkeep_ready = true',
    )
    selector = device.driver.selector
    assert (selector.vfs, selector.clean_command, selector.traits) == (4, ("wipe",), ("CUSTOM_B", "CUSTOM_A"))
    assert (selector.physnet, selector.keep_ready, warnings) == ("b", True, [])


def test_vfs_0_exempts_one_card_from_the_division_that_its_id_table_sets(tmp_path, bench):
    general = 'id = "8086:10c9"\nvfs = 4\npf_class = "CUSTOM_PORT"\nclean_command = "wipe"'
    device, (warning,) = survey_tables(tmp_path, bench, general, f'address = "{NIC}"\nvfs = 0')
    selector = device.driver.selector
    assert (selector.vfs, selector.pf_class, selector.clean_command) == (0, None, ("wipe",))
    assert warning == f"[[device]] number 1: another table overrides `pf_class`, `vfs` for {NIC}."


def test_conflicting_id_tables_are_reported(tmp_path, bench):
    device, (warning,) = survey_tables(tmp_path, bench, 'id = "8086:10c9"\nvfs = 2', 'id = "8086:10c9"\nvfs = 3')
    assert device.driver.selector.vfs == 2 and "number 2: another table overrides `vfs`" in warning


def test_tables_that_are_invalid_together_refuse_the_card(tmp_path, bench):
    general = 'id = "8086:10c9"\nreset = false\nclean_command = "wipe"'
    device, _ = survey_tables(tmp_path, bench, general, f'address = "{NIC}"\nclean_command = []')
    assert "numbers 2 and 1" in device.conflict and "needs a `clean_command`" in device.conflict
