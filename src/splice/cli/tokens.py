"""splice token"""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

import typer
from typer import Option

from splice.cli import names
from splice.cli.output import Json, connect, done, emit, fields, listing, note
from splice.model.errors import Invalid, NotFound

app = typer.Typer(help="Let people and hosts in.", no_args_is_help=True)
_ROLES = "admin, manager, member, reader, service, monitor, or enrol for new hosts. May be repeated. [default: member]"


@app.command()
def create(
    name: str,
    role: Annotated[list[str] | None, Option(help=_ROLES)] = None,
    project: str = "default",
    expires: Annotated[str, Option(help="How long it lasts: 90s, 30m, 12h, 7d or never.")] = "90d",
    as_json: Json = False,
) -> None:
    """Create a token and print it. It cannot be shown again."""
    roles: Any = role or ["member"]  # the server says which are unknown
    token = connect().create_token(name, roles, project, _seconds(expires))
    note(f"Token {name} has the roles {', '.join(token.roles)} in project {project}. Expires: {_expiry(token)}.")
    note("It is shown only this once.")
    emit(token, as_json, lambda token: print(token.secret))


@app.command("list")
def list_tokens(as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    columns: dict[str, Any] = {
        "NAME": lambda t: t.name,
        "PROJECT": lambda t: t.project,
        "ROLES": lambda t: ",".join(t.roles),
        "EXPIRES": _expiry,
    }
    listing(connect().tokens(), as_json, columns, "No tokens.")


@app.command()
def show(name: names.Token, as_json: Json = False) -> None:
    """Show a token, without its secret."""
    if not (token := next((each for each in connect().tokens() if each.name == name), None)):
        raise NotFound(f"There is no token {name}. `splice token list` shows them.")
    emit(token, as_json, lambda t: fields(name=name, project=t.project, roles=",".join(t.roles), expires=_expiry(t)))


@app.command()
def delete(name: names.Token, as_json: Json = False) -> None:
    """Revoke a token at once, by its name or its secret."""
    connect().delete_token(name)
    name = re.sub(r"^(splice_[\w-]{4})[\w-]{39}$", r"\1...", name)
    done(f"Deleted token {name}.", as_json, deleted=name)


def _seconds(span: str) -> int | None:
    if match := re.fullmatch(r"([1-9][0-9]{0,8}) *([smhd])|never", span.strip().lower()):
        return int(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]] if match[1] else None
    raise Invalid(f"--expires: {span!r} is not a length of time. Give one such as 30m, 12h or 7d, or never.")


def _expiry(token: Any) -> str:
    when = token.expires_at
    return f"{when:%Y-%m-%d %H:%M} UTC{' (expired)' * (when < datetime.now(UTC))}" if when else "never"
