"""splice explain"""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from splice.cli import names
from splice.cli.output import Json, connect, emit, listing, plain, table
from splice.model.errors import Invalid, NoFit, NotFound, OverQuota

if TYPE_CHECKING:
    from splice.client import Client
    from splice.explanation import Explanation, Miss

app = typer.Typer()
_WHAT = "A flavor, a profile, a candidates query, or the id (req-...) of one that found nothing."


@app.command()
def explain(
    what: Annotated[str | None, Argument(help=_WHAT, autocompletion=names.explainable)] = None,
    flavor: Annotated[
        str | None, Option(metavar="NAME", help="Where a name could mean either.", autocompletion=names.of("flavors"))
    ] = None,
    profile: Annotated[
        str | None, Option(metavar="NAME", help="The same.", autocompletion=names.of("profiles"))
    ] = None,
    query: Annotated[
        str | None, Option(metavar="QUERY", help="Such as resources=VCPU:4&required=HW_CPU_X86_AVX.")
    ] = None,
    request_id: Annotated[
        str | None, Option("--request-id", "--request", metavar="ID", help="Nova's, or Splice's.")
    ] = None,
    recent: Annotated[bool, Option("--recent", help="List the newest queries that found nothing.")] = False,
    host: Annotated[str | None, Option(help="Look only at this host.", autocompletion=names.of("hosts"))] = None,
    project: Annotated[str | None, Option(help="Whose quota applies. [default: your own]")] = None,
    as_json: Json = False,
) -> None:
    """Say where something fits, why not elsewhere, and what would change that."""
    given = {"what": what, "flavor": flavor, "profile": profile, "query": query, "request": request_id}
    chosen = [(kind, value) for kind, value in given.items() if value is not None]
    if len(chosen) + recent != 1:
        raise Invalid("Give one flavor, profile, query or request id, or --recent.")
    client = connect()
    if recent:
        columns: dict[str, Any] = {
            "TIME (UTC)": lambda d: f"{d.at:%Y-%m-%d %H:%M:%S}",
            "REQUEST": lambda d: d.global_request_id or d.request_id,
            "WHAT": lambda d: d.refusal or d.query,
        }
        return listing(client.disappointments(), as_json, columns, "None in the last day.")
    kind, name = chosen[0]
    kind = _kind(client, name) if kind == "what" else kind
    if project and kind in ("query", "request"):
        raise Invalid("--project goes with a flavor or a profile. A query has no project.")
    found: Explanation = getattr(client, f"explain_{kind}")(name, host, *([project] if project else []))
    emit(found, as_json, _show)
    if not found.fits:
        raise typer.Exit(
            (OverQuota if found.over_quota and (found.fitting or not found.looked_at) else NoFit).exit_code
        )
    return None


def _kind(client: Client, name: str) -> str:
    if name.lstrip().startswith(("resources:", "trait:")):
        raise Invalid("Give a profile with those groups, or a query as Placement spells it, such as resources=PGPU:1.")
    if "=" in name:
        return "query"
    kinds, hints = [], []
    for kind in ("flavor", "profile"):
        try:
            getattr(client, kind)(name)
            kinds.append(kind)
        except NotFound as error:
            hints.append(str(error))
    if len(kinds) > 1:
        raise Invalid(f"{name} is both a flavor and a profile. Use --flavor or --profile.")
    if not (kinds or name.strip().lower().startswith("req-")):
        raise NotFound(" ".join(hints))
    return kinds[0] if kinds else "request"


def _show(found: Explanation) -> None:
    print(*map(plain, found.text.split("\n")), sep="\n")
    for fix in found.fixes:
        if any(each.name for each in fix.ending):
            print(plain(f"On {fix.host} that is: {', '.join(each.name or 'others' for each in fix.ending)}."))
    if found.misses and not found.fitting:
        print()
        columns: dict[str, Any] = {
            "NEAREST": lambda miss: miss.host,
            "CAN GIVE": lambda miss: _amounts(miss.free),
            "HELD BY": _holders,
        }
        table(found.misses, columns, "")


def _amounts(amounts: dict[str, int]) -> str:
    return ", ".join(f"{amount} {name}" for name, amount in amounts.items())


def _holders(miss: Miss) -> str:
    shown = [each.name or "others" for each in miss.holders]
    return ", ".join(shown if len(shown) < 4 else [*shown[:2], "and more (see --json)"])
