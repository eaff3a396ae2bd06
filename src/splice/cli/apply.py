"""splice apply"""

import sys
from collections import Counter
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from splice.cli.output import DIFFERS, Json, connect, emit, plain, read_bytes, warn, working
from splice.cli.quotas import parse_limit
from splice.model.errors import Invalid, SpliceError

if TYPE_CHECKING:
    from splice.declaration import Declaration, Difference

app = typer.Typer()
_MAX_LOCATED_PROBLEMS = 20  # each costs a binary search that parses the file
_SIGNS = {"create": ("+", "green"), "change": ("~", "yellow"), "delete": ("-", "red")}


@app.command()
def apply(
    file: Annotated[Path, Argument(help="TOML, or - for standard input.")],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only show the difference. Exits with 3 if there is one.")
    ] = False,
    prune: Annotated[bool, Option("--prune", help="Delete the others of each kind that the file has.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first, even on a terminal.")] = False,
    as_json: Json = False,
) -> None:
    """Declare profiles, functions, flavors and quotas from a file. Shows the difference, then applies all or none."""
    content = read_bytes(file)
    wanted, client = _read(content, str(file)), connect()
    try:
        with working("Comparing"):
            difference = client.apply(wanted, dry_run=True, prune=prune)
    except SpliceError as error:
        raise _located(error, content, str(file)) from None
    warn(difference.warnings)
    asks = bool(difference.edits) and not (yes or dry_run) and sys.stdin.isatty()
    if asks or not as_json:
        _show(difference, to_stderr=as_json)
    if asks:
        typer.confirm("Apply this?", abort=True, err=True)
    if difference.edits and not dry_run:
        with working("Applying"):
            difference = client.apply(wanted, prune=prune, expect=difference.digest)
    emit(difference, as_json, _sum_up)
    if dry_run and difference.edits:
        raise typer.Exit(DIFFERS)


def _read(content: bytes, source: str) -> Declaration:
    import msgspec

    from splice.declaration import Declaration, ProjectQuota
    from splice.model.settings import parse_settings

    class Quota(msgspec.Struct, forbid_unknown_fields=True):
        project: str | int
        limits: dict[str, int | str]

        def __post_init__(self) -> None:
            try:
                self.declared()
            except Invalid as error:
                raise ValueError(str(error).rstrip(".")) from None

        def declared(self) -> ProjectQuota:
            limits = {name.removeprefix("resources:"): limit for name, limit in self.limits.items()}
            if len(limits) < len(self.limits):
                raise Invalid("A class is given twice, with and without resources:. Keep one.")
            return ProjectQuota(str(self.project), {name: parse_limit(name, n) for name, n in limits.items()})

    class File(Declaration, frozen=True):
        quota: list[Quota] | None = None  # type: ignore[assignment]

    given = parse_settings(content, File, source)
    if given == File():
        raise Invalid(f"{source} declares nothing. Add a [[profile]], [[function]], [[flavor]] or [[quota]].")
    quotas = None if given.quota is None else [each.declared() for each in given.quota]
    return Declaration(given.function, given.profile, given.flavor, quotas)


def _located(error: SpliceError, content: bytes, source: str) -> SpliceError:
    """The server's refusal, with each problem preceded by the line on which its object begins."""
    import tomllib

    from splice.model.settings import at_line

    text = content.decode("utf-8-sig")
    positions = {
        f"{kind} {item.get('name', item.get('project'))}: ": (kind, index)
        for kind, items in tomllib.loads(text).items()
        for index, item in enumerate(items)
    }

    @cache
    def format_line_number(kind: str, index: int) -> str:
        return at_line(text, lambda document: len(document.get(kind, ())) > index)

    def add_location(problem: str) -> str:
        position = next((position for prefix, position in positions.items() if problem.startswith(prefix)), None)
        return f"{source}{format_line_number(*position)}: {problem}" if position else problem

    problems = str(error).split("\n")
    located = [*map(add_location, problems[:_MAX_LOCATED_PROBLEMS]), *problems[_MAX_LOCATED_PROBLEMS:]]
    return error.reworded("\n".join(located))


def _show(difference: Difference, to_stderr: bool) -> None:
    for edit in difference.edits:
        sign, colour = _SIGNS[edit.action]
        lines = [(f"{sign} {edit.kind} {edit.name}", colour)]
        lines += [(f"    - {line}", "red") for line in edit.removed] + [
            (f"    + {line}", "green") for line in edit.added
        ]
        for line, colour in lines:
            typer.secho(plain(line), fg=colour, err=to_stderr)


def _sum_up(difference: Difference) -> None:
    counts = Counter(edit.action for edit in difference.edits)
    done = [f"{counts[each]} {each}d" if difference.applied else f"{counts[each]} to {each}" for each in counts]
    print(f"{'Applied' if difference.applied else 'Not applied' if done else 'Nothing to do'}: ", end="")
    print(", ".join([*done, f"{difference.unchanged} unchanged."]))
