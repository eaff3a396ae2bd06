"""What agents call. No path names a host: a credential acts for its own and no other."""

from collections.abc import Callable
from urllib.parse import unquote

from splice.api.routing import Call
from splice.devices import agent_fencing, discovery, hosts, outcomes
from splice.hosting import GuestReport, HostWork
from splice.instances import operations
from splice.instances.state import GuestState
from splice.model.errors import Conflict, Forbidden, Invalid
from splice.protocol import AGENT_ID_HEADER, AGENT_PROBLEM_HEADER, Enrolment, Outcome, Report

_MAX_PROBLEM_LENGTH = 1000


async def enrol(call: Call, body: Enrolment) -> None:
    await call.write(hosts.enrol, body.name, body.secret)


async def put_report(call: Call, body: Report) -> None:
    call.services.liveness.hear(_host(call))
    try:
        await _write_as_agent(call, discovery.take_report, body)
    except (Conflict, Invalid) as error:
        if error.code not in ("late_report", "stale_tasks"):
            await _record_problem(call, f"Its report was refused: {error}")
        raise
    await _record_problem(call, _get_problem(call))


async def get_work(call: Call, *, seen: str = "") -> HostWork:
    """Waits until the tasks differ from the version that was seen, for up to 20 s."""
    await agent_fencing.admit_agent(call.state, _host(call), _get_agent_id(call), seen)
    await _record_problem(call, _get_problem(call))
    return await call.services.liveness.work(_host(call), seen)


async def post_outcomes(call: Call, body: list[Outcome]) -> None:
    await _write_as_agent(call, outcomes.record, body)


async def put_guests(call: Call, body: GuestReport) -> None:
    await _write_as_agent(call, operations.take_report, body)


async def _write_as_agent[T](call: Call, operation: Callable[[GuestState, str, T], None], body: T) -> None:
    host_uuid, agent_id = _host(call), _get_agent_id(call)

    def write(tx: GuestState) -> None:
        agent_fencing.check_agent(tx, host_uuid, agent_id)
        operation(tx, host_uuid, body)

    await call.write(write)


async def _record_problem(call: Call, problem: str) -> None:
    problem = problem[:_MAX_PROBLEM_LENGTH]
    if problem and problem != call.state.hosts[_host(call)].problem:
        await call.write(hosts.set_problem, _host(call), problem)


def _get_problem(call: Call) -> str:
    return unquote(call.request.get_header(AGENT_PROBLEM_HEADER, default=""))


def _get_agent_id(call: Call) -> str:
    return call.request.get_header(AGENT_ID_HEADER, default="")[:64]


def _host(call: Call) -> str:
    if call.caller.host is None:
        raise Forbidden("Only a host's own credential may do this.")
    return call.caller.host
