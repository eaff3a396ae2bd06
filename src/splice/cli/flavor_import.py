"""splice flavor import: from a file of Nova's flavors to Splice's, all or none."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from splice.cli import nova_flavors, pci_aliases
from splice.cli.openstack_output import Record
from splice.cli.output import warn
from splice.client import Client
from splice.declaration import Declaration
from splice.hosting import FlavorSpec, FlavorView
from splice.instances.descriptive_keys import PCI_ALIAS
from splice.model.errors import Conflict
from splice.model.problems import Problems
from splice.model.text import printable


def import_flavors(
    client: Client,
    records: Sequence[Record],
    aliases: Mapping[str, set[pci_aliases.Alias]],
    unset_keys: Collection[str],
    projects: Sequence[str] | None,
) -> list[FlavorView]:
    """With `projects`, every flavor is private to them. Raises one error that lists every problem."""
    problems, specs, warnings = Problems(), list[FlavorSpec](), list[str]()
    list_devices = cache(client.devices)
    for number, record in enumerate(records, 1):
        prefix = f"flavor {printable(nova_flavors.get_name(record) or f'number {number}')}: "
        with problems.collect(prefix):
            spec, flavor_warnings = nova_flavors.convert_flavor(record, unset_keys)
            warnings += [prefix + warning for warning in flavor_warnings]
            # If an alias fails, the server still checks the other keys, in a dry run.
            properties = {key: value for key, value in spec.properties.items() if key != PCI_ALIAS}
            specs.append(replace(spec, properties=properties, projects=tuple(projects) if projects else spec.projects))
            translated = pci_aliases.translate_aliases(spec.properties, aliases, list_devices)
            specs[-1] = replace(specs[-1], properties=translated)
    if any(map(nova_flavors.omits_disabled_field, records)):
        warnings.append("The file does not say which flavors are disabled, so none is. `openstack flavor show` does.")
    if len(records) == 1 and not problems:
        flavor = _create_flavor(client, specs[0])
        warn([*warnings, *flavor.warnings])
        return [flavor]
    declaration = Declaration(flavor=specs)
    with problems.collect():
        difference = client.apply(declaration, dry_run=True)
        for name in (edit.name for edit in difference.edits if edit.action == "change"):
            with problems.collect():
                raise Conflict(f"flavor {name}: it exists with other values. Delete it, or leave it out of the file.")
    problems.raise_all()
    client.apply(declaration, expect=difference.digest)
    warn([*warnings, *difference.warnings])
    names = {spec.name for spec in specs}
    return [flavor for flavor in client.flavors() if flavor.name in names]


def _create_flavor(client: Client, spec: FlavorSpec) -> FlavorView:
    return client.create_flavor(
        spec.name,
        spec.vcpus,
        spec.ram,
        spec.disk,
        spec.properties,
        description=spec.description,
        projects=spec.projects,
        disabled=spec.disabled,
    )
