"""Explanations, as each caller may see them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from typing import Annotated
from urllib.parse import unquote

from falcon.asgi import Request
from msgspec import Meta
from msgspec.structs import replace

from splice.api.auth.policy import ADMIN, READER
from splice.api.native.quotas import identify
from splice.api.native.signature import Text
from splice.api.placement import queries
from splice.api.redaction import redact_explanation
from splice.api.routing import Call, Route
from splice.devices import explaining, requests
from splice.explanation import Disappointment, ExplainedProblem, Explanation, Fix, Holder, Miss
from splice.instances import choosing, flavor_access
from splice.instances.translation import translate
from splice.ledger import usage
from splice.ledger.disappointments import LONGEST
from splice.model.errors import SpliceError
from splice.model.provider import Amounts, Consumer
from splice.protocol import Problem
from splice.solver.candidates import solve
from splice.solver.effort import Costly
from splice.solver.knobs import Question

EXPLAIN, EXPLAIN_QUERY = ("splice:explain", READER), ("splice:explain:query", ADMIN)
MOST_HOLDERS = 20


def problem(call: Call, error: SpliceError) -> Problem:
    """The body of a native refusal."""
    if error.explanation:
        return ExplainedProblem(error.code, str(error), _with_holders(call, error.explanation))
    return Problem(error.code, str(error))


def of_flavor(call: Call, name: str, host: str | None = None, project: str | None = None) -> Explanation:
    flavor = flavor_access.get_visible(call.state, name, call.caller)
    wish, subject = translate(flavor, call.state), f"flavor {flavor.name}"
    question = choosing.question(call.state, wish, choosing.Scope(), subject, flavor)
    return _answer(call, question, host, call.caller.acting_for(project))


def of_profile(call: Call, name: str, host: str | None = None, project: str | None = None) -> Explanation:
    question = requests.question(call.state, call.state.profile(name))
    return _answer(call, question, host, call.caller.acting_for(project))


def of_query(
    call: Call, text: str, host: str | None = None, version: int = 39, subject: str = "the query"
) -> Explanation:
    """`text` is a query string of GET /allocation_candidates, or a URL with one."""
    asking, query = copy(call), text.strip().rpartition("?")[2].encode(errors="replace")
    asking.version, asking.request = version, Request(call.request.scope | {"query_string": query}, None)  # type: ignore[arg-type]
    request, _ = queries.candidates_request(asking)
    solve(call.state.forest, request, 1)  # it refuses what is too large
    return _answer(call, explaining.raw(call.state, request, subject), host, None)


async def of_request(call: Call, request_id: str, host: str | None = None) -> Explanation:
    """A query is solved again, as the fleet stands now."""
    kept = await call.state.disappointments.find(request_id)
    name, at = kept.global_request_id or kept.request_id, f"At {kept.at:%Y-%m-%d %H:%M:%S} UTC"
    if kept.refusal:
        text = f"{at} the {'query' if kept.query is not None else 'claim'} of {name} was refused: {kept.refusal}"
        return Explanation(name, 0, 0, over_quota=kept.refusal if kept.query is None else None, text=text)
    found = await _apart(call, partial(of_query, call, kept.query or "", host, kept.version, f"the query of {name}"))
    return replace(found, text=f"{at} this found nothing: {unquote(kept.query or '')}\nNow:\n{found.text}")


async def recent(call: Call, *, limit: Annotated[int, Meta(ge=1, le=1000)] = 50) -> list[Disappointment]:
    """The newest candidates queries that found nothing, and claims that were over quota."""
    return await call.state.disappointments.recent(limit)


async def explain_flavor(call: Call, name: str, *, host: Text = "", project: Text = "") -> Explanation:
    """Where a flavor fits, why not elsewhere, and what would change that."""
    return await _for_project(call, partial(of_flavor, call, name, host), project)


async def explain_profile(call: Call, name: str, *, host: Text = "", project: Text = "") -> Explanation:
    """The same for a profile."""
    return await _for_project(call, partial(of_profile, call, name, host), project)


async def explain_query(call: Call, *, query: Annotated[str, Meta(max_length=LONGEST)], host: Text = "") -> Explanation:
    """The same for the query string of a Placement candidates query."""
    return of_query(call, query, host)


async def explain_request(call: Call, name: str, *, host: Text = "") -> Explanation:
    """The same for a query that found nothing, by Splice's request id or Nova's."""
    return await of_request(call, name, host)


async def _for_project(call: Call, explain: Callable[[str], Explanation], project: str) -> Explanation:
    project = await identify(call, project) if project and call.caller.admin else project
    return await _apart(call, partial(explain, project))


async def _apart(call: Call, explain: Callable[[], Explanation]) -> Explanation:
    """A copy of the process cannot wait for the database or Keystone, so only this part goes to one if it is costly."""

    async def work() -> Explanation:
        return explain()

    try:
        return explain()
    except Costly:
        return await call.services.copies.read(work)


def _answer(call: Call, question: Question, host: str | None, project: str | None) -> Explanation:
    state = call.state
    found = explaining.explain(state, question, state.host(host) if host else None)
    if project and state.quotas.limits(project):
        found = explaining.under_quota(state, question, found, project)
    return _with_holders(call, redact_explanation(call, found))


def _with_holders(call: Call, found: Explanation) -> Explanation:
    state = call.state

    def ending(fix: Fix) -> Iterator[tuple[Consumer, Amounts]]:
        consumers = (state.consumers.get(each.name or "") for each in fix.ending)
        return ((consumer, usage.total([consumer])) for consumer in consumers if consumer)

    def holding(miss: Miss) -> Iterator[tuple[Consumer, Amounts]]:
        for provider in state.tree(miss.provider):
            rivals = provider.budget and any(shape in miss.free for shape, _ in provider.budget.shapes)
            for consumer in state.consumers_on(provider.uuid):
                if held := {
                    name: n for name, n in consumer.allocations[provider.uuid].items() if rivals or name in miss.free
                }:
                    yield consumer, held

    misses = tuple(replace(miss, holders=_holders(call, holding(miss))) for miss in found.misses)
    fixes = tuple(replace(fix, ending=_holders(call, ending(fix))) for fix in found.fixes)
    return replace(found, misses=misses, fixes=fixes)


def _holders(call: Call, shares: Iterable[tuple[Consumer, Amounts]]) -> tuple[Holder, ...]:
    """The caller's own by name, and then all others as one."""
    held = dict[str | None, Counter[str]]()
    for consumer, amounts in shares:
        shown = call.caller.owns(consumer.project) and (consumer.uuid in held or len(held) < MOST_HOLDERS)
        held.setdefault(consumer.uuid if shown else None, Counter()).update(amounts)
    others = [Holder(None, None, dict(rest))] if (rest := held.pop(None, None)) else []
    return *(_holder(call, call.state.consumers[uuid or ""], each) for uuid, each in held.items()), *others


def _holder(call: Call, consumer: Consumer, amounts: Counter[str]) -> Holder:
    instance = call.state.instances.get(call.state.quotas.guest(consumer.uuid))
    return Holder(instance.name if instance else consumer.uuid, consumer.project, dict(amounts))


ROUTES = (
    Route("GET", "/explain/flavors/{name}", explain_flavor, EXPLAIN),
    Route("GET", "/explain/profiles/{name}", explain_profile, EXPLAIN),
    Route("GET", "/explain/candidates", explain_query, EXPLAIN_QUERY),
    Route("GET", "/explain/requests", recent, EXPLAIN_QUERY),
    Route("GET", "/explain/requests/{name}", explain_request, EXPLAIN_QUERY),
)
