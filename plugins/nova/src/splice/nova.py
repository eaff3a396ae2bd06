"""A filter and a weigher for nova-scheduler. They run in Nova's environment, and import nothing else of Splice.

Whatever fails in here is logged, and scheduling goes on as it would without them.
"""

import logging
import re
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from keystoneauth1 import loading
from nova import utils
from nova.scheduler import filters, weights
from nova.scheduler import utils as scheduling
from oslo_config import cfg

log = logging.getLogger(__name__)
cfg.CONF.register_opts(
    [
        cfg.FloatOpt("weight_multiplier", default=10.0, help="How much Splice's order of hosts counts."),
        cfg.FloatOpt("timeout", default=1.0, min=0.01, help="Seconds to wait for each answer."),
        cfg.FloatOpt("retry_after", default=30.0, min=0, help="Seconds for which a service that failed is left alone."),
    ],
    "splice",
)
_GROUP = re.compile(r"device_profile_(\d+?)([0-9a-f]{8}-[0-9a-f-]{27})?")  # its number, and its port's uuid
_failed: dict[str, float] = {}  # when, by service type
Candidate = dict[str, Any]  # an allocation request


class SpliceFilter(filters.BaseHostFilter):  # type: ignore[misc]
    """Replaces the candidates that earlier servers of the same call used up, and notes Splice's order of the hosts."""

    def filter_all(self, hosts: Iterable[Any], spec: Any) -> list[Any]:
        hosts, groups = list(hosts), _groups(spec)
        if not groups or scheduling.request_is_rebuild(spec) or not any(host.allocation_candidates for host in hosts):
            return hosts
        try:
            claimed = {group.requester_id: group.provider_uuids for group in groups}
            for host in hosts:
                if host.allocation_candidates and _has(host.allocation_candidates[0], claimed):
                    _renew(host, spec, groups)
            hosts = [host for host in hosts if host.allocation_candidates]
            _rank(hosts, spec, groups)
        except Exception:
            log.exception("Scheduling without Splice's advice")
        return hosts


class SpliceWeigher(weights.BaseHostWeigher):  # type: ignore[misc]
    """Follows the order that the filter noted, unless a server group has a soft policy of its own."""

    def weight_multiplier(self, host: Any) -> float:
        default = cfg.CONF.splice.weight_multiplier
        return float(scheduling.get_weight_multiplier(host, "splice_weight_multiplier", default))

    def weigh_objects(self, weighed: list[Any], spec: Any) -> list[float]:
        if spec.instance_group and spec.instance_group.policy.startswith("soft-"):
            return [0.0] * len(weighed)
        ranks = [self._weigh_object(each.obj, spec) for each in weighed]
        # The first places lie far apart however many hosts there are, so that Nova's own weighers cannot swap them.
        scores = {rank: 1 / place for place, rank in enumerate(sorted(set(ranks)), 1)}
        return [scores[rank] for rank in ranks]

    def _weigh_object(self, host: Any, spec: Any) -> float:
        return getattr(host, "splice_rank", float("inf"))


def _groups(spec: Any) -> list[Any]:
    groups = spec.requested_resources if "requested_resources" in spec else None
    return [group for group in groups or () if _GROUP.fullmatch(group.requester_id or "")]


def _has(candidate: Candidate, mappings: dict[str, list[str]]) -> bool:
    return all(candidate["mappings"].get(suffix) == providers for suffix, providers in mappings.items())


def _renew(host: Any, spec: Any, groups: list[Any]) -> None:
    """Nova's limit may have left a host a single candidate, so its devices are asked for again."""
    query = [pair for group in groups for pair in group.to_queryparams()]
    query += [(f"in_tree{group.requester_id}", host.uuid) for group in groups]
    query += [("group_policy", spec.flavor.extra_specs.get("group_policy", "none")), ("limit", "4")]
    found = _ask("placement", lambda api: api.get("/allocation_candidates", params=query, microversion="1.36"))
    old = host.allocation_candidates
    if found is None:
        host.allocation_candidates = old[1:] or old
        return
    rests = {}  # what the other filters have let through, less the devices
    for candidate in old:
        mappings = {suffix: uuids for suffix, uuids in candidate["mappings"].items() if not _GROUP.fullmatch(suffix)}
        allocations = {uuid: candidate["allocations"][uuid] for uuids in mappings.values() for uuid in uuids}
        rests[repr(mappings)] = allocations, mappings
    host.allocation_candidates = [
        {"allocations": allocations | fresh["allocations"], "mappings": mappings | fresh["mappings"]}
        for fresh in found["allocation_requests"]
        for allocations, mappings in rests.values()
    ]


def _rank(hosts: list[Any], spec: Any, groups: list[Any]) -> None:
    """Also moves the candidate that Splice would take to the front, which a stock Placement does not."""
    profiles = {each.port_id: each.device_profile for each in spec.requested_networks or () if each.port_id}
    profiles[None] = spec.flavor.extra_specs.get("accel:device_profile")
    matches = [match for group in groups if (match := _GROUP.fullmatch(group.requester_id))]
    own = (host.allocation_candidates[0]["allocations"].get(host.uuid, {}).get("resources", {}) for host in hosts)
    body = {
        "resources": {name: n for name, n in next(own, {}).items() if name in ("VCPU", "MEMORY_MB")},
        "groups": {each[0]: [profiles[each[2]], int(each[1])] for each in matches if profiles.get(each[2])},
        "isolate": spec.flavor.extra_specs.get("group_policy") == "isolate",
        "hosts": [host.nodename for host in hosts],
    }
    found = _ask("accelerator", lambda api: api.post("/host_ranking", json=body)) if body["groups"] and hosts else None
    best = {each["host"]: (each["rank"], each["mappings"]) for each in (found["hosts"] if found else ())}
    for host in hosts:
        host.splice_rank, mappings = best.get(host.nodename, (float("inf"), {}))
        if ours := next((each for each in host.allocation_candidates if _has(each, mappings)), None):
            host.allocation_candidates.remove(ours)
            host.allocation_candidates.insert(0, ours)


@cache
def _adapter(kind: str) -> Any:
    """Nova's login for Placement serves for both. Only calls to Keystone may take longer than our timeout."""
    login = loading.load_auth_from_conf_options(cfg.CONF, "placement")
    patient = loading.load_session_from_conf_options(cfg.CONF, "placement", auth=login)
    quick = loading.load_session_from_conf_options(cfg.CONF, "placement", auth=login)
    patient.timeout, quick.timeout = 10.0, cfg.CONF.splice.timeout
    return utils.get_ksa_adapter(kind, ksa_auth=login, ksa_session=quick), patient


def _ask(kind: str, call: Callable[[Any], Any]) -> Any:
    """The body of the answer, or None."""
    if kind in _failed and time.monotonic() < _failed[kind] + cfg.CONF.splice.retry_after:
        return None
    try:
        adapter, patient = _adapter(kind)
        patient.get_token()
        if (reply := call(adapter)).ok:
            return reply.json()
        if reply.status_code >= 500:
            reply.raise_for_status()
        log.warning("Scheduling without Splice's advice: %s answered %s: %s", kind, reply.status_code, reply.text[:500])
    except Exception as error:
        _failed[kind] = time.monotonic()
        log.warning("Scheduling without Splice's advice for %g s: %s: %s", cfg.CONF.splice.retry_after, kind, error)
    return None
