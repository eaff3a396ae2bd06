"""The state, with the records of standalone guests."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from splice.devices import charging, offering, wishes
from splice.devices.state import State
from splice.devices.tokens import Caller
from splice.instances.records import Flavor, Hypervisor, Instance, Port
from splice.model.errors import NotFound, suggestion
from splice.model.profile import Spec
from splice.model.request import Group
from splice.store.store import Store


def _list_resource_keys(instance: Instance) -> list[tuple[str | None, str]]:
    """Return (host uuid, name) for each resource, and also (None, name) if the name is the same on every host."""
    return [
        (scope, resource.name)
        for seat in instance.seats
        for resource in instance.resources
        for scope in ((seat.host, None) if resource.is_global else (seat.host,))
    ]


class GuestState(State):
    def __init__(self, store: Store, clock: Callable[[], float], nova_roots: bool, foreign_placement: bool) -> None:
        super().__init__(store, clock, nova_roots, foreign_placement)
        self.flavors = store.table("flavor", Flavor, "name")
        self.hypervisors = store.table("hypervisor", Hypervisor)
        self.hypervisors_with = self.hypervisors.index(lambda each: each.report.strangers)
        self.hypervisors_with_mark = self.hypervisors.index(lambda each: [d.instance for d in each.report.unmanaged])
        self.ports = store.table("port", Port)
        self.port_named = self.ports.unique(lambda port: port.name)
        self.port_with_mac = self.ports.unique(lambda port: port.mac)
        self.instances = store.table("instance", Instance)
        self.instance_named = self.instances.unique(lambda instance: instance.name)
        self.instances_on = self.instances.index(lambda instance: [seat.host for seat in instance.seats])
        self.instances_with = self.instances.index(lambda each: [g.port for seat in each.seats for g in seat.grants])
        self.batch = self.instances.index(lambda instance: (instance.batch,))
        self.busy = self.instances.index(lambda instance: (True,) if instance.operation else ())
        self.unconfirmed_instances = self.instances.index(lambda instance: (True,) if instance.unconfirmed else ())
        self.instances_with_resource = self.instances.index(_list_resource_keys)
        self.migration_consumers = self.consumers.index(
            lambda consumer: (True,) if consumer.type == "MIGRATION" else ()
        )
        self.confirm_after = 86400.0  # seconds; the server's setting of this name replaces it
        self.page_sizes, self.node_numbers, self.sockets = Counter[int](), Counter[int](), Counter[int]()
        self.hypervisors.watchers.append(self._count_nodes)
        self.providers.rules.append(partial(offering.follow_traits, self))
        charging.invalidate_usage_on_change(self)

    def _count_nodes(self, old: Hypervisor | None, new: Hypervisor | None) -> None:
        for hypervisor, sign in ((old, -1), (new, 1)):
            for node in hypervisor.report.nodes if hypervisor else ():
                self.node_numbers[node.number] += sign
                self.sockets[node.socket] += sign
                self.page_sizes.update(dict.fromkeys(node.huge_mb, sign))

    def device_traits(self, resource_class: str) -> set[str]:
        return {t for classes, traits in self._kinds if resource_class in classes for t in traits}

    def profile_groups(self, name: str) -> tuple[Spec, ...]:
        return self.profile(name).groups

    def list_charged_classes(self, provider_uuid: str, resource_class: str) -> set[str]:
        device_classes = charging.list_charged_classes(self, provider_uuid, resource_class)
        return super().list_charged_classes(provider_uuid, resource_class) | device_classes

    def enrich(self, group: Group, spec: Spec) -> Group:
        return wishes.enrich(self, group, spec)

    def named_by(self, name: str) -> str | None:
        users = (each.name for each in self.flavors.all() if any(key.endswith(f":{name}") for key in each.properties))
        return super().named_by(name) or next((f"flavor {user}" for user in users), None)

    def profile_user(self, name: str) -> str | None:
        flavors = [*self.flavors.all(), *(seat.flavor for each in self.instances.all() for seat in each.seats)]
        users = [f"flavor {each.name}" for each in flavors if each.properties.get("accel:device_profile") == name]
        return next(iter(users + [f"port {port.name}" for port in self.ports.all() if port.profile == name]), None)

    def get_unknown_reason(self, instance: Instance) -> str | None:
        """Return why the last reported power state of `instance` cannot be trusted."""
        if not instance.home:
            return None
        host = self.hosts[instance.home.host]
        if host.problem:
            return f"the agent of {host.name} cannot report"
        if host.silent:
            return f"the agent of {host.name} is silent"
        return f"{host.name} cannot report its guests" if host.ailing else None

    def flavor(self, name: str) -> Flavor:
        if flavor := self.flavors.get(name):
            return flavor
        hint = suggestion(name, self.flavors.rows) or " `splice flavor list` shows them."
        raise NotFound(f"There is no flavor {name}.{hint}")

    def instance(self, name: str, caller: Caller) -> Instance:
        """By name or uuid."""
        if (instance := self.instance_named(name) or self.instances.get(name)) and caller.owns(instance.project):
            caller.check_creator(instance.user, f"instance {instance.name}")
            return instance
        raise NotFound(f"There is no instance {name}. `splice instance list` shows them.")

    def port(self, name: str, caller: Caller) -> Port:
        """By name or uuid."""
        if (port := self.port_named(name) or self.ports.get(name)) and caller.owns(port.project):
            return port
        raise NotFound(f"There is no port {name}. `splice port list` shows them.")
