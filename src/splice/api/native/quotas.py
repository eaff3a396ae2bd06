"""Quotas and declarations."""

import re
from urllib.parse import quote

from splice.api.auth.policy import ADMIN, READER
from splice.api.native import paging
from splice.api.routing import Call, Route
from splice.declaration import Declaration, Difference, QuotaSpec, QuotaView
from splice.devices import limits
from splice.instances import declaring
from splice.instances.state import GuestState
from splice.ledger.quotas import DEFAULT, Quota
from splice.model.errors import Forbidden, Invalid, NotFound
from splice.model.page import Page

_READ, _UPDATE = ("splice:quota:read", READER), ("splice:quota:update", ADMIN)


async def list_quotas(call: Call) -> Page[QuotaView]:
    """The default and the caller's own; for an admin, every project's."""
    table = call.state.quotas.table
    return paging.page(
        call, table, _by_project, lambda q: view(call.state, q.project), lambda q: _sees(call, q.project)
    )


async def get_own_quota(call: Call) -> QuotaView:
    """The limits and usage of the caller's project."""
    return view(call.state, call.caller.project or "")


async def get_quota(call: Call, project: str) -> QuotaView:
    """A project's limits and usage. The project `*` has the default."""
    if call.caller.admin:
        project = await identify(call, project)
    if not _sees(call, project):
        raise Forbidden("Only an admin may see another project's quota. Leave the project out to see your own.")
    return view(call.state, project)


async def set_quota(call: Call, project: str, body: QuotaSpec) -> QuotaView:
    """What a project has already stays with it, even above the new limit."""
    project = await identify(call, project)
    changed = await call.write(limits.change, project, body.limits, body.unset)
    return view(call.state, project, *limits.doubts(call.state, project, changed))


async def delete_quota(call: Call, project: str) -> None:
    """The project follows the default again."""
    await call.write(limits.delete, await identify(call, project))


async def apply(
    call: Call, body: Declaration, *, dry_run: bool = False, prune: bool = False, expect: str = ""
) -> Difference:
    """Make profiles, functions, flavors and quotas as declared, all or none.

    `prune` deletes the others of each kind that is given. `expect` is the digest of a dry run that must still hold.
    """
    ids = {}
    for each in body.quota or ():
        with declaring.about("quota", each.project):
            ids[each.project] = await identify(call, each.project)
    return await call.write(declaring.apply, body, ids, prune, dry_run, expect)


def view(state: GuestState, project: str, *warnings: str) -> QuotaView:
    own, default = (each.limits if (each := state.quotas.table.get(name)) else {} for name in (project, DEFAULT))
    defaults = {name: limit for name, limit in default.items() if name not in own}
    return QuotaView(project, own, defaults, dict(state.quotas.used(project)), warnings)


async def identify(call: Call, project: str) -> str:
    """Claims carry Keystone's id of a project, so a name is looked up there."""
    if not (project.isprintable() and 0 < len(project := project.strip()) <= 255):
        raise Invalid("project: give a name or an id of 1 to 255 printable characters.")
    state, link = call.state, call.services.openstack
    if not link or re.fullmatch(r"\*|[0-9a-f]{32}", project) or state.quotas.table.get(project):
        return project
    found = (await link.cloud.keystone.call("GET", f"/projects?name={quote(project, safe='')}"))["projects"]
    if len(found) > 1:
        raise Invalid(f"Several domains have a project {project}. Give its id: {', '.join(p['id'] for p in found)}.")
    if not (found or limits.known(state, project)):
        raise NotFound(f"Keystone has no project named {project}. `openstack project list` shows them.")
    return str(found[0]["id"]) if found else project


def _sees(call: Call, project: str) -> bool:
    return project == DEFAULT or call.caller.owns(project)


def _by_project(quota: Quota) -> str:
    return quota.project


ROUTES = (
    Route("GET", "/quota", get_own_quota, _READ),
    Route("GET", "/quotas", list_quotas, _READ),
    Route("GET", "/quotas/{project}", get_quota, _READ),
    Route("PATCH", "/quotas/{project}", set_quota, _UPDATE),
    Route("DELETE", "/quotas/{project}", delete_quota, _UPDATE, 204),
    Route("POST", "/apply", apply, ("splice:apply", ADMIN), max_body=8 * 2**20),
)
