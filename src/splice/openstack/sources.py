"""Reading a running Placement and Cyborg through their APIs or their databases. Nothing is written to either."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa

from splice.model.errors import Invalid, Unavailable, missing_extra
from splice.model.provider import Inventory
from splice.openstack import cyborg
from splice.openstack.service import Service, extra, log_in
from splice.snapshot import OldConsumer, OldProvider, Snapshot

Track = Callable[[Iterable[Any], str, int], Iterable[Any]]  # shows progress through so many items of a kind
Rows = Callable[[str], list[dict[str, Any]]]  # all of a table


def read(placement: str | None, accelerator: str | None, track: Track) -> Snapshot:
    """Each source is an http(s) URL, a database URL, or None for the catalog's entry. Cyborg's may also be "none"."""
    old = Snapshot()
    try:
        if _is_api(placement):
            _placement_api(old, _service("Placement", "placement", "latest", placement), track)
        else:
            with _database(str(placement), "Placement", track) as rows:
                _placement_database(old, rows)
        if accelerator == "none":
            return old
        if _is_api(accelerator):
            url = accelerator and accelerator.rstrip("/").removesuffix("/v2") + "/v2"
            cyborg.fill(old, _cyborg_api(_service("Cyborg", "accelerator", "latest", url), track))
        else:
            with _database(str(accelerator), "Cyborg", track) as rows:
                cyborg.fill(old, cyborg.from_tables(rows))
    except (LookupError, ValueError, TypeError) as error:
        raise Invalid(f"A source is not as Placement or Cyborg keeps it: {error!r}. Check both URLs.") from None
    return old


def _is_api(url: str | None) -> bool:
    return url is None or url.startswith(("http://", "https://"))


def _service(name: str, kind: str, version: str, url: str | None) -> Service:
    """With the login of an openrc file. Without Keystone, OS_TOKEN is sent as it is."""
    given = {key.removeprefix("OS_").lower(): value for key, value in os.environ.items() if key.startswith("OS_")}
    if not (given.get("auth_url") or (url and given.get("token"))):
        instead = ", or give --cyborg none if there is no Cyborg" if kind == "accelerator" else ""
        raise Invalid(f"Reading {name}'s API needs an admin's OS_* variables. Source an openrc file{instead}.")
    plugin = given.get("auth_type", "password") if given.get("auth_url") else "admin_token"
    try:
        session = log_in(plugin, given, verify=given.get("cacert") or True, timeout=600)
    except extra("keystoneauth1.exceptions").ClientException as error:
        raise Invalid(f"The OS_* variables are not a complete login: {error}") from None
    where = {"interface": given.get("interface", "public"), "region_name": given.get("region_name")}
    service = Service(session, name, kind, version, endpoint_override=url, **where)
    service.request("GET", "/")
    if given.get("auth_url") and "admin" not in service.login().role_names:
        raise Invalid("Only an admin is shown every project's state. Source an admin's openrc file.")
    return service


def _placement_api(old: Snapshot, api: Service, track: Track) -> None:
    def provider(listed: Any) -> list[str]:
        uuid, parts = listed["uuid"], ("inventories", "traits", "aggregates", "allocations")
        found = {part: api.request("GET", f"/resource_providers/{uuid}/{part}")[part] for part in parts}
        tree = {"root": listed["root_provider_uuid"], "parent": listed["parent_provider_uuid"]}
        old.providers[uuid] = msgspec.convert(listed | found | tree, OldProvider)
        return list(found["allocations"])

    def consumer(uuid: str) -> None:
        found = api.request("GET", f"/allocations/{uuid}")
        if held := {key: each["resources"] for key, each in found["allocations"].items()}:
            kind = None if found.get("consumer_type") == "unknown" else found.get("consumer_type")
            old.consumers[uuid] = OldConsumer(
                found["project_id"], found["user_id"], kind, found["consumer_generation"], held
            )

    old.traits = set(api.request("GET", "/traits?name=startswith:CUSTOM_")["traits"])
    old.classes = _custom(each["name"] for each in api.request("GET", "/resource_classes")["resource_classes"])
    listed = api.request("GET", "/resource_providers")["resource_providers"]
    consumers = {uuid for found in track(api.threads.map(provider, listed), "providers", len(listed)) for uuid in found}
    list(track(api.threads.map(consumer, consumers), "consumers", len(consumers)))


def _cyborg_api(api: Service, track: Track) -> dict[str, list[Any]]:
    paths = {"arqs": "accelerator_requests"} | {
        n: n for n in ("device_profiles", "devices", "deployables", "attributes")
    }
    found = {kind: api.request("GET", f"/{paths[kind]}")[kind] for kind in track(paths, "Cyborg's lists", len(paths))}
    # Records refer to devices and deployables by numbers that those do not show, but by which they are listed.
    for kind, referrers, key in (
        ("devices", "deployables", "device_id"),
        ("deployables", "attributes", "deployable_id"),
    ):
        numbers = sorted({each[key] for each in found[referrers]})
        if len(numbers) != len(found[kind]):
            raise Invalid(f"Cyborg's API does not tell which {kind} have no {referrers}. Give --cyborg its database.")
        found[kind] = [{"id": number} | each for number, each in zip(numbers, found[kind], strict=True)]
    return found


@contextmanager
def _database(url: str, name: str, track: Track) -> Iterator[Rows]:
    """On a database server, all reads see one snapshot."""

    def rows(table: str) -> list[dict[str, Any]]:
        query = sa.select(sa.text("*")).select_from(sa.table(table))
        found = sorted(connection.execute(query).mappings(), key=lambda row: row.get("id", 0))
        return [dict(row) for row in track(found, table.replace("_", " "), len(found))]

    try:
        address = sa.make_url(url)
        is_file = address.get_backend_name() == "sqlite"
        if is_file and not Path(address.database or "").is_file():
            raise Invalid(f"There is no file {address.database}, for {name}'s database.")
        engine = sa.create_engine(address, isolation_level="SERIALIZABLE" if is_file else "REPEATABLE READ")
        with engine.connect() as connection:
            yield rows
        engine.dispose()
    except ModuleNotFoundError as error:
        if ours := {"pymysql": "mariadb", "psycopg": "postgresql"}.get(error.name or ""):
            raise missing_extra(error.name, ours) from None
        raise Invalid(f"{name}'s database URL needs {error.name}. Install it, or use mysql+pymysql://.") from None
    except sa.exc.ArgumentError:
        raise Invalid(f"Give {name} as an http(s) URL, or as the database URL from its configuration.") from None
    except sa.exc.DBAPIError as error:
        raise Unavailable(f"Cannot read {name}'s database: {error.orig}.") from None


def _placement_database(old: Snapshot, rows: Rows) -> None:
    def column(table: str, name: str) -> dict[int, Any]:
        return {row["id"]: row[name] for row in rows(table)}

    providers, traits, classes = (
        rows("resource_providers"),
        column("traits", "name"),
        column("resource_classes", "name"),
    )
    uuids, aggregates = {row["id"]: row["uuid"] for row in providers}, column("placement_aggregates", "uuid")
    old.traits, old.classes = _custom(traits.values()), _custom(classes.values())
    for row in providers:
        root, parent = uuids[row["root_provider_id"] or row["id"]], uuids.get(row["parent_provider_id"])
        old.providers[row["uuid"]] = OldProvider(row["name"], root, parent, row["generation"])
    by_id = {number: old.providers[uuid] for number, uuid in uuids.items()}
    for row in rows("inventories"):
        by_id[row["resource_provider_id"]].inventories[classes[row["resource_class_id"]]] = msgspec.convert(
            row, Inventory
        )
    for row in rows("resource_provider_traits"):
        by_id[row["resource_provider_id"]].traits.add(traits[row["trait_id"]])
    for row in rows("resource_provider_aggregates"):
        by_id[row["resource_provider_id"]].aggregates.add(aggregates[row["aggregate_id"]])
    projects, users = column("projects", "external_id"), column("users", "external_id")
    kinds, consumers = column("consumer_types", "name"), {row["uuid"]: row for row in rows("consumers")}
    for row in rows("allocations"):
        who = consumers[row["consumer_id"]]
        facts = (
            projects[who["project_id"]],
            users[who["user_id"]],
            kinds.get(who["consumer_type_id"]),
            who["generation"],
        )
        held = old.consumers.setdefault(who["uuid"], OldConsumer(*facts)).allocations
        held.setdefault(uuids[row["resource_provider_id"]], {})[classes[row["resource_class_id"]]] = row["used"]


def _custom(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.startswith("CUSTOM_")}
