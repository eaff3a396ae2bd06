"""Sizes of memory and disks as users write them. As in OpenStack, every unit is binary: G, GB and GiB are equal."""

import re
from fractions import Fraction
from typing import Literal

from splice.model.errors import Invalid

type Unit = Literal["KB", "MB", "GB"]

CLASS_UNITS: dict[str, Unit] = {"MEMORY_MB": "MB", "DISK_GB": "GB"}  # resource classes whose amounts are sizes
_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"([0-9]{{1,15}}(?:\.[0-9]{{1,6}})?)\s*(?:([{_PREFIXES}])i?B?)?", re.IGNORECASE | re.ASCII)


def parse_size(user_input: str | int, unit: Unit) -> int:
    """Return the size as a whole number of `unit`, which is also the unit of a plain number."""
    text = " ".join(str(user_input).split())
    if not (match := _SIZE.fullmatch(text)):
        raise Invalid(f"{text[:60]!r} is not a size. Give a number of {unit}, or a number and a unit such as 64G.")
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text):
        raise Invalid(f"{text!r} is ambiguous. Give a whole number of {unit} without a thousands separator.")
    exponent = _PREFIXES.index((match[2] or unit[0]).upper()) - _PREFIXES.index(unit[0])
    size = Fraction(match[1]) * Fraction(1024) ** exponent
    if size.denominator != 1:
        raise Invalid(f"{text!r} is not a whole number of {unit}. Round it to {int(size) + 1} {unit}.")
    return int(size)


def has_unit(user_input: str | int) -> bool:
    return any(map(str.isalpha, str(user_input)))
