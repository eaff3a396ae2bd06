"""How many more fit, and why a request does not."""

from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from splice.api.dashboard.visit import Visit
from splice.api.native import explaining
from splice.api.native.signature import Text
from splice.api.redaction import redact_error
from splice.devices import census, requests
from splice.explanation import Explanation
from splice.instances import choosing, flavor_access
from splice.instances.records import Flavor
from splice.instances.translation import translate
from splice.ledger.disappointments import LONGEST
from splice.model.errors import Invalid, NotFound, SpliceError
from splice.model.profile import Spec
from splice.model.request import Request

_PATIENCE = 1.0  # seconds


async def show_capacity(visit: Visit) -> bytes:
    state, ways = visit.state, dict[tuple[str, str], list[Request]]()
    flavors = flavor_access.list_visible(state, visit.call.caller)
    asks = {("flavor", each.name): _flavor_in_words(each) for each in flavors}
    asks |= {("profile", each.name): "; ".join(map(_in_words, each.groups)) for each in state.profiles.all()}
    for kind, name in asks:
        ways[kind, name] = []
        with suppress(SpliceError):  # it names what is no longer there, as its explanation will say
            if kind == "flavor":
                ways[kind, name] = choosing.ways(state, translate(state.flavor(name), state))
            else:
                ways[kind, name] = [requests.way(state, state.profile(name))]
    rooms = await visit.headroom.rooms(ways, _PATIENCE)
    kinds = {
        kind: [(key[1], asks[key], rooms[key]) for key in sorted(asks) if key[0] == kind] for kind in _kinds(visit)
    }
    classes = {}
    if visit.may("GET /hosts"):
        await visit.fleet.settle()
        classes = census.units(visit.fleet.cards())
    counting = max((room.uncounted for room in rooms.values()), default=0)
    return visit.page("capacity", kinds=kinds, classes=classes, counting=counting)


async def show_explanation(
    visit: Visit,
    *,
    what: Annotated[str, Meta(max_length=300)] = "",
    host: Text = "",
    query: Annotated[str, Meta(max_length=LONGEST)] = "",
) -> bytes:
    found, problem, recent = None, None, None
    try:
        found = await _explained(visit, what, host, query)
    except (Invalid, NotFound) as refusal:  # shown beside the form, so that what was typed can be corrected
        problem, visit.call.response.status = str(redact_error(visit.call, refusal)), refusal.status
    if visit.may("GET /explain/requests"):
        recent = [] if what or query else await explaining.recent(visit.call, limit=20)
    flavor_names = [flavor.name for flavor in flavor_access.list_visible(visit.state, visit.call.caller)]
    names = {"flavor": flavor_names, "profile": [each.name for each in visit.state.profiles.all()]}
    kinds, asked = {kind: sorted(names[kind]) for kind in _kinds(visit)}, {"what": what, "host": host, "query": query}
    return visit.page("explain", kinds=kinds, asked=asked, found=found, problem=problem, recent=recent)


async def _explained(visit: Visit, what: str, host: str, query: str) -> Explanation | None:
    kind, _, name = what.partition(":")
    if query.startswith("req-"):
        visit.require("GET /explain/requests/{name}")
        return await explaining.of_request(visit.call, query)
    if query:
        visit.require("GET /explain/candidates")
        return explaining.of_query(visit.call, query)
    if kind in ("flavor", "profile"):
        visit.require(f"GET /explain/{kind}s/{{name}}")
        return (explaining.of_flavor if kind == "flavor" else explaining.of_profile)(visit.call, name, host)
    return None


def _kinds(visit: Visit) -> list[str]:
    return [kind for kind in ("flavor", "profile") if visit.may(f"GET /{kind}s")]


def _flavor_in_words(flavor: Flavor) -> str:
    memory = f"{flavor.ram} MB" if flavor.ram % 512 else f"{flavor.ram / 1024:g} GB"
    size = f"{flavor.vcpus} vCPU{'s' * (flavor.vcpus != 1)}, {memory}"
    return ", ".join(filter(None, [size, _in_words(flavor.properties)]))


def _in_words(spec: Spec) -> str:
    return ", ".join(
        f"{value} {key.partition(':')[2]}" if key.startswith("resources") else f"{key}={value}"
        for key, value in sorted(spec.items(), key=lambda each: not each[0].startswith("resources"))
    )
