"""Profiles: named lists of request groups, in the Accelerator API's spelling."""

import re
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from splice.model import vgpu
from splice.model.bitstream import plain
from splice.model.errors import Invalid, suggestion
from splice.model.provider import Amounts
from splice.model.request import Group
from splice.model.wiring import clean_affinity

MAX_UNITS = 256
# Nova forbids this trait, with the profile's id appended, to tell us which profile a group came from.
MARKER = "CUSTOM_SPLICE_PROFILE_"
_KINDS = ("resources", "trait", "accel")
_TRAIT_VALUES = ("required", "forbidden", "preferred")
_PROGRAMMING = ("bitstream_id", "function_id", "bitstream_name", "function_name")  # the first that is given counts
ACCEL_KEYS = (*_PROGRAMMING, "attach_target", "video_ram", "affinity")

Spec = dict[str, str]  # one group, such as {"resources:PGPU": "1", "trait:CUSTOM_GPU_NVIDIA": "required"}


class Profile(Struct, frozen=True, omit_defaults=True):
    uuid: str
    name: str
    groups: tuple[Spec, ...]
    created: float
    description: str | None = None


def entries(spec: Spec, kind: str) -> dict[str, str]:
    return {key.partition(":")[2]: value for key, value in spec.items() if key.startswith(f"{kind}:")}


def amounts(spec: Spec) -> Amounts:
    return {name: int(amount) for name, amount in entries(spec, "resources").items()}


def traits(spec: Spec, value: str) -> list[str]:
    return [name for name, given in entries(spec, "trait").items() if given == value]


def wanted(spec: Spec) -> tuple[str, ...]:
    """What a group wants programmed, as KEY=VALUE. It may list several bitstream ids, for different regions."""
    for key in _PROGRAMMING:
        if value := spec.get(f"accel:{key}"):
            return tuple(f"{key}={each}" for each in (value.split() if key == "bitstream_id" else [value]))
    return ()


def canonical(wanted: str) -> str:
    return plain(wanted) if wanted.startswith("function_id=") else wanted


def affinity(spec: Spec) -> str:
    return spec.get("accel:affinity", "")


def as_group(spec: Spec, suffix: str) -> Group:
    required = tuple(frozenset([name]) for name in traits(spec, "required"))
    forbidden = frozenset(traits(spec, "forbidden"))
    return Group(suffix, amounts(spec), required, forbidden, ours=True, affinity=affinity(spec))


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,255}", name):
        raise Invalid(f"name: {name[:60]!r} will not do. Use 1 to 255 letters, digits, '-' and '_'.")


def clean_groups(
    groups: Sequence[Mapping[str, object]], classes: Collection[str], known_traits: Collection[str]
) -> tuple[Spec, ...]:
    """Check groups as a person typed them, and spell them as Nova expects. CUSTOM_ names need not exist yet."""
    if not groups:
        raise Invalid("groups: give at least one, such as resources:PGPU=1.")
    cleaned = []
    for number, group in enumerate(groups):
        spec: Spec = {}
        for key, value in group.items():
            try:
                key, text = _clean_entry(key, value, classes, known_traits)
                if spec.setdefault(key, text) != text:
                    raise Invalid("is given twice, with different values. Keep one.")
            except Invalid as error:
                raise Invalid(f"groups[{number}], {key}: {error}") from None
        if not amounts(spec):
            raise Invalid(f"groups[{number}] asks for no device. Add a key such as resources:PGPU=1.")
        cleaned.append(spec)
    if (units := sum(sum(amounts(spec).values()) for spec in cleaned)) > MAX_UNITS:
        raise Invalid(f"groups: the amounts add up to {units}. A profile may ask for at most {MAX_UNITS} units.")
    return tuple(cleaned)


def _clean_entry(key: str, value: object, classes: Collection[str], known_traits: Collection[str]) -> tuple[str, str]:
    kind, _, name = (part.strip() for part in key.partition(":"))
    text = str(value).strip()
    if kind not in _KINDS or not name:
        meant = suggestion(key, [f"{each}:{name or kind}" for each in _KINDS if name or each == "resources"], 1)
        raise Invalid(f"unknown key. A key is resources:CLASS, trait:TRAIT or accel:NAME.{meant}")
    if kind == "resources":
        name = resource_class(name)
        check_symbol(name, classes, "resource class")
        if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
            raise Invalid(f"the amount is {text!r}. Use a whole number of 1 or more.")
        text = str(int(text))
    elif kind == "trait":
        check_symbol(name, known_traits, "trait")
        if text not in _TRAIT_VALUES:
            raise Invalid(f"the value is {text!r}. Use required, forbidden or preferred.")
    elif name not in ACCEL_KEYS:
        raise Invalid(f"unknown key.{suggestion(name, ACCEL_KEYS) or ' Use one of: ' + ', '.join(ACCEL_KEYS) + '.'}")
    elif not isinstance(value, str | int) or not text:
        raise Invalid("give it a value, as text.")
    elif name == "affinity":
        text = clean_affinity(text)
    return f"{kind}:{name}", text


def resource_class(typed: str) -> str:
    """A vGPU type may be given by NVIDIA's name for it, such as A40-16C."""
    return vgpu.class_of(typed) if "-" in typed and vgpu.parse(vgpu.class_of(typed)) else typed


def check_symbol(name: str, known: Collection[str], what: str) -> None:
    if name not in known and not re.fullmatch(r"CUSTOM_[A-Z0-9_]{1,248}", name):
        hint = (what == "resource class" and vgpu.spelling_hint(name)) or suggestion(name.upper(), known)
        raise Invalid(f"no such {what}.{hint} One of your own is CUSTOM_ and then A-Z, 0-9 and _.")
