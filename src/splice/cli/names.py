"""Arguments that name something on the server, which the shell completes."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from splice.cli.output import connect
from splice.model.errors import SpliceError

if TYPE_CHECKING:
    from splice.client import Client


def rejoin_words() -> None:
    """Bash makes a word of each colon, and completes only what follows the last. A device's name has two."""
    if os.environ.get("_SPLICE_COMPLETE") == "complete_bash":
        words = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
        *before, last = re.sub(r"\n:(\n(?=.))?", ":", "\n".join(words)).split("\n")
        head, colon, rest = last.rpartition(":")
        os.environ.update(COMP_WORDS="\n".join([*before, rest]), COMP_CWORD=str(len(before)), _SPLICE_HEAD=head + colon)


def _completing(listing: Callable[[Client, str], Iterable[str]]) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        typed = (head := os.environ.get("_SPLICE_HEAD", "")) + incomplete
        with suppress(SpliceError):  # a shell has nowhere to show it
            names = listing(connect(), typed)
            return [name.removeprefix(head) for name in names if name.startswith(typed) and name.isprintable()]
        return []

    return complete


def _devices(client: Client, incomplete: str) -> Iterable[str]:
    """A fleet has too many to list, so the host is completed first."""
    if "_" in incomplete:
        with suppress(SpliceError):
            return [each.name for each in client.devices(incomplete.rpartition("_")[0])]
    hosts = [each.name for each in client.hosts() if each.name.startswith(incomplete)]
    return [f"{name}_" for name in hosts] if hosts[1:] else [d.name for name in hosts for d in client.devices(name)]


def of(kind: str, field: str = "name") -> Callable[[str], list[str]]:
    """For `autocompletion`. `kind` is the client's method that lists them."""
    return _completing(lambda client, _: [getattr(each, field) for each in getattr(client, kind)()])


devices = _completing(_devices)
explainable = _completing(lambda client, _: [f.name for f in client.flavors()] + [p.name for p in client.profiles()])

Host = Annotated[str, Argument(help="Its name, short or full, or its uuid.", autocompletion=of("hosts"))]
Device = Annotated[
    str, Argument(help="HOST_ADDRESS as `splice device list` shows it, or a uuid.", autocompletion=devices)
]
Profile = Annotated[str, Argument(help="A profile's name or uuid.", autocompletion=of("profiles"))]
Function = Annotated[str, Argument(help="Its name or its class.", autocompletion=of("functions"))]
Flavor = Annotated[str, Argument(autocompletion=of("flavors"))]
Instance = Annotated[str, Argument(help="Its name or uuid.", autocompletion=of("instances"))]
Port = Annotated[str, Argument(help="Its name or uuid.", autocompletion=of("ports"))]
Request = Annotated[str, Argument(help="Its uuid, or the first few digits.", autocompletion=of("requests", "uuid"))]
Token = Annotated[str, Argument(autocompletion=of("tokens"))]
