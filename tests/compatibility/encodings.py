"""Describes the JSON encoding of everything that is stored or that passes between a server and an agent."""

import itertools
import time
from uuid import UUID

import msgspec
from msgspec import inspect

from splice.agent.state import Record
from splice.hosting import GuestReport, HostWork
from splice.instances.state import GuestState
from splice.protocol import Enrolment, Outcome, Report
from splice.store.database import Database
from splice.store.store import Store

MAX_RECURSION = 2  # a step has a step that undoes it
EXAMPLES_BY_PATTERN = {"[0-9a-f]{4,8}": "0000:41:00.1", "{64}": "ab" * 32, "[A-Z0-9_]+": "CUSTOM_EXAMPLE"}


def list_root_types(directory):
    """Return the type of each encoded document, by a name that never changes."""
    store = Store(Database(f"sqlite:///{directory}/types.db"))
    GuestState(store, time.time, False, False)
    store.database.close()
    return {
        **{f"record:{kind}": table.decode.__self__.type for kind, table in store._tables.items()},
        **{f"log:{log.kind}": log._decode.__self__.type for log in store._logs},
        "agent.json": Record,
        "agent:enrol": Enrolment,
        "agent:report": Report,
        "agent:guests": GuestReport,
        "agent:outcome": Outcome,
        "agent:work": HostWork,
    }


def describe_keys(root_types):
    """Return the default and the allowed values of each key, by its path. Class and attribute names do not appear."""
    keys = {}

    def visit(info, path, ancestors):
        if isinstance(info, inspect.StructType):
            for index, field in enumerate(info.fields if info.cls not in ancestors else ()):
                field_path = f"{path}.{index if info.array_like else field.encode_name}"
                keys[field_path] = {} if field.required else {"default": _get_default(field)}
                visit(field.type, field_path, (*ancestors, info.cls))
        elif values := _list_choices(info):
            keys.setdefault(path, {})["values"] = values
        for suffix, child in _list_children(info):
            visit(child, path + suffix, ancestors)

    for name, root_type in root_types.items():
        visit(inspect.type_info(root_type), name, ())
    return keys


def build_examples(root_types):
    """Return, for each of `root_types`, a document in which every field has a value other than its default."""
    numbers = itertools.count(2)

    def build(info, default, ancestors):
        if choices := _list_choices(info):
            return next((choice for choice in choices if choice != default), choices[0])
        match info:
            case inspect.StructType():
                values = {
                    field.encode_name: build(field.type, _get_default(field), (*ancestors, info.cls))
                    for field in info.fields
                    if field.required or ancestors.count(info.cls) < MAX_RECURSION
                }
                return list(values.values()) if info.array_like else values
            case inspect.UnionType():
                return build(next(t for t in info.types if not isinstance(t, inspect.NoneType)), default, ancestors)
            case inspect.DictType():
                return {str(build(info.key_type, None, ancestors)): build(info.value_type, None, ancestors)}
            case inspect.TupleType():
                return [build(item, None, ancestors) for item in info.item_types]
            case inspect.CollectionType():
                return [build(info.item_type, None, ancestors)]
            case inspect.Metadata():
                return build(info.type, default, ancestors)
            case inspect.StrType():
                matches = (text for pattern, text in EXAMPLES_BY_PATTERN.items() if pattern in (info.pattern or ""))
                return next(matches, f"text{next(numbers)}".ljust(info.min_length or 0, "x"))
            case inspect.IntType():
                return next(numbers)
            case inspect.FloatType():
                return next(numbers) + 0.5
            case inspect.BoolType():
                return not default
            case inspect.BytesType():
                return "Ynl0ZXM="
            case inspect.UUIDType():
                return str(UUID(int=next(numbers)))
            case inspect.DateTimeType():
                return "2027-01-01T00:00:00Z"
        raise NotImplementedError(f"no example for {info}")

    return {name: build(inspect.type_info(root_type), None, ()) for name, root_type in root_types.items()}


def list_lost_values(stored, loaded, path=""):
    """Return the paths at which the JSON value `loaded` lacks or has changed something of `stored`."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        pairs = [(key, value, loaded.get(key)) for key, value in stored.items()]
    elif isinstance(stored, list) and isinstance(loaded, list) and len(stored) == len(loaded):
        pairs = list(zip(itertools.count(), stored, loaded))
    else:
        return [] if stored == loaded else [path]
    return [lost for key, old, new in pairs for lost in list_lost_values(old, new, f"{path}.{key}")]


def _get_default(field):
    if field.required:
        return None
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return msgspec.json.decode(msgspec.json.encode(default))


def _list_choices(info):
    if isinstance(info, inspect.EnumType):
        return sorted(member.value for member in info.cls)
    return sorted(info.values) if isinstance(info, inspect.LiteralType) else []


def _list_children(info):
    match info:
        case inspect.UnionType():
            return [("", member) for member in info.types]
        case inspect.Metadata():
            return [("", info.type)]
        case inspect.DictType():
            return [(".*", info.value_type)]
        case inspect.TupleType():
            return [(f".{index}", item) for index, item in enumerate(info.item_types)]
        case inspect.CollectionType():
            return [("[]", info.item_type)]
    return []
