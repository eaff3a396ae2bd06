"""How the host uses the interfaces of a NIC."""

from collections.abc import Iterator
from functools import cached_property

import msgspec

from splice.agent.device_nodes import DeviceNodes, index_by_function
from splice.agent.guests import Guests
from splice.agent.machine import Fault, Machine, number
from splice.agent.namespaces import ForeignInterface
from splice.agent.scan import Function

INTERFACES = "/sys/class/net"
_LLDP_ETHERTYPE, _LLDP_PROCESSES = "88cc", ("(lldpd)", "(lldpad)")  # they listen on every interface


class _Address(msgspec.Struct):
    family: str = ""
    local: str = ""
    scope: str = ""


class _Interface(msgspec.Struct):
    ifindex: int = 0
    ifname: str = ""
    addr_info: tuple[_Address, ...] = ()
    xdp: object = None


class _Route(msgspec.Struct):
    dst: str = ""
    type: str = "unicast"
    dev: str = ""
    nhid: int | None = None
    nexthops: tuple[_Route, ...] = ()


class NetworkUse:
    """One scan. Raises `Fault` or `OSError` if a check cannot run."""

    def __init__(self, machine: Machine, nodes: DeviceNodes, guests: Guests) -> None:
        self._machine, self._nodes, self._guests = machine, nodes, guests

    def list_addressing_uses(self, function: Function) -> Iterator[str]:
        for interface in self._list_interfaces(function):
            name = interface.ifname
            # The kernel gives every interface an IPv6 link-local address. An unnumbered uplink has routes over it.
            addresses = (item.local for item in interface.addr_info if (item.family, item.scope) != ("inet6", "link"))
            yield from (f"{name} carries the address {address}" for address in addresses)
            if route := self._routes.get(name):
                yield f"{name} carries {route}"

    def list_upper_devices(self, function: Function) -> Iterator[str]:
        machine = self._machine
        for name in self._names[function.address]:
            uppers = (entry for entry in machine.names(f"{INTERFACES}/{name}") if entry.startswith("upper_"))
            yield from (f"{name} is part of {upper.removeprefix('upper_')}" for upper in uppers)
        # sysfs keeps the class directory of a device that another namespace has, and hides its entries.
        for subdirectory in ("net", "infiniband"):
            if machine.exists(path := f"{function.path}/{subdirectory}") and not machine.names(path):
                yield "its interface is in another network namespace"

    def list_namespace_uses(self, function: Function) -> Iterator[str]:
        for interface in self._list_interfaces(function):
            for other in self._foreign_interfaces:
                if other.lower_index == interface.ifindex:
                    yield f"{interface.ifname} carries {other.name} of another network namespace ({other.namespace})"
                elif other.parent_device == function.address:
                    yield f"its interface {other.name} is in another network namespace ({other.namespace})"

    def list_domain_uses(self, function: Function) -> Iterator[str]:
        names = self._names[function.address]
        return (f"{name} is an uplink of {user}" for name in names if (user := self._guests.defined.get(name)))

    def list_link_layer_uses(self, function: Function) -> Iterator[str]:
        """Users that need no IP address: XDP programs, PPPoE sessions and packet sockets."""
        for interface in self._list_interfaces(function):
            name = interface.ifname
            if interface.xdp:
                yield f"{name} has an XDP program"
            if any(row[-1] == name for row in self._read_table("/proc/net/pppoe")):
                yield f"{name} carries a PPPoE session"
            for _, _, _, protocol, index, *_, inode in self._read_table("/proc/net/packet"):
                if int(index) == interface.ifindex and protocol != _LLDP_ETHERTYPE:
                    for process in self._nodes.open_files.get(f"socket:[{inode}]", ()):
                        if not process.endswith(_LLDP_PROCESSES):
                            yield f"{name} has a packet socket of {process}"

    def _list_interfaces(self, function: Function) -> Iterator[_Interface]:
        for name in () if self._machine.is_capture() else self._names[function.address]:
            interface, index = self._interfaces.get(name), number(self._machine, f"{INTERFACES}/{name}/ifindex")
            if not interface or index not in (None, interface.ifindex):
                raise Fault(f"/sys has the interface {name} and `ip` does not. Run in the host's network namespace.")
            yield interface

    def _read_table(self, path: str) -> list[list[str]]:
        return [line.split() for line in self._machine.document(path).decode(errors="replace").splitlines()[1:]]

    def _run_ip[T](self, item_type: type[T], *arguments: str) -> list[T]:
        output = self._machine.run("ip", "-json", *arguments)
        try:
            return [msgspec.convert(item, item_type) for item in msgspec.json.decode(output, type=list[object])]
        except msgspec.DecodeError as error:
            raise Fault(f"The output of `ip -json {arguments[0]}` is invalid: {error}. Install iproute2.") from None

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        return index_by_function(self._machine, INTERFACES)

    @cached_property
    def _interfaces(self) -> dict[str, _Interface]:
        return {interface.ifname: interface for interface in self._run_ip(_Interface, "address")}

    @cached_property
    def _foreign_interfaces(self) -> list[ForeignInterface]:
        return self._machine.list_foreign_interfaces()

    @cached_property
    def _routes(self) -> dict[str, str]:
        """By interface, a route of any table and family that the kernel has not added by itself."""
        routes = self._run_ip(_Route, "route", "show", "table", "all")
        descriptions = {}
        if any(route.nhid and not (route.dev or route.nexthops) for route in routes):  # nexthop_compat_mode is off
            descriptions = {hop.dev: "a next hop" for hop in self._run_ip(_Route, "nexthop")}
        for route in sorted(routes, key=lambda route: route.dst == "default"):
            if route.type == "unicast" and route.dst not in ("fe80::/64", "ff00::/8"):
                description = "a default route" if route.dst == "default" else f"the route to {route.dst}"
                descriptions |= {hop.dev: description for hop in (route, *route.nexthops)}
        return descriptions
