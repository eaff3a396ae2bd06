"""Which database a server uses, so that a backup or a restore does not succeed on another one."""

from contextlib import closing
from pathlib import Path

import msgspec

from splice.model.errors import Invalid
from splice.server.admin import write_whole
from splice.server.config import Config
from splice.store import backup
from splice.store.connection import parse, public, sqlite_url
from splice.store.database import Database
from splice.transport import LocalServer, local_server_file

_OPTIONS = "the server's --config, --state or --database"


def format_target(url: str) -> str:
    """Return the path of an SQLite file, or the URL of each node without its password."""
    return str(backup.get_sqlite_file(url) or ",".join(sorted(public(node) for _, node in parse(url))))


def record_target(config: Config) -> None:
    """Note in the state directory which database its server uses. The command line that names it is stored nowhere."""
    is_default = format_target(config.database_url) == _get_default_target(config.folder)
    target = "splice.db" if is_default else format_target(config.database_url)  # so that the directory can be moved
    write_whole(config.folder / "database-name", f"{target}\n".encode())


def check_target(config: Config) -> None:
    """Refuse a database that `config` only implies, unless it is the one that the server uses."""
    if config.database:
        return
    target, state_directory = format_target(config.database_url), config.folder
    if not config.state and local_server_file().exists():
        local_server = msgspec.json.decode(local_server_file().read_bytes(), type=LocalServer)
        state_directory = Path(local_server.token_file).parent
    used_target = _read_used_target(state_directory)
    if used_target and used_target != target:
        raise Invalid(
            f"The server with the state directory {state_directory} uses the database {used_target}, not {target}. "
            "Give its --config, or name the database with --database."
        )
    if not used_target and not config.state:
        raise Invalid(
            f"No server uses {target}, which is this user's default. Give {_OPTIONS}. "
            f"To use the default all the same, give --state {config.folder}."
        )


def check_replaceable(config: Config) -> None:
    """Refuse --replace of a database without a schema, unless its server has lost it: an option is mistyped."""
    target = format_target(config.database_url)
    if _read_used_target(config.folder) != target:
        raise Invalid(
            f"No server uses {target}: it holds no state to replace. Check {_OPTIONS}. "
            "To fill a new database, leave out --replace."
        )


def has_schema(url: str) -> bool:
    if (file := backup.get_sqlite_file(url)) and not file.exists():  # opening it would create it
        return False
    with closing(Database(url, migrate=False, patient=True)) as database:
        return database.version() is not None


def _get_default_target(state_directory: Path) -> str:
    return format_target(sqlite_url(state_directory / "splice.db"))


def _read_used_target(state_directory: Path) -> str | None:
    """Return the database of the last server that started in `state_directory`, or None if none has."""
    if (record := state_directory / "database-name").exists():
        if (target := record.read_text().strip()) != "splice.db":
            return target
    elif not (state_directory / "admin-token").exists():  # all that the first release left
        return None
    return _get_default_target(state_directory)
