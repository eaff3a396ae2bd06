"""splice history and splice usage"""

import sys
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from splice.cli import names
from splice.cli.output import Json, connect, emit, note, table
from splice.model.errors import Invalid

if TYPE_CHECKING:
    from splice.chronicle import Span, Usage

app = typer.Typer()
Project = Annotated[str | None, Option(help="Only this project's.")]
Csv = Annotated[bool, Option("--csv", help="Print CSV, for a spreadsheet.")]
_TIME = "as 2027-01-31 or 2027-01-31T14:30, in UTC unless it has an offset"


@app.command()
def history(
    device: Annotated[str | None, Option(help="Only this device's.", autocompletion=names.devices)] = None,
    host: Annotated[str | None, Option(help="Only this host's.", autocompletion=names.of("hosts"))] = None,
    project: Project = None,
    since: Annotated[str | None, Option(help=f"Only what lasted to this time or beyond, {_TIME}.")] = None,
    until: Annotated[str | None, Option(help="Only what had begun by this time.")] = None,
    limit: Annotated[int, Option(min=0, help="The most lines of the table. JSON and CSV have them all.")] = 50,
    as_csv: Csv = False,
    as_json: Json = False,
) -> None:
    """Show who held which device when, and what else became of it."""
    spans = connect().history(host, device, project, since, until)
    if as_csv:
        heads = ("what", "since", "until", "device", "resource_class", "project", "user", "consumer", "instance")
        return _write_csv([heads, *([_cell(getattr(span, name)) for name in heads] for span in spans)], as_json)
    emit(list(spans if as_json else islice(spans, min(limit, sys.maxsize))), as_json, _spans)
    if next(spans, None):
        note("There is more. Raise --limit, or narrow it down with --device, --since or --until.")
    return None


@app.command()
def usage(
    project: Project = None,
    since: Annotated[str | None, Option(help="The first day, as 2027-01-01. By default the 1st of the month.")] = None,
    until: Annotated[str | None, Option(help="The last day. By default today. Days are in UTC.")] = None,
    as_csv: Csv = False,
    as_json: Json = False,
) -> None:
    """Show for how many hours each project held devices of each class."""
    found = connect().usage(project, since, until)
    for warning in found.warnings:
        note(warning)
    _write_csv(found.rows(), as_json) if as_csv else emit(found, as_json, _uses)


def _write_csv(rows: Any, as_json: bool) -> None:
    from splice.model.sheet import as_csv

    if as_json:
        raise Invalid("Give --csv or --json, not both.")
    sys.stdout.buffer.write(as_csv(rows))


def _cell(value: Any) -> object:
    """A time without fraction or offset is one that spreadsheets read."""
    return value.replace(microsecond=0, tzinfo=None) if hasattr(value, "tzinfo") else value


def _spans(spans: list[Span]) -> None:
    columns = {
        "SINCE (UTC)": lambda span: _cell(span.since),
        "UNTIL": lambda span: "now" if span.until is None else span.unit and _cell(span.until),
        "DEVICE": lambda span: span.device,
        "WHAT": lambda span: span.what,
        "CLASS": lambda span: span.resource_class,
        "PROJECT": lambda span: span.project,
        "BY": lambda span: span.instance or span.consumer,
        "DETAIL": lambda span: span.detail,
    }
    table(spans, columns, "There is no such history.")


def _uses(found: Usage) -> None:
    note(f"From {found.since} to {found.until}, in UTC:")
    columns = {"PROJECT": lambda u: u.project, "CLASS": lambda u: u.resource_class, "HOURS": lambda u: f"{u.hours:.2f}"}
    table(found.uses, columns, "No device was held.")
