"""Sizes with units, and advice for TOML that is typed by hand."""

import pytest

from splice.agent.config import Config
from splice.cli.quotas import parse_limit
from splice.declaration import Declaration
from splice.model.errors import Invalid
from splice.model.settings import parse_settings
from splice.model.sizes import parse_size


@pytest.mark.parametrize("text", [1536, "1536", "1536M", "1536 mb", "1.5G", " 1.5 GiB", "1.5\u00a0GB", "1572864K"])
def test_size_is_converted_to_the_unit_of_its_field(text):
    assert parse_size(text, "MB") == 1536


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "65,536", "64.000", "1.5", "100K", "64X", "64B", "9" * 99])
def test_ambiguous_or_fractional_size_is_refused(text):
    with pytest.raises(Invalid):
        parse_size(text, "MB")


def test_quota_of_memory_or_disk_takes_a_unit():
    assert (parse_limit("MEMORY_MB", "2T"), parse_limit("DISK_GB", "2T")) == (2**21, 2048)
    with pytest.raises(Invalid):
        parse_limit("PGPU", "2T")


def test_agent_settings_take_units():
    content = b'device = [{ id = "10de:*" }]\n[libvirt]\nreserved_memory_mb = "8G"\ndisk_gb = "2T"\n'
    settings = parse_settings(content, Config, "agent.toml").libvirt
    assert (settings.reserved_memory_mb, settings.disk_gb) == (8192, 2048)
    with pytest.raises(Invalid, match="line 4: `disk_gb`: '500M' is not a whole number of GB"):
        parse_settings(content.replace(b"2T", b"500M"), Config, "agent.toml")


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("[[flavor]]\nproperties = { resources:PGPU = 1 }", 'write "resources:PGPU"'),
        ("[[flavor]]\nram = 64G  # memory", 'write "64G"'),
        ('[[flavor]]\nproperties = { "hw:cpu_policy" = dedicated }', 'write "dedicated"'),
        ("[[flavor]]\nname = \u201cx\u201d", "typographic quotes"),
        ('[flavor]\nname = "x"', "begin each with [[flavor]]"),
    ],
)
def test_toml_error_says_how_to_correct_it(content, advice):
    with pytest.raises(Invalid) as caught:
        parse_settings(content.encode(), Declaration, "site.toml")
    assert advice in str(caught.value)
