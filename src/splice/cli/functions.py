"""splice function, and splice bitstream"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from splice.cli import names
from splice.cli.output import Json, connect, done, emit, fields, listing, warn, working
from splice.cli.profiles import parse_groups, spelt
from splice.model.errors import Invalid

if TYPE_CHECKING:
    from splice.protocol import BitstreamView, FunctionView

functions = typer.Typer(help="Name what a guest wants done, whichever device does it.", no_args_is_help=True)
bitstreams = typer.Typer(help="Keep the files that FPGA regions are programmed with.", no_args_is_help=True)
_GROUPS = "As in a profile: one group of several classes, or groups of one class each, the best first."
_BITSTREAM = "An id from `splice bitstream list`, or a file to upload. Give one for each kind of region."
Id = Annotated[str, Argument(metavar="ID", autocompletion=names.of("bitstreams", "id"))]


@functions.command()
def create(
    name: str,
    groups: Annotated[list[str] | None, Argument(metavar="[GROUP]...", help=_GROUPS)] = None,
    group: Annotated[list[str] | None, Option("--group", "-g", help="The same, as an option.")] = None,
    bitstream: Annotated[list[str] | None, Option("--bitstream", "-b", help=_BITSTREAM)] = None,
    description: str | None = None,
    replace: Annotated[bool, Option("--replace", help="Take the place of the function of this name.")] = False,
    as_json: Json = False,
) -> None:
    """Declare a function, which profiles and flavors ask for as resources:CUSTOM_NAME=1."""
    parsed = [each for text in (*(groups or ()), *(group or ())) for each in parse_groups(text)]
    ids = [_upload(Path(each)).id if "/" in each or Path(each).is_file() else each for each in bitstream or ()]
    function = connect().create_function(name, parsed, ids, description, replace)
    warn(function.warnings)
    emit(function, as_json, _show_function)


@functions.command("list")
def list_functions(as_json: Json = False) -> None:
    """List the functions."""
    columns: dict[str, Any] = {
        "NAME": lambda f: f.name,
        "CLASS": lambda f: f.resource_class,
        "DEVICES": lambda f: f.devices,
        "DESCRIPTION": lambda f: f.description,
    }
    listing(connect().functions(), as_json, columns, "None. See `splice function create`.")


@functions.command("show")
def show_function(name: names.Function, as_json: Json = False) -> None:
    """Show a function."""
    emit(connect().function(name), as_json, _show_function)


@functions.command("delete")
def delete_function(name: names.Function, as_json: Json = False) -> None:
    """Delete a function that nothing uses."""
    connect().delete_function(name)
    done(f"Deleted function {name}.", as_json, deleted=name)


@bitstreams.command()
def upload(
    file: Annotated[Path, Argument(help="An Intel .gbs or a Xilinx .xclbin file.")],
    name: Annotated[str, Option("--id", help="For accel:bitstream_id. By default the file's name.")] = "",
    sha256: Annotated[str, Option(help="The checksum that its maker published.")] = "",
    function_id: Annotated[str, Option(help="For accel:function_id. By default the id in the file.")] = "",
    function_name: Annotated[str, Option(help="For accel:function_name. By default the name in the file.")] = "",
    as_json: Json = False,
) -> None:
    """Add a bitstream to the store."""
    emit(_upload(file, name, sha256.strip(), function_id, function_name), as_json, _show_bitstream)


@bitstreams.command("list")
def list_bitstreams(as_json: Json = False) -> None:
    """List the bitstreams, with how many regions each fits and is loaded in."""
    columns: dict[str, Any] = {
        "ID": lambda b: b.id,
        "SOURCE": lambda b: b.source,
        "FUNCTION": lambda b: b.function_name or b.function_id,
        "INTERFACE": lambda b: ", ".join(b.interfaces),
        "FITS": lambda b: b.fits,
        "LOADED": lambda b: b.loaded,
    }
    listing(connect().bitstreams(), as_json, columns, "None. See `splice bitstream upload`.")


@bitstreams.command("show")
def show_bitstream(name: Id, as_json: Json = False) -> None:
    """Show a bitstream."""
    emit(connect().bitstream(name), as_json, _show_bitstream)


@bitstreams.command()
def load(name: Id, device: names.Device, as_json: Json = False) -> None:
    """Program a free device now, so that a later bind need not wait."""
    with working("Programming"):
        programmed = connect().program(device, name)
    emit(programmed, as_json, lambda found: print(f"{found.name} has bitstream {name}."))


@bitstreams.command("delete")
def delete_bitstream(name: Id, as_json: Json = False) -> None:
    """Delete a bitstream that no function or holder needs."""
    connect().delete_bitstream(name)
    done(f"Deleted bitstream {name}.", as_json, deleted=name)


def _upload(file: Path, name: str = "", *labels: str) -> BitstreamView:
    try:
        with file.expanduser().open("rb") as content, working("Uploading"):
            return connect().upload_bitstream(name or re.sub(r"[^A-Za-z0-9_.-]+", "_", file.name), content, *labels)
    except OSError as error:
        raise Invalid(f"Cannot read {file}: {error.strerror or 'it is not a regular file'}.") from None


def _show_function(function: FunctionView) -> None:
    groups = {f"choice_{number}": spelt([group]) for number, group in enumerate(function.groups, 1)}
    about = {"description": function.description, "devices": function.devices}
    fields(name=function.name, ask_for=f"resources:{function.resource_class}=1", **about, **groups)


def _show_bitstream(each: BitstreamView) -> None:
    fields(
        id=each.id, source=each.source, bytes=each.size, sha256=each.sha256, interface=", ".join(each.interfaces),
        function_id=each.function_id, function_name=each.function_name, fits=each.fits, loaded=each.loaded,
    )  # fmt: skip
