"""A key that is renamed is dropped silently and its field takes the default, so every key is pinned here."""

import json

import msgspec
import pytest

from splice.store.schema import VERSION
from tests.compatibility import encodings
from tests.compatibility.write_fixtures import FIXTURES, VERSIONS


@pytest.fixture(scope="module")
def root_types(tmp_path_factory):
    return encodings.list_root_types(tmp_path_factory.mktemp("types"))


def read_fixture(version, name):
    return json.loads((FIXTURES / version / f"{name}.json").read_text())


@pytest.mark.parametrize("version", VERSIONS)
def test_every_key_keeps_its_name_default_and_values(root_types, version):
    current_keys = encodings.describe_keys(root_types)
    pinned_keys = read_fixture(version, "keys")
    assert pinned_keys.keys() - current_keys.keys() == set()
    for path, pinned in pinned_keys.items():
        current = current_keys[path]
        assert "default" not in pinned or current.get("default", "required") == pinned["default"], path
        assert set(pinned.get("values", ())) <= set(current.get("values", pinned.get("values", ()))), path


@pytest.mark.parametrize("version", VERSIONS)
def test_documents_with_every_field_set_lose_nothing(root_types, version):
    for name, example in read_fixture(version, "examples").items():
        loaded = msgspec.json.decode(json.dumps(example), type=root_types[name])
        assert encodings.list_lost_values(example, json.loads(msgspec.json.encode(loaded)), name) == []


def test_every_current_key_is_pinned(root_types):
    unpinned_keys = encodings.describe_keys(root_types).keys() - read_fixture(VERSION, "keys").keys()
    assert unpinned_keys == set(), "add a migration if this version is released, and run write_fixtures"
