"""Tables for people and JSON for scripts."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from splice.model.errors import Invalid
from splice.model.text import printable

if TYPE_CHECKING:
    from splice.client import Client

DIFFERS = 3  # the exit status of a comparison that found something; refusals have theirs in `model.errors`
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before an NVMe drive is erased.")]


def connect() -> Client:
    from splice.client import Client

    return Client()


def read_bytes(file: Path) -> bytes:
    """`-` is standard input."""
    try:
        return sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise Invalid(f"Cannot read {file}: {error.strerror}.") from None


def read_text(file: Path) -> str:
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Invalid(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def working(what: str) -> Iterator[None]:
    """On a terminal, once the work has taken half a second, show that it goes on and for how long it has."""
    over = threading.Event()

    def show() -> None:
        if sys.stderr.isatty() and not over.wait(0.5):
            from rich.console import Console
            from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

            columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
            with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
                progress.add_task(plain(what), total=None)
                over.wait()

    (thread := threading.Thread(target=show)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def emit[T](value: T, as_json: bool, show: Callable[[T], object]) -> None:
    if as_json:
        import msgspec

        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")  # UTF-8 in any locale
    else:
        show(value)


def done(message: str, as_json: bool, **facts: object) -> None:
    emit(facts, as_json, lambda _: print(message))


def note(message: str) -> None:
    print(plain(message), file=sys.stderr)


def confirm_erase(drive_names: Sequence[str], yes: bool) -> None:
    """Name the drives that a command is about to erase. On a terminal, abort unless the user agrees or gave `yes`."""
    if drive_names:
        note(f"This erases all data on the NVMe drive{'s' * (len(drive_names) > 1)} {', '.join(drive_names)}.")
        if not yes and sys.stdin.isatty():
            typer.confirm("Erase?", abort=True, err=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        note(f"Warning: {warning}")


def plain(value: object) -> str:
    return "-" if value is None or value == "" else printable(str(value))


def table[T](items: Iterable[T], columns: Mapping[str, Callable[[T], Any]], empty: str) -> None:
    """One line for each item however wide, so that ids can be copied and the output can be piped."""
    if rows := [[plain(cell(item)) for cell in columns.values()] for item in items]:
        _align([list(columns), *rows])
    else:
        note(empty)


def listing[T](items: Sequence[T], as_json: bool, columns: Mapping[str, Callable[[T], Any]], empty: str) -> None:
    emit(items, as_json, lambda _: table(items, columns, empty))


def fields(**values: object) -> None:
    _align([[f"{name.replace('_', ' ')}:", plain(value)] for name, value in values.items() if value is not None])


def _align(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows))
