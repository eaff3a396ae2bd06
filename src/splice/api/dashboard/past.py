"""History and usage."""

from splice.api.dashboard.visit import Visit
from splice.api.native import history
from splice.api.native.history import Day, Moment
from splice.api.native.signature import Text
from splice.api.redaction import redact_error
from splice.ledger.quotas import DEFAULT
from splice.model.errors import Invalid, NotFound
from splice.model.page import Page


async def show_history(
    visit: Visit,
    *,
    host: Text = "",
    device: Text = "",
    project: Text = "",
    since: Moment = "",
    until: Moment = "",
    marker: Text = "",
) -> bytes:
    asked, problem = {"host": host, "device": device, "project": project, "since": since, "until": until}, None
    try:
        past = await history.list_history(visit.call, **asked, limit=100, marker=marker)
    except (Invalid, NotFound) as refusal:  # shown beside the form, so that what was typed can be corrected
        past, problem, visit.call.response.status = Page([]), str(redact_error(visit.call, refusal)), refusal.status
    return visit.page("history", asked=asked, past=past, problem=problem)


async def show_usage(visit: Visit, *, since: Day = "", until: Day = "") -> bytes:
    try:
        usage, state = await history.get_usage(visit.call, since=since, until=until), visit.state
    except Invalid as refusal:
        visit.call.response.status = refusal.status
        return visit.page("usage", usage={"since": since, "until": until, "uses": ()}, quotas=(), problem=str(refusal))
    projects = {use.project for use in usage.uses} | {visit.caller.project or ""} | set(state.quotas.table.rows)
    quotas = [
        (project, name, state.quotas.used(project)[name], limit)
        for project in sorted(projects - {DEFAULT})
        if visit.caller.owns(project) and visit.may("GET /quota")
        for name, limit in state.quotas.limits(project).items()
    ]
    return visit.page("usage", usage=usage, quotas=quotas, problem=None)


async def get_usage_csv(visit: Visit, *, since: Day = "", until: Day = "") -> bytes:
    return await history.get_usage_csv(visit.call, since=since, until=until)
