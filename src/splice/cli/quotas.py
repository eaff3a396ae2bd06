"""splice quota"""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument

from splice.cli import names
from splice.cli.output import Json, connect, done, emit, table, warn
from splice.model import sizes
from splice.model.errors import Invalid

if TYPE_CHECKING:
    from splice.declaration import QuotaView

app = typer.Typer(help="Limit how much of each class a project may hold.", no_args_is_help=True)
_PROJECT = "A name or id, or '*' for the default of all projects."
Project = Annotated[str, Argument(help=_PROJECT, autocompletion=names.of("quotas", "project"))]


@app.command("set")
def set_quota(
    project: Project,
    limits: Annotated[list[str], Argument(metavar="CLASS=LIMIT...", help="Such as PGPU=8, or PGPU=unlimited.")],
    as_json: Json = False,
) -> None:
    """Set some of a project's limits."""
    given: dict[str, int | None] = {}
    for item in re.findall(r"[^,\s]+", re.sub(r"\s*[=:]\s*", "=", " ".join(limits).replace("resources:", ""))):
        name, _, text = item.partition("=")
        if given.setdefault(name, limit := parse_limit(name, text)) != limit:
            raise Invalid(f"{name} is given twice, with different limits. Keep one.")
    quota = connect().set_quota(project, given)
    warn(quota.warnings)
    emit(quota, as_json, lambda each: _table([each]))


@app.command()
def unset(project: Project, classes: Annotated[list[str], Argument(metavar="CLASS...")], as_json: Json = False) -> None:
    """Let some of a project's classes follow the default again."""
    emit(connect().set_quota(project, {}, classes), as_json, lambda each: _table([each]))


@app.command()
def show(
    project: Annotated[
        str | None, Argument(help=f"{_PROJECT} [default: your own]", autocompletion=names.of("quotas", "project"))
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a project's limits and what it holds."""
    emit(connect().quota(project), as_json, lambda each: _table([each]))


@app.command("list")
def list_quotas(as_json: Json = False) -> None:
    """List the projects that have limits of their own."""
    emit(connect().quotas(), as_json, lambda found: _table(found, limited=True))


@app.command()
def delete(project: Project, as_json: Json = False) -> None:
    """Remove all of a project's own limits."""
    connect().delete_quota(project)
    done(f"Deleted the quota of project {project}.", as_json, deleted=project)


def parse_limit(name: str, typed: str | int) -> int | None:
    """-1 is OpenStack's way to write unlimited."""
    if (text := str(typed).strip().lower()) in ("unlimited", "-1"):
        return None
    if (unit := sizes.CLASS_UNITS.get(name.upper())) and sizes.has_unit(text):
        return sizes.parse_size(text, unit)
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise Invalid(f"The limit of {name} is {text!r}. Give a whole number of 0 or more, or unlimited.")
    return int(text)


def _table(quotas: list[QuotaView], limited: bool = False) -> None:
    rows = [
        (quota, name)
        for quota in quotas
        for name in sorted(quota.limits if limited else {*quota.limits, *quota.defaults, *quota.used})
    ]
    columns: dict[str, Any] = {
        "PROJECT": lambda row: row[0].project,
        "CLASS": lambda row: row[1],
        "USED": lambda row: None if row[0].project == "*" else row[0].used.get(row[1], 0),
        "LIMIT": lambda row: _limit(*row),
    }
    table(rows, columns, "No limits. See `splice quota set`.")


def _limit(quota: QuotaView, name: str) -> str:
    limit = (quota.defaults | quota.limits).get(name)
    return f"{'unlimited' if limit is None else limit}{' (default)' * (name in quota.defaults)}"
