"""Cyborg's records, as its API or its tables spell them, turned into a snapshot."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from uuid import NAMESPACE_DNS, UUID, uuid3

from splice.protocol import Handle, Kind
from splice.snapshot import OldArq, OldAttribute, OldDeployable, OldDevice, OldProfile, Snapshot

_KINDS: dict[str, Kind] = {"GPU": "gpu", "FPGA": "fpga", "NIC": "nic", "QAT": "qat", "SSD": "nvme", "NVME": "nvme"}
Lists = dict[str, list[Any]]  # by the API's name for them


def from_tables(rows: Callable[[str], list[dict[str, Any]]]) -> Lists:
    """The lists as the API would give them. Only the tables have each device's address."""
    profiles, handles = ({row["id"]: row for row in rows(table)} for table in ("device_profiles", "attach_handles"))
    addresses = {row["device_id"]: _address(json.loads(row["cpid_info"])) for row in rows("controlpath_ids")}
    arqs = rows("extended_accelerator_requests")
    for arq in arqs:
        arq["device_profile_name"] = profiles[arq["device_profile_id"]]["name"]
        if handle := handles.get(arq["attach_handle_id"]):
            arq |= {"attach_handle_type": handle["attach_type"], "attach_handle_uuid": handle["uuid"]}
            arq["attach_handle_info"] = json.loads(handle["attach_info"])
    return {
        "arqs": arqs,
        "device_profiles": [row | {"groups": json.loads(row["profile_json"])["groups"]} for row in profiles.values()],
        "devices": [row | {"address": addresses.get(row["id"])} for row in rows("devices")],
        "deployables": rows("deployables"),
        "attributes": rows("attributes"),
    }


def fill(old: Snapshot, lists: Lists) -> None:
    for each in lists["device_profiles"]:
        groups = tuple({key: str(value) for key, value in group.items()} for group in each["groups"])
        old.profiles[each["uuid"]] = OldProfile(each["name"], each.get("description"), groups, _created(each))
    for each in lists["arqs"]:
        asked = each["device_profile_name"], each["device_profile_group_id"], each["project_id"] or "", each["state"]
        where = each["hostname"], each["device_rp_uuid"], each["instance_uuid"] or None
        old.arqs[each["uuid"]] = OldArq(*asked, *where, _handle(each), each.get("attach_handle_uuid"), _created(each))
    devices = {each["id"]: each for each in lists["devices"]}
    parents = {arq.provider: arq.handle.address for arq in old.arqs.values() if arq.handle and arq.handle.uuid}
    for each in lists["deployables"]:
        device, name = devices[each["device_id"]], each["name"]
        # One driver writes the dots of a host's name as underscores.
        key = re.sub(f"^{'[._]'.join(map(re.escape, device['hostname'].split('.')))}_(?=.)", "", name)[-39:]
        provider = each["rp_uuid"] or str(uuid3(NAMESPACE_DNS, name))
        facts = each["id"], device["uuid"], name, key, provider, each["num_accelerators"], _created(each)
        old.deployables[each["uuid"]] = OldDeployable(*facts)
        old.devices[device["uuid"]] = _device(device, device.get("address") or parents.get(provider) or key)
    deployables = {each["id"]: each["uuid"] for each in lists["deployables"]}
    for each in lists["attributes"]:
        owner = deployables[each["deployable_id"]]
        old.attributes[each["uuid"]] = OldAttribute(owner, each["key"], each["value"], _created(each))


def _device(each: Any, address: str) -> OldDevice:
    board = json.loads(each["std_board_info"] or "{}")
    vendor, product = (
        (value or "").lower().removeprefix("0x")
        for value in (each["vendor"], board.get("product_id") or board.get("device_id"))
    )
    card = address, _KINDS.get(each["type"], "other"), vendor, product, each["model"]
    return OldDevice(each["id"], each["hostname"], *card, each.get("status") == "maintaining", _created(each))


def _handle(arq: Any) -> Handle | None:
    if not (kind := arq.get("attach_handle_type")):
        return None
    info, mdev = arq["attach_handle_info"], UUID(arq["attach_handle_uuid"]) if kind == "MDEV" else None
    return Handle(kind, _address(info), mdev, info.get("asked_type"), physical_network=info.get("physical_network"))


def _address(info: dict[str, str]) -> str:
    return "{:04x}:{:02x}:{:02x}.{:x}".format(
        *(int(info[part], 16) for part in ("domain", "bus", "device", "function"))
    )


def _created(record: Any) -> float:
    return datetime.fromisoformat(str(record["created_at"] or "1970-01-01")).replace(tzinfo=UTC).timestamp()
