"""Turning a configuration file into a typed value, with errors that name the line and the field."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from splice.model import sizes
from splice.model.errors import Invalid, suggestion

_SIZE_SUFFIXES: dict[str, sizes.Unit] = {"_mb": "MB", "_gb": "GB"}  # of the names of fields
_NAME_PATTERN = r"Expected `str` matching regex '\^\[A-Za-z0-9_]\[A-Za-z0-9_\.-].*?'"


def parse_settings[T](content: bytes, kind: type[T], source: str) -> T:
    """Read TOML as `kind`, a struct that forbids unknown fields. `source` names the file in errors."""
    try:
        text = content.decode("utf-8-sig")
        return _convert(tomllib.loads(text), kind)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Invalid(f"{source}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except msgspec.ValidationError as error:
        raise Invalid(f"{source}{at_line(text, partial(_fails, kind, str(error)))}: {describe(error, kind)}") from None
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{source} is not valid TOML: {error}.{_suggest_syntax(error)}") from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{source} is not valid TOML: {error}.") from None


def _convert[T](document: dict[str, Any], kind: type[T]) -> T:
    size_fields = {name: unit for name in _get_fields(kind) if (unit := _SIZE_SUFFIXES.get(name[-3:]))}
    return msgspec.convert(_convert_sizes(document, size_fields), kind, strict=False)


def _convert_sizes(value: Any, size_fields: dict[str, sizes.Unit]) -> Any:
    """Return `value` with a size such as "64G" in any of `size_fields` replaced by a number in that field's unit."""
    if isinstance(value, list):
        return [_convert_sizes(item, size_fields) for item in value]
    if not isinstance(value, dict):
        return value
    converted = {key: _convert_sizes(item, size_fields) for key, item in value.items()}
    for key in (key for key in value if key in size_fields and isinstance(value[key], str)):
        try:
            converted[key] = sizes.parse_size(value[key], size_fields[key])
        except Invalid as error:
            raise msgspec.ValidationError(f"`{key}`: {error}") from None
    return converted


def _get_fields(kind: object) -> dict[str, Any]:
    """Return the JSON schema of every field in `kind` and the structs that it contains, by name."""
    structs = msgspec.json.schema(kind).get("$defs", {}).values()
    return {name: field for struct in structs for name, field in struct.get("properties", {}).items()}


def _suggest_syntax(error: tomllib.TOMLDecodeError) -> str:
    """Return how to correct the commonest mistakes, with a leading space, or nothing."""
    line = error.doc.split("\n")[error.lineno - 1]
    unquoted = re.sub(r"""("[^"]*"|'[^']*'|#.*)""", '""', line)
    if re.search("[\u2018\u2019\u201c\u201d]", unquoted):
        return " Replace the typographic quotes with straight ones."
    if re.search(r"[^\S\t\r ]", unquoted):
        return " Replace the non-breaking or other special space with an ordinary one."
    if key := re.search(r"(?:^|[{,])\s*([\w.-]+:[\w.:-]+)\s*=", unquoted):
        return f' A key with a colon needs quotes: write "{key[1]}".'
    if value := re.search(r"=\s*(?!true\b|false\b)([0-9.]+ ?[A-Za-z]+|[A-Za-z][\w.-]*)\s*(?:[,}\"]|$)", unquoted):
        return f' Text and sizes with a unit need quotes: write "{value[1]}".'
    return ""


def at_line(text: str, has: Callable[[dict[str, Any]], bool]) -> str:
    """Such as ", line 7": where the statement begins from which on the document `has` something. Else nothing."""
    lines = text.split("\n")

    def reached(count: int) -> bool:
        for end in range(count, min(count + 200, len(lines)) + 1):  # to the end of a value of several lines
            with suppress(tomllib.TOMLDecodeError):
                return has(tomllib.loads("\n".join(lines[:end]) + "\n"))
        return True

    line = bisect_left(range(len(lines) + 1), True, key=reached)
    return f", line {line}" if 0 < line <= len(lines) else ""


def _fails(kind: type, message: str, document: dict[str, Any]) -> bool:
    try:
        _convert(document, kind)
    except msgspec.ValidationError as error:
        return str(error) == message
    return False


def describe(error: msgspec.ValidationError, kind: object) -> str:
    """msgspec's message, with the fields or values that would have been right."""
    message = str(error).replace("`$.", "`").rstrip(".") + "."
    message = re.sub(_NAME_PATTERN, "Expected a name of letters, digits, '_', '.' and '-'", message)
    message = message.replace(r"Expected `str` matching regex '^[^\\x00]*$'", "Expected text without NUL")
    fields = _get_fields(kind)
    if single := re.match(r"Expected `array(?: \| null)?`, got `object` - at `(\w+)`", message):
        return f"{message} In TOML, begin each with [[{single[1]}]], not [{single[1]}]."
    nested = re.search(r"unknown field `(.*?)` - at `(\w+)", message)
    if nested and nested[1] in getattr(kind, "__struct_encode_fields__", ()):
        return f"{message} In TOML, a key belongs to the table above it. Move `{nested[1]}` above the first table."
    if unknown := re.search(r"unknown field `(.*?)`", message):
        return message + (suggestion(unknown[1], fields) or f" Known fields: {', '.join(sorted(fields))}.")
    if wrong := re.search(r"Invalid enum value .* at `(?:.*\.)?(\w+)", message):
        field = fields.get(wrong[1], {})
        values = [v for part in (field, field.get("items", {}), *field.get("anyOf", ())) for v in part.get("enum", ())]
        return f"{message} Use one of: {', '.join(map(str, values))}."
    return message
