"""The `splice` command. Commands import what they need when they run, so that `--help` stays quick."""

import io
import re
import sys
from importlib import import_module
from typing import Annotated

import typer

from splice.cli import names
from splice.cli.output import plain
from splice.model.errors import Invalid, SpliceError

_COMMANDS = ("demo", "serve", "machine", "apply", "explain", "history", "openstack")  # modules
_GROUPS = {
    "profile": "profiles:app",
    "function": "functions:functions",
    "bitstream": "functions:bitstreams",
    "request": "requests:app",
    "flavor": "flavors:flavors",
    "instance": "instances:app",
    "port": "flavors:ports",
    "host": "fleet:hosts",
    "device": "fleet:devices",
    "quota": "quotas:app",
    "token": "tokens:app",
    "database": "database:app",
}
_EXITS = """Exit status: 0 done, 1 invalid input, 2 wrong usage, 3 differences found, 4 not found, 5 conflict or failed
operation, 6 no host fits, 7 over quota, 8 unreachable or not done in time, 9 not allowed."""


def build(only: str | None = None) -> typer.Typer:
    """With `only`, the name of a group, the others are left out, which spares each command some milliseconds."""
    app = typer.Typer(
        epilog=_EXITS,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_top)
    parts = [(None, f"{module}:app") for module in _COMMANDS] + list(_GROUPS.items())
    for name, place in [(only, _GROUPS[only])] if only in _GROUPS else parts:
        module, _, attribute = place.partition(":")
        part: typer.Typer = getattr(import_module(f"{__name__}.{module}"), attribute)
        for command in part.registered_commands:  # or else the list of commands would cut it off
            command.short_help = _first_sentence(command.help or command.callback.__doc__)
        app.add_typer(part, name=name, short_help=_first_sentence(part.info.help) if name else None)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if any(re.search("[\ud800-\udfff]", argument) for argument in sys.argv):
            raise Invalid("An argument is not valid text in this terminal's encoding. Use UTF-8.")
        names.rejoin_words()
        build(*sys.argv[1:2])(prog_name="splice")
    except SpliceError as error:
        print(*(line and plain(line) for line in str(error).split("\n")), sep="\n", file=sys.stderr)
        sys.exit(error.exit_code)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("splice", version("splice"))
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Give virtual machines the accelerators that they ask for by name."""


def _first_sentence(text: str | None) -> str:
    return re.split(r"(?<=\.)\s", text or "")[0]
