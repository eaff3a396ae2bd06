"""One copy of what many records have in common. Hosts of one build then take less than half of the memory."""

from functools import cache
from itertools import compress, count
from operator import is_not
from typing import Any

import msgspec
from msgspec.structs import astuple, force_setattr

_LONGEST = 2048  # of the values that are remembered
_MOST, _MOST_TEXTS = 384, 2048  # for each field, and in all. They outlive their records, so few are kept
_PLAIN = {int, float, bool, type(None)}
_encode = msgspec.json.Encoder().encode
_texts: dict[Any, Any] = {}  # one for all fields, so that a uuid is kept once however many records name it


@cache
def _fields(kind: type[msgspec.Struct]) -> list[tuple[str, dict[Any, Any]]]:
    return [(name, {}) for name in kind.__struct_fields__]


def share(record: msgspec.Struct, old: msgspec.Struct | None = None) -> None:
    """Replace each new field by an equal value that was seen lately. Nothing in a record is ever changed in place."""
    values, fields = astuple(record), _fields(type(record))
    for position in compress(count(), map(is_not, values, astuple(old), strict=True) if old else values):
        if not (value := values[position]) or (kind := type(value)) in _PLAIN:
            continue
        name, seen = fields[position]
        seen, key = (_texts, value) if kind is str else (seen, _encode(value))
        if key in seen:
            force_setattr(record, name, seen[key])
        elif len(key) < _LONGEST:
            if len(seen) >= (_MOST_TEXTS if kind is str else _MOST):
                seen.clear()
            seen[key] = value
            if isinstance(value, msgspec.Struct):
                share(value)
