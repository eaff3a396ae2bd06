"""The OpenAPI document of a route table."""

import inspect
import re
from collections.abc import Sequence
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec

from splice.api.native.signature import Signature
from splice.api.routing import Route, encode
from splice.explanation import ExplainedProblem

Schema = dict[str, Any]
_JSON, _BINARY = "application/json", "application/octet-stream"


@cache
def document(routes: Sequence[Route]) -> bytes:
    signatures = [Signature(route) for route in routes]
    queries = [msgspec.structs.fields(each.query) for each in signatures]
    kinds = [
        ExplainedProblem,
        *(each.answer for each in signatures),
        *(each.body.annotation for each in signatures if each.body),
    ]
    kinds += [field.type for query in queries for field in query]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    paths: dict[str, Schema] = {}
    for route, signature in zip(routes, signatures, strict=True):
        operation = _operation(route, signature, dict(zip(kinds, schemas, strict=True)))
        if sum(each.handler is route.handler for each in routes) > 1:
            operation["operationId"] += "_" + route.path.rpartition("/")[2].strip("{}")
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    token = {"type": "apiKey", "in": "header", "name": "X-Auth-Token"}
    whole = {
        "openapi": "3.1.0",
        "info": {"title": "Splice", "version": version("splice")},
        "servers": [{"url": "/v1"}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": token}},
    }
    return encode(whole).replace(rb'\\Z"', b'$"')  # JSON Schema's patterns are ECMAScript's


def _operation(route: Route, signature: Signature, schemas: dict[object, Schema]) -> Schema:
    def content(kind: object, media: str) -> Schema:
        return {"content": {media: {} if kind is bytes else {"schema": schemas[kind]}}}

    name, text = route.handler.__name__, {"type": "string", "minLength": 1}
    parameters = [
        {"name": n, "in": "path", "required": True, "schema": text} for n in re.findall(r"{(\w+)", route.path)
    ]
    parameters += [
        {"name": field.name, "in": "query", "required": field.required, "schema": _given(schemas[field.type])}
        for field in msgspec.structs.fields(signature.query)
    ]
    answer = (
        {} if signature.answer is None and route.media == _JSON else content(signature.answer or bytes, route.media)
    )
    operation: Schema = {
        "operationId": name,
        "summary": name.replace("_", " ").capitalize(),
        "description": inspect.getdoc(route.handler) or "",
        "tags": [route.path.split("/")[1]],
        "parameters": parameters,
        "responses": {
            str(route.status): {"description": HTTPStatus(route.status).phrase, **answer},
            "414": {"description": "The URL is over 64 KiB."},
            "default": {"description": "A refusal, which changed nothing.", **content(ExplainedProblem, _JSON)},
        },
    }
    if route.rule:
        operation["x-policy-rule"] = route.rule[0]
    else:
        operation["security"] = []
    if body := signature.body:
        media = _BINARY if body.annotation is bytes else _JSON
        operation["requestBody"] = {"required": body.default is body.empty, **content(body.annotation, media)}
    elif not route.max_body:
        operation["requestBody"] = {"required": True, **content(bytes, _BINARY)}
    return operation


def _given(schema: Schema) -> Schema:
    """A query cannot say null. It leaves the parameter out."""
    return next((each for each in schema.get("anyOf", ()) if each != {"type": "null"}), schema)
