"""What a native handler takes and gives. Requests are decoded by it, and OpenAPI is written from it."""

import inspect
from collections.abc import Awaitable
from typing import Annotated, Any, get_origin

import msgspec
from msgspec import NODEFAULT, Meta

from splice.api.routing import Call, Route
from splice.model.errors import Invalid
from splice.model.page import DEFAULT_SIZE, LARGEST, Page
from splice.model.settings import describe

Text = Annotated[str, Meta(max_length=255, pattern=r"^[^\x00]*$")]
_PAGING = [
    ("limit", Annotated[int, Meta(ge=1, le=LARGEST, description="The most items on the page.")], DEFAULT_SIZE),
    ("marker", Annotated[str, Meta(max_length=4000, description="The `next` of the page before.")], ""),
]


class Signature:
    """The parameter `body` is the body, and the keyword-only ones are the query."""

    def __init__(self, route: Route) -> None:
        declared = inspect.signature(route.handler, eval_str=True)
        self.answer, self.body = declared.return_annotation, declared.parameters.get("body")
        self._handler = route.handler
        self._own = {name: each for name, each in declared.parameters.items() if each.kind is each.KEYWORD_ONLY}
        fields = [(n, p.annotation, NODEFAULT if p.default is p.empty else p.default) for n, p in self._own.items()]
        if get_origin(self.answer) is Page:
            fields += [each for each in _PAGING if each[0] not in self._own]
        self.query = msgspec.defstruct("Query", fields, kw_only=True, forbid_unknown_fields=True)
        self._lists = {name for name, each in self._own.items() if _is_list(each.annotation)}

    def __call__(self, call: Call, **fields: Any) -> Awaitable[Any]:
        if self._own or call.request.query_string:
            query = self._read_query(call)
            fields |= {name: getattr(query, name) for name in self._own}
        if (body := self.body) and (call.body or body.default is body.empty):
            fields["body"] = call.body if body.annotation is bytes else call.decode(body.annotation)
        return self._handler(call, **fields)

    def _read_query(self, call: Call) -> object:
        given = dict(call.request.params) | {n: v for n in self._lists if (v := call.request.get_param_as_list(n))}
        try:
            if "limit" in given:
                call.request.get_param_as_int("limit")  # msgspec would also take 1.0, which `paging` does not
            return msgspec.convert(given, self.query, strict=False)
        except msgspec.ValidationError as error:
            raise Invalid(f"In the query: {describe(error, self.query)}") from None


def _is_list(kind: object) -> bool:
    return isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CollectionType)
