"""The route table, microversions and the form of errors."""

import html
from collections.abc import Awaitable, Callable
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import falcon
import microversion_parse

from splice.api.auth.policy import ADMIN_OR_SERVICE, SERVICE
from splice.api.placement import allocations, candidates, inventories, keeping, names, providers
from splice.api.placement.caching import stamp
from splice.api.routing import Api, Call, Refusal, Route
from splice.model.errors import Invalid, NotFound, SpliceError

LATEST = 39
_VERSIONS = [f"1.{minor}" for minor in range(LATEST + 1)]
_RANGE = {"min_version": _VERSIONS[0], "max_version": _VERSIONS[-1]}
_P = "/resource_providers/{uuid}"
_MANAGE, _RESHAPE = ("placement:allocations:manage", ADMIN_OR_SERVICE), ("placement:reshaper:reshape", SERVICE)
_BATCH = 4 * 2**20  # bytes


async def get_versions(call: Call) -> object:
    stamp(call)
    return {"versions": [{"id": "v1.0", **_RANGE, "status": "CURRENT", "links": [{"rel": "self", "href": ""}]}]}


def _route(line: str, handler: Callable[..., Awaitable[Any]], rule: str, status: int = 200, since: int = 0) -> Route:
    method, path = line.split()
    return Route(method, path, handler, (f"placement:{rule}", ADMIN_OR_SERVICE), status, since)


class PlacementApi(Api):
    routes = (
        Route("GET", "/", get_versions, None),
        _route("GET /resource_providers", providers.list_providers, "resource_providers:list"),
        _route("POST /resource_providers", providers.create_provider, "resource_providers:create"),
        _route(f"GET {_P}", providers.get_provider, "resource_providers:show"),
        _route(f"PUT {_P}", providers.update_provider, "resource_providers:update"),
        _route(f"DELETE {_P}", providers.delete_provider, "resource_providers:delete", 204),
        _route(f"GET {_P}/aggregates", providers.get_aggregates, "resource_providers:aggregates:list", since=1),
        _route(f"PUT {_P}/aggregates", providers.set_aggregates, "resource_providers:aggregates:update", since=1),
        _route(f"GET {_P}/traits", providers.get_traits, "resource_providers:traits:list", since=6),
        _route(f"PUT {_P}/traits", providers.set_traits, "resource_providers:traits:update", since=6),
        _route(f"DELETE {_P}/traits", providers.delete_traits, "resource_providers:traits:delete", 204, since=6),
        _route(f"GET {_P}/inventories", inventories.get_inventories, "resource_providers:inventories:list"),
        _route(f"POST {_P}/inventories", inventories.create_inventory, "resource_providers:inventories:create", 201),
        _route(f"PUT {_P}/inventories", inventories.set_inventories, "resource_providers:inventories:update"),
        _route(
            f"DELETE {_P}/inventories", inventories.delete_inventories, "resource_providers:inventories:delete", 204
        ),
        _route(f"GET {_P}/inventories/{{name}}", inventories.get_inventory, "resource_providers:inventories:show"),
        _route(f"PUT {_P}/inventories/{{name}}", inventories.update_inventory, "resource_providers:inventories:update"),
        _route(
            f"DELETE {_P}/inventories/{{name}}",
            inventories.delete_inventory,
            "resource_providers:inventories:delete",
            204,
        ),
        _route(f"GET {_P}/usages", allocations.get_provider_usages, "resource_providers:usages"),
        _route(f"GET {_P}/allocations", allocations.get_provider_allocations, "resource_providers:allocations:list"),
        _route("GET /resource_classes", names.list_classes, "resource_classes:list", since=2),
        _route("POST /resource_classes", names.create_class, "resource_classes:create", 201, since=2),
        _route("GET /resource_classes/{name}", names.get_class, "resource_classes:show", since=2),
        _route("PUT /resource_classes/{name}", names.put_class, "resource_classes:update", since=2),
        _route("DELETE /resource_classes/{name}", names.delete_class, "resource_classes:delete", 204, since=2),
        _route("GET /traits", names.list_traits, "traits:list", since=6),
        _route("GET /traits/{name}", names.get_trait, "traits:show", 204, since=6),
        _route("PUT /traits/{name}", names.put_trait, "traits:update", since=6),
        _route("DELETE /traits/{name}", names.delete_trait, "traits:delete", 204, since=6),
        Route("POST", "/allocations", allocations.set_many_allocations, _MANAGE, 204, since=13, max_body=_BATCH),
        _route("GET /allocations/{uuid}", allocations.get_allocations, "allocations:list"),
        _route("PUT /allocations/{uuid}", allocations.set_allocations, "allocations:update", 204),
        _route("DELETE /allocations/{uuid}", allocations.delete_allocations, "allocations:delete", 204),
        _route("GET /allocation_candidates", candidates.list_candidates, "allocation_candidates:list", since=10),
        Route("POST", "/reshaper", allocations.reshape, _RESHAPE, 204, since=30, max_body=_BATCH),
        Route(
            "GET",
            "/usages",
            allocations.get_project_usages,
            ("placement:usages", "rule:admin_or_project_reader_or_service_api"),
            since=9,
            project_parameter="project_id",
        ),
    )

    def negotiate(self, call: Call) -> None:
        call.version = _minor(call.request.get_header("OpenStack-API-Version"))
        call.response.set_header("openstack-api-version", f"placement 1.{call.version}")
        call.response.set_header("vary", "openstack-api-version")

    def admit(self, call: Call, route: Route) -> None:
        request = call.request
        if route.method != "GET" and request.content_length and not request.content_type:
            raise Invalid("content-type header required when content-length > 0")
        if call.version < route.since:
            raise NotFound(f"The resource could not be found. It needs microversion 1.{route.since} or later.")
        if route.method == "GET" and route.status == 200 and not request.client_accepts_json:
            raise Refusal(406, "Only application/json is provided")

    def answered(self, call: Call, error: SpliceError | None) -> None:
        keeping.keep(call, error)

    def refuse(self, call: Call, error: SpliceError) -> object:
        title = HTTPStatus(error.status).phrase
        if not call.request.client_accepts_json and call.request.client_accepts("text/html"):
            call.response.content_type = falcon.MEDIA_HTML
            return f"<!doctype html><title>{title}</title><p>{html.escape(str(error))}</p>".encode()
        shown: dict[str, object] = {"status": error.status, "title": title, "detail": str(error), "request_id": call.id}
        if call.version >= 23:
            shown["code"] = error.code if error.code.startswith("placement.") else "placement.undefined_code"
        return {"errors": [shown | _RANGE if error.status == 406 and call.version < 0 else shown]}


@lru_cache(256)
def _minor(header: str | None) -> int:
    headers = {"openstack-api-version": header} if header else {}
    try:
        return int(microversion_parse.extract_version(headers, "placement", _VERSIONS).minor)
    except ValueError as error:
        raise Refusal(406, f"Invalid microversion: {error}") from None
    except TypeError as error:
        raise Invalid(f"Invalid microversion: {error}") from None
