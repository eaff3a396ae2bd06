"""Traits and resource classes."""

import re

from splice.api.placement import bodies, queries
from splice.api.placement.caching import stamp
from splice.api.routing import Call, encode
from splice.api.urls import build_location
from splice.ledger import names
from splice.ledger.state import Vocabulary
from splice.model.errors import Invalid, NotFound


async def list_traits(call: Call) -> object:
    query, found = queries.parameters(call, {"name": 0, "associated": 0}), call.state.traits.names()
    if "name" in query:
        how, colon, text = query["name"][-1].partition(":")
        if not colon:
            raise Invalid(
                "Badly formatted name parameter. Expected name query string parameter in form: "
                f'?name=[in|startswith]:[name1,name2|prefix]. Got: "{how}"'
            )
        if how == "in":
            found = [name for name in dict.fromkeys(text.split(",")) if name in call.state.traits]
        elif how == "startswith":
            found = [name for name in found if name.startswith(text)]
    if "associated" in query:
        if (wanted := query["associated"][-1].lower()) not in ("true", "false"):
            raise Invalid('The query parameter "associated" only accepts "true" or "false"')
        call.state.forest.settle()
        found = [name for name in found if bool(call.state.forest.having([name])) == (wanted == "true")]
    stamp(call)
    return {"traits": found}


async def get_trait(call: Call, name: str) -> None:
    names.check_traits(call.state, [name], NotFound)
    _stamp(call, call.state.traits, name)


async def put_trait(call: Call, name: str) -> None:
    if not re.fullmatch("CUSTOM_[A-Z0-9_]{1,248}", name):
        raise Invalid(
            "The trait is invalid. A valid trait must be no longer than 255 characters, start with the prefix "
            '"CUSTOM_" and use following characters: "A"-"Z", "0"-"9" and "_"'
        )
    await _ensure(call, call.state.traits, name)
    _stamp(call, call.state.traits, name)


async def delete_trait(call: Call, name: str) -> None:
    await call.write(names.delete_trait, name)


async def list_classes(call: Call) -> object:
    stamp(call)
    return {"resource_classes": [_class(call, name) for name in call.state.classes.names()]}


async def create_class(call: Call) -> None:
    name = bodies.read(call, bodies.Named).name
    await call.write(names.create_class, name)
    call.response.location = build_location(call.request, f"{call.prefix}/resource_classes/{name}")


async def get_class(call: Call, name: str) -> object:
    names.check_classes(call.state, [name], NotFound)
    _stamp(call, call.state.classes, name)
    return _class(call, name)


async def put_class(call: Call, name: str) -> object:
    """A rename before 1.7, and since then a create that can be repeated."""
    if call.version >= 7:
        await _ensure(call, call.state.classes, bodies.decode(encode({"name": name}), bodies.Named).name)
        return None
    new = bodies.read(call, bodies.Named).name
    await call.write(names.rename_class, name, new)
    return _class(call, new)


async def delete_class(call: Call, name: str) -> None:
    await call.write(names.delete_class, name)


async def _ensure(call: Call, vocabulary: Vocabulary, name: str) -> None:
    call.response.status = 201 if await call.write(names.ensure, vocabulary, name) else 204
    call.response.location = build_location(call.request, call.request.path)


def _stamp(call: Call, vocabulary: Vocabulary, name: str) -> None:
    custom = vocabulary.custom.get(name)
    stamp(call, custom.created if custom else None)


def _class(call: Call, name: str) -> object:
    return {"name": name, "links": [{"rel": "self", "href": f"{call.prefix}/resource_classes/{name}"}]}
