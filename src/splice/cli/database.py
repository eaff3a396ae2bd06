"""splice database"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from splice.cli.output import Json, done, working
from splice.model.errors import Invalid
lazy from splice.server import database_target, restoring
lazy from splice.server.config import Config, load
lazy from splice.store.backup import back_up, check_output_file

app = typer.Typer(help="Back up and restore the server's state. Takes the server's own settings.", no_args_is_help=True)

State = Annotated[str | None, Option(metavar="DIR", help="The server's state folder.")]
Url = Annotated[str | None, Option(metavar="URL", help="[default: SQLite in the state folder]")]
Settings = Annotated[Path | None, Option(metavar="FILE", help="The server's settings.")]


@app.command()
def backup(
    file: Annotated[Path, Argument(help="A new file.")],
    state: State = None,
    database: Url = None,
    config: Settings = None,
    as_json: Json = False,
) -> None:
    """Copy the whole state into one file. Servers may be running."""
    check_output_file(file)
    with _load_config(config, state, database) as settings:
        source = database_target.format_target(settings.database_url)
        with working(f"Backing up {source}"):
            count = back_up(settings.database_url, file)
    done(f"Backed up {count} records of {source} to {file}.", as_json, records=count, file=str(file), database=source)


@app.command()
def restore(
    file: Annotated[Path, Argument(help="A backup, or a stopped server's splice.db.")],
    replace: Annotated[bool, Option("--replace", help="Lose the state that the database holds.")] = False,
    state: State = None,
    database: Url = None,
    config: Settings = None,
    as_json: Json = False,
) -> None:
    """Fill a database of any kind from a backup."""
    with _load_config(config, state, database) as settings:
        target = database_target.format_target(settings.database_url)
        is_new = not database_target.has_schema(settings.database_url)
        # The server's own file cannot mistype its database, which may have been lost with its machine.
        is_named_by_file = not (state or database) and (settings.state or settings.database)
        if replace and is_new and not is_named_by_file:
            database_target.check_replaceable(settings)
        if not settings.database:
            settings.folder.mkdir(parents=True, exist_ok=True)
        with working(f"Restoring into {target}"):
            count = restoring.restore(file, settings.database_url, replace)
    message = f"Restored {count} records from {file} into {target}."
    if is_new:
        message += " That database is new: start the server with the same options to use it."
    done(message, as_json, records=count, file=str(file), database=target, created=is_new)


@contextmanager
def _load_config(file: Path | None, state: str | None, database: str | None) -> Iterator[Config]:
    config = load(file, {"state": state, "database": database})
    os.umask(0o077)
    try:
        database_target.check_target(config)
        yield config
    except OSError as error:
        raise Invalid(f"Cannot use {error.filename}: {error.strerror}.") from None
