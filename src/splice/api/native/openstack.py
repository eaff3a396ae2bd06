"""Importing from Placement and Cyborg, and auditing."""

from splice.api.auth.policy import ADMIN
from splice.api.routing import Call, Route
from splice.devices.audit import list_findings
from splice.instances.audit import findings
from splice.model.errors import Invalid
from splice.openstack import audit, comparing, importing
from splice.protocol import Finding, ImportReport
from splice.snapshot import Snapshot


async def import_state(call: Call, body: Snapshot, *, dry_run: bool = False) -> ImportReport:
    return await call.write(importing.take_over, _checked(call, body), dry_run)


async def compare_state(call: Call, body: Snapshot) -> list[str]:
    return comparing.differences(call.state, _checked(call, body))


async def get_audit(call: Call) -> list[Finding]:
    cloud = call.services.openstack.cloud if call.services.openstack else None
    return [*await audit.audit(call.state, cloud), *findings(call.state), *list_findings(call.state)]


def _checked(call: Call, old: Snapshot) -> Snapshot:
    if not call.services.serves_accelerators and (old.devices or old.profiles):
        raise Invalid("This server runs with --only placement, so Cyborg stays in charge. Add --cyborg none.")
    if not call.services.serves_placement and not (old.devices or old.profiles):
        raise Invalid("This server runs with --only accelerator, and nothing was read from Cyborg. Check --cyborg.")
    if not old.providers:
        raise Invalid("The source has no providers. Does the catalog name Splice already? Then give --placement.")
    return old


_IMPORT = ("splice:import", ADMIN)
ROUTES = (
    Route("POST", "/import", import_state, _IMPORT, max_body=2**30),
    Route("POST", "/import/compare", compare_state, _IMPORT, max_body=2**30),
    Route("GET", "/audit", get_audit, ("splice:audit", ADMIN)),
)
