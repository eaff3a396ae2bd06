"""Ports: a profile for one network function, with the MAC address and VLAN that its guest sees."""

import os
import re

from splice.devices.state import new_uuid
from splice.devices.tokens import Caller
from splice.hosting import PortSpec
from splice.instances.records import Port
from splice.instances.state import GuestState
from splice.model.errors import Conflict, Invalid
from splice.model.profile import amounts


def create(tx: GuestState, spec: PortSpec, caller: Caller) -> Port:
    profile, uuid = tx.profile(spec.profile), new_uuid()
    if (units := sum(sum(amounts(group).values()) for group in profile.groups)) != 1:
        raise Invalid(f"profile: a port is one device, and {profile.name} asks for {units}. Use one that asks for 1.")
    name, mac = spec.name or f"port-{uuid[:8]}", None if spec.mac is None else _mac(spec.mac)
    if tx.port_named(name):
        raise Conflict(f"There is already a port {name}. Choose another name, or delete that one.")
    if mac and tx.port_with_mac(mac):
        raise Conflict(f"mac: another port has {mac}. Leave it out to get a new one.")
    for instance in tx.instances_with_resource((None, mac)):
        raise Conflict(f"mac: instance {instance.name} has {mac}. Leave it out to get a new one.")
    while not mac or tx.port_with_mac(mac) or tx.instances_with_resource((None, mac)):
        mac = (b"\x02" + os.urandom(5)).hex(":")  # locally administered
    return tx.ports.put(Port(uuid, tx.clock(), name, caller.acting_for(spec.project), profile.name, mac, spec.vlan))


def delete(tx: GuestState, name: str, caller: Caller) -> None:
    tx.ports.drop(unattached(tx, name, caller))


def unattached(state: GuestState, name: str, caller: Caller) -> Port:
    port = state.port(name, caller)
    for instance in state.instances_with(port.uuid):
        raise Conflict(f"Port {port.name} is in use. Run `splice instance detach {instance.name} --port {port.name}`.")
    return port


def _mac(typed: str) -> str:
    digits = re.sub(r"[\s:.-]", "", typed)
    if not re.fullmatch("[0-9a-fA-F]{12}", digits) or int(digits[1], 16) & 1 or not int(digits, 16):
        raise Invalid(f"mac: {typed!r} is not a unicast MAC address, such as 02:00:00:12:34:56.")
    return bytes.fromhex(digits).hex(":")
