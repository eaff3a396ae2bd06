"""One running agent for each host credential.

An agent's id changes when its machine reboots, and differs in a clone. To tell these apart, the server wakes the agent
that has the current id. If that one answers, the new id is a clone and is refused. Otherwise the new id takes over.
Any other call proves nothing: a stalled server may handle one that was sent before the reboot.
"""

import asyncio
import logging
from hashlib import blake2b

from msgspec.structs import replace

from splice.devices.records import Host
from splice.devices.state import State
from splice.model.errors import Conflict

log = logging.getLogger(__name__)
CHALLENGE_SECONDS = 1.0


def build_challenge_suffix(host: Host) -> str:
    """Return the end of the version of the host's tasks, which a running agent sends back in its next poll."""
    return "" if host.challenger_id is None else f"-{blake2b(host.challenger_id.encode(), digest_size=4).hexdigest()}"


async def admit_agent(state: State, host_uuid: str, agent_id: str, seen_version: str) -> None:
    """Return once `agent_id` may act for the host. Raise `Conflict` if another agent is running with its credential."""
    host = state.hosts[host_uuid]
    if host.agent_id == agent_id:
        if (suffix := build_challenge_suffix(host)) and seen_version.endswith(suffix):
            await state.store.write(_refuse_challenger, state, host_uuid, agent_id)
    elif await state.store.write(_begin_challenge, state, host_uuid, agent_id):
        await asyncio.sleep(CHALLENGE_SECONDS)
        await state.store.write(_finish_challenge, state, host_uuid, agent_id)


def check_agent(tx: State, host_uuid: str, agent_id: str) -> None:
    """Refuse a write by an agent that `admit_agent` has not admitted."""
    host = tx.hosts[host_uuid]
    if host.agent_id not in ("", agent_id):
        raise Conflict(f"Another agent acts for {host.name}. Poll for tasks first.", "stale_tasks")


def _begin_challenge(tx: State, host_uuid: str, agent_id: str) -> bool:
    """Return whether there is another agent to wait for."""
    host = tx.hosts[host_uuid]
    if host.agent_id in ("", agent_id):
        tx.hosts.put(replace(host, agent_id=agent_id))
        return False
    tx.hosts.put(replace(host, challenger_id=agent_id))
    return True


def _refuse_challenger(tx: State, host_uuid: str, agent_id: str) -> None:
    host = tx.hosts[host_uuid]
    if host.agent_id == agent_id and host.challenger_id is not None:
        log.warning("A second agent is running with the credential of %s, and is refused.", host.name)
        tx.hosts.put(replace(host, challenger_id=None, duplicate_agent_at=tx.clock()))


def _finish_challenge(tx: State, host_uuid: str, agent_id: str) -> None:
    host = tx.hosts[host_uuid]
    if host.challenger_id == agent_id:
        tx.hosts.put(replace(host, agent_id=agent_id, challenger_id=None))
    elif host.agent_id != agent_id and host.challenger_id is None:
        raise Conflict(
            f"Another agent is running with the credential of {host.name}, so this state directory is a copy. "
            "This machine must enrol as a host of its own.",
            "duplicate_agent",
        )
    elif host.agent_id != agent_id:
        raise Conflict(f"Several agents are starting as {host.name}. Poll again.", "stale_tasks")
