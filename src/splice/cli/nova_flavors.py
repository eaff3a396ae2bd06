"""Converting flavors as the `openstack` command and Nova's API describe them."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec

from splice.cli.openstack_output import Record, build_mapping, parse_mapping, parse_records
from splice.hosting import FlavorSpec
from splice.model import sizes
from splice.model.errors import Invalid
from splice.model.problems import Problems
from splice.model.settings import describe

_PROPERTY_FIELDS = ("properties", "extra_specs")
_FIELDS = (
    *_PROPERTY_FIELDS, "name", "original_name", "vcpus", "ram", "disk", "ephemeral", "swap", "description",
    "is_public", "access_project_ids", "disabled", "is_disabled", "id", "links", "location", "rxtx_factor",
)  # fmt: skip
_DEVICE_KEY_PREFIXES = ("resources", "accel:", "pci_passthrough:")
_EXTENSION_PREFIX = re.compile(r"^os_(flv_disabled|flv_ext_data|flavor_access)_")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class NovaFlavor(NamedTuple):
    spec: FlavorSpec
    warnings: list[str]


def list_flavor_records(text: str) -> list[Record]:
    """Return each flavor's fields, without the envelope that Nova's API puts around them."""
    records: list[Record] = []
    for document in parse_records(text):
        links = document.get("flavors_links")
        if isinstance(links, list) and any(isinstance(link, dict) and link.get("rel") == "next" for link in links):
            raise Invalid("it is one page of a longer list. Save `openstack flavor list --all --long -f json`.")
        content: Any = document.get("flavors", document.get("flavor", document))
        records += content if isinstance(content, list) else [content]
    if not records or not all(isinstance(record, dict) for record in records):
        raise Invalid("it has no flavors. Save the output of `openstack flavor show -f json NAME`.")
    return records


def get_name(record: Record) -> str | None:
    """The flavor that is embedded in a server has only `original_name`."""
    fields = {_normalize_field(key): value for key, value in record.items()}
    return next((str(fields[key]) for key in ("name", "original_name") if fields.get(key) not in (None, "")), None)


def convert_flavor(record: Record, unset_keys: Collection[str]) -> NovaFlavor:
    """Raise `Invalid` with every problem of `record`. Its fields and properties in `unset_keys` are left out."""
    record = {key: value for key, value in record.items() if key not in unset_keys}
    fields = build_mapping((_normalize_field(key), value) for key, value in record.items())
    problems, warnings = Problems(), list[str]()
    values: Record = {"name": get_name(record), "vcpus": fields.get("vcpus"), "ram": fields.get("ram")}
    for name in [name for name, value in values.items() if _is_empty(value)]:
        with problems.collect():
            raise Invalid(f"it has no {name}. Save all that `openstack flavor show -f json NAME` prints.")
    for key in _list_misplaced_fields(record):
        with problems.collect():
            raise Invalid(f"{key!r} is not a field of a flavor. Correct it, or move it into `properties`.")
    with problems.collect():
        values["disk"] = _sum_disks(fields)
    with problems.collect("properties: "):
        properties = _get_properties(fields, warnings)
        values["properties"] = {key: value for key, value in properties.items() if key not in unset_keys}
        for key in properties:
            if key in unset_keys and key.startswith(_DEVICE_KEY_PREFIXES):
                warnings.append(f"--unset {key} leaves out what it requested: {properties[key]}.")
    with problems.collect():
        values["projects"] = _get_projects(fields)
    with problems.collect():
        values["disabled"] = bool(_get_boolean(fields, "disabled") or _get_boolean(fields, "is_disabled"))
    if not _is_empty(fields.get("description")):
        values["description"] = str(fields["description"])
    problems.raise_all()
    if "id" in fields and "is_public" not in fields and values["projects"] is None:
        warnings.append("The file does not say whether it is private. If it is, import it with --project.")
    try:
        return NovaFlavor(msgspec.convert(values, FlavorSpec, strict=False), warnings)
    except msgspec.ValidationError as error:
        raise Invalid(describe(error, FlavorSpec)) from None


def omits_disabled_field(record: Record) -> bool:
    """Return whether `record` is a row of `openstack flavor list`, which has no such column."""
    return "ID" in record and {"disabled", "is_disabled"}.isdisjoint(map(_normalize_field, record))


def _normalize_field(key: str) -> str:
    """Return the same name for `os-flavor-access:is_public`, `os_flavor_access_is_public` and `Is Public`."""
    return _EXTENSION_PREFIX.sub("", re.sub(r"[\W_]+", "_", key.strip().lower()))


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip() in ("", "None", "null", "~", "-"))


def _list_misplaced_fields(record: Record) -> Iterator[str]:
    """Yield the unknown fields that may hold a property, or be a misspelling of a field. Others are ignored."""
    for key, value in record.items():
        if (name := _normalize_field(key)) not in _FIELDS:
            is_property = ":" in key or (isinstance(value, dict) and value) or "=" in str(value)
            if is_property or get_close_matches(name, _FIELDS, 1, cutoff=0.75):
                yield key


def _sum_disks(fields: Record) -> int:
    """Return the root, ephemeral and swap disks together, in GB."""

    def parse_field(name: str, unit: sizes.Unit) -> int:
        try:
            return 0 if _is_empty(fields.get(name)) else sizes.parse_size(fields[name], unit)
        except Invalid as error:
            raise Invalid(f"{name}: {error}") from None

    return parse_field("disk", "GB") + parse_field("ephemeral", "GB") - (-parse_field("swap", "MB") // 1024)


def _get_properties(fields: Record, warnings: list[str]) -> dict[str, str]:
    given = [fields[name] for name in _PROPERTY_FIELDS if name in fields]
    if not given and ("id" in fields or "links" in fields):  # OpenStack printed it, and left them out
        raise Invalid(
            "they are missing, so its devices would be lost. Use `openstack flavor show`, "
            "`openstack flavor list --long`, or microversion 2.61 of Nova's API."
        )
    if not given:
        warnings.append("The file has no `properties`, so the flavor has no devices.")
    pairs = []
    for value in given:
        mapping = {} if _is_empty(value) else parse_mapping(value) if isinstance(value, str) else value
        if not isinstance(mapping, dict) or any(isinstance(item, dict | list | None) for item in mapping.values()):
            raise Invalid('they must map keys to text, as in {"resources:PGPU": "1"}.')
        pairs += [(key.strip(), str(item)) for key, item in mapping.items()]
    return build_mapping(pairs)


def _get_boolean(fields: Record, name: str) -> bool | None:
    if name not in fields or fields[name] is None:
        return None
    if (value := _BOOLEANS.get(str(fields[name]).strip().lower())) is None:
        raise Invalid(f"{name} is {fields[name]!r}. Use true or false.")
    return value


def _get_projects(fields: Record) -> list[str] | None:
    """Return None for a public flavor."""
    listed = fields.get("access_project_ids")
    if not isinstance(listed, list):  # a Python list as text, or ids with commas between them
        listed = [] if _is_empty(listed) else re.findall(r"""[^\s,'"\[\]]+""", str(listed))
    is_public = _get_boolean(fields, "is_public")
    return None if is_public or (is_public is None and not listed) else [str(project) for project in listed]
