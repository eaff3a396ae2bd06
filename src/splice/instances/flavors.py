"""Creating and deleting flavors."""

from splice.devices import profiles
from splice.hosting import MAX_FLAVOR_SIZE, FlavorSpec
from splice.instances import specs
from splice.instances.records import Flavor
from splice.instances.state import GuestState
from splice.instances.translation import translate
from splice.model import sizes
from splice.model.errors import Conflict, Invalid
from splice.model.problems import Problems


def create(tx: GuestState, spec: FlavorSpec) -> Flavor:
    flavor = _build_flavor(tx, spec)
    wanted = [want.group.resources for want in translate(flavor, tx).wants]
    profiles.check_legal(tx, [{f"resources:{name}": str(n) for name, n in each.items()} for each in wanted])
    if tx.flavors.get(spec.name):
        raise Conflict(f"There is already a flavor {spec.name}. Choose another name, or delete that one.")
    return tx.flavors.put(flavor)


def _build_flavor(state: GuestState, spec: FlavorSpec) -> Flavor:
    """Check each field by itself, and report every one that is invalid."""
    problems = Problems()
    with problems.collect("ram: "):
        ram = _parse_size_field(spec.ram, "MB", minimum=1)
    with problems.collect("disk: "):
        disk = _parse_size_field(spec.disk, "GB", minimum=0)
    with problems.collect():
        properties = specs.clean(spec.properties, state.classes.names(), state.traits.names())
    profile_name = None
    for key, value in spec.properties.items():
        if specs.normalize_key(key) == specs.PROFILE:
            with problems.collect():
                profile_name = state.profile(str(value).strip()).name
    problems.raise_all()
    if profile_name:
        properties[specs.PROFILE] = profile_name
    projects = None if spec.projects is None else tuple(sorted({project.strip() for project in spec.projects}))
    return Flavor(spec.name, spec.vcpus, ram, disk, properties, spec.description or None, projects, spec.disabled)


def _parse_size_field(user_input: int | str, unit: sizes.Unit, minimum: int) -> int:
    size = sizes.parse_size(user_input, unit)
    if not minimum <= size <= MAX_FLAVOR_SIZE:
        raise Invalid(f"{size} {unit} is out of range. Give {minimum} to {MAX_FLAVOR_SIZE} {unit}.")
    return size


def delete(tx: GuestState, name: str) -> None:
    """Instances keep their own copy."""
    tx.flavors.drop(tx.flavor(name))
