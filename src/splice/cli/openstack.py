"""splice import, and splice audit"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from splice.cli.output import DIFFERS, Json, connect, emit, listing, plain, warn, working
from splice.model.errors import Conflict

if TYPE_CHECKING:
    from splice.protocol import ImportReport
    from splice.snapshot import Snapshot

app = typer.Typer()
_SOURCE = "Its API's URL, or its database's.  [default: the catalog's entry]"


@app.command("import")
def import_state(
    placement: Annotated[str | None, Option(metavar="URL", envvar="SPLICE_IMPORT_PLACEMENT", help=_SOURCE)] = None,
    cyborg: Annotated[str | None, Option(metavar="URL|none", envvar="SPLICE_IMPORT_CYBORG", help=_SOURCE)] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything, and keep nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Copy a running Placement and Cyborg into a new server. APIs are read with the login in the OS_* variables."""
    from msgspec.structs import replace

    client = connect()
    client.hosts()  # before a long read, learn that the server is there and takes our token
    old = _read(placement, cyborg, "Reading")
    with working("Importing"):
        report = client.import_state(old, dry_run)
    if not dry_run:  # read anew, which also shows whatever Nova has changed meanwhile
        report = replace(report, differences=tuple(client.compare_state(_read(placement, cyborg, "Checking"))))
    emit(report, as_json, lambda _: _show(report, dry_run))
    if report.differences:
        raise Conflict(
            "Splice and the source differ, so do not switch. Stop whatever writes to the source, "
            "and import again into a server with a new state folder."
        )


@app.command()
def audit(as_json: Json = False) -> None:
    """List whatever disagrees among ARQs, allocations, servers and ports. Exits with 3 if anything does."""
    with working("Auditing"):
        findings = connect().audit()
    columns: dict[str, Any] = {
        "KIND": lambda f: f.kind,
        "SUBJECT": lambda f: f.subject,
        "DETAIL": lambda f: f"{f.detail} {f.fix}",
    }
    listing(findings, as_json, columns, "Nothing disagrees.")
    raise typer.Exit(DIFFERS if findings else 0)


def _read(placement: str | None, cyborg: str | None, verb: str) -> Snapshot:
    from rich.console import Console
    from rich.progress import Progress

    from splice.openstack import sources

    def track(items: Iterable[Any], kind: str, total: int) -> Iterable[Any]:
        return progress.track(items, total, description=f"{verb} {kind}") if total else items

    with Progress(console=Console(stderr=True)) as progress:
        return sources.read(placement, cyborg, track)


def _show(report: ImportReport, dry_run: bool) -> None:
    warn(report.warnings)
    counts = ", ".join(f"{kind} {count}" for kind, count in report.counts.items())
    print(f"{'Would import' if dry_run else 'Imported'}: {counts}.")
    print("\n".join(map(plain, report.differences)) or "Read back: no differences.")
