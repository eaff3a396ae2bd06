"""Runs in Nova's environment: loads the filter and the weigher as nova-scheduler does, and schedules one server.

Usage: nova_scheduler.py CONFIG_FILE. Prints the Python version and the host names, highest weight first, as JSON.
"""

import json
import sys
from uuid import uuid4

from oslo_utils import netutils

# The default of Nova's `my_ip` option would connect a socket to an external address.
netutils.get_my_ipv4, netutils.get_my_ipv6 = lambda: "127.0.0.1", lambda: "::1"

from nova import conf, objects  # noqa: E402

objects.register_all()

from nova.scheduler import filters, host_manager, weights  # noqa: E402


def create_host_state(name):
    host = host_manager.HostState(name, name, str(uuid4()))
    host.uuid, device_uuid = str(uuid4()), str(uuid4())
    allocations = {host.uuid: {"resources": {"VCPU": 1}}, device_uuid: {"resources": {"PGPU": 1}}}
    host.allocation_candidates = [{"allocations": allocations, "mappings": {"device_profile_0": [device_uuid]}}]
    return host


conf.CONF([], default_config_files=[sys.argv[1]], default_config_dirs=[])
spec = objects.RequestSpec(
    instance_uuid=str(uuid4()),
    instance_group=None,
    scheduler_hints={},
    flavor=objects.Flavor(extra_specs={"accel:device_profile": "gpu"}),
    requested_networks=objects.NetworkRequestList(objects=[]),
    requested_resources=[objects.RequestGroup(requester_id="device_profile_0", resources={"PGPU": 1})],
)
filter_handler, weight_handler = filters.HostFilterHandler(), weights.HostWeightHandler()
(filter_class,) = filter_handler.get_matching_classes(["splice.nova.SpliceFilter"])
(weigher_class,) = weight_handler.get_matching_classes(["splice.nova.SpliceWeigher"])
hosts = filter_handler.get_filtered_objects([filter_class()], list(map(create_host_state, ("cn1", "cn2", "cn3"))), spec)
weighed_hosts = weight_handler.get_weighed_objects([weigher_class()], hosts, spec)
print(json.dumps({"python": sys.version_info[:2], "hosts": [weighed.obj.host for weighed in weighed_hosts]}))
