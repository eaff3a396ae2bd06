"""splice profile"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from splice.cli import names
from splice.cli.output import Json, connect, done, emit, fields, listing, warn
from splice.model.errors import Invalid
lazy from splice.cli.openstack_output import build_mapping

if TYPE_CHECKING:
    from splice.protocol import ProfileView

app = typer.Typer(help="Name a set of accelerators that can be asked for.", no_args_is_help=True)
_GROUP = (
    "Keys and values of one group, such as resources:PGPU=1,trait:CUSTOM_GPU_NVIDIA=required. Or all groups as JSON."
)


@app.command()
def create(
    name: str,
    groups: Annotated[list[str] | None, Argument(metavar="GROUP...", help=_GROUP)] = None,
    group: Annotated[list[str] | None, Option("--group", "-g", help="The same, as an option.")] = None,
    description: str | None = None,
    as_json: Json = False,
) -> None:
    """Create a profile."""
    parsed = [each for text in (*(groups or ()), *(group or ())) for each in parse_groups(text)]
    profile = connect().create_profile(name, parsed, description)
    warn(profile.warnings)
    emit(profile, as_json, show_profile)


@app.command("list")
def list_profiles(as_json: Json = False) -> None:
    """List the profiles."""
    columns: dict[str, Any] = {"NAME": lambda p: p.name, "GROUPS": lambda p: spelt(p.groups)}
    listing(connect().profiles(), as_json, columns, "No profiles. See `splice profile create`.")


@app.command()
def show(name: names.Profile, as_json: Json = False) -> None:
    """Show a profile."""
    emit(connect().profile(name), as_json, show_profile)


@app.command()
def delete(name: names.Profile, as_json: Json = False) -> None:
    """Delete a profile that nothing uses."""
    connect().delete_profile(name)
    done(f"Deleted profile {name}.", as_json, deleted=name)


def show_profile(profile: ProfileView) -> None:
    groups = {f"group_{number}": spelt([group]) for number, group in enumerate(profile.groups)}
    fields(name=profile.name, uuid=profile.uuid, description=profile.description, **groups)


def spelt(groups: Iterable[Mapping[str, str]]) -> str:
    return " ".join(",".join(f"{key}={value}" for key, value in group.items()) for group in groups)


def parse_groups(text: str) -> list[dict[str, Any]]:
    if text.lstrip().startswith(("[", "{")):
        try:
            given = json.loads(text, object_pairs_hook=build_mapping)
        except (ValueError, RecursionError) as error:
            raise Invalid(f"The groups are not valid JSON: {error}.") from None
        groups = given if isinstance(given, list) else [given]
        if not all(isinstance(group, dict) for group in groups):
            raise Invalid('In JSON each group is an object, such as {"resources:PGPU": "1"}.')
        return groups
    group: dict[str, str] = {}
    for item in re.findall(r"[^,\s]+", re.sub(r"\s*([=:])\s*", r"\1", text)):
        key, equals, value = item.partition("=")
        if not equals:
            raise Invalid(f"{item!r} has no value. Write KEY=VALUE, such as resources:PGPU=1.")
        if key in group:
            raise Invalid(f"{key} is given twice in one group. Separate groups are separate arguments.")
        group[key] = value
    return [group]
