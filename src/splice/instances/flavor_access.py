"""Who may see a flavor, and which projects' instances may have it."""

from splice.devices.tokens import Caller
from splice.instances.records import Flavor
from splice.instances.state import GuestState
from splice.model.errors import Forbidden, NotFound, suggestion


def is_visible(flavor: Flavor, caller: Caller) -> bool:
    return caller.admin or (not flavor.disabled and (flavor.projects is None or caller.project in flavor.projects))


def list_visible(state: GuestState, caller: Caller) -> list[Flavor]:
    return [flavor for flavor in state.flavors.all() if is_visible(flavor, caller)]


def get_visible(state: GuestState, name: str, caller: Caller) -> Flavor:
    """A flavor that `caller` may not see is reported like one that does not exist, and is never suggested."""
    if (flavor := state.flavors.get(name)) and is_visible(flavor, caller):
        return flavor
    hint = suggestion(name, (flavor.name for flavor in list_visible(state, caller)))
    raise NotFound(f"There is no flavor {name}.{hint or ' `splice flavor list` shows them.'}")


def get_usable(state: GuestState, name: str, project: str, caller: Caller) -> Flavor:
    """Return the flavor for an instance of `project`. The restrictions hold for admins too."""
    flavor = get_visible(state, name, caller)
    if flavor.disabled:
        raise Forbidden(f"Flavor {name} is disabled. Choose another, or declare it without `disabled`.")
    if flavor.projects is not None and project not in flavor.projects:
        raise Forbidden(
            f"Flavor {name} is private, and project {project} is not among its `projects`. "
            "Choose another flavor, or declare this one with that project."
        )
    return flavor
