"""The file in which a domain's UEFI variables are stored."""

from xml.etree.ElementTree import Element

from splice.domain_resources import list_resources


def list_paths(domain: Element) -> list[str]:
    """Return the NVRAM paths that the XML of `domain` names."""
    return [each.name for each in list_resources(domain) if each.kind == "nvram" and each.name.startswith("/")]


def has_implicit_path(domain: Element) -> bool:
    """Return whether `domain` has UEFI variables in a file that libvirt names and its XML does not.

    Before 9.2, libvirt leaves the path out of a definition with firmware='efi' even after the domain has run.
    """
    is_uefi = domain.find("os[@firmware='efi']") is not None or domain.find("os/loader[@type='pflash']") is not None
    is_stateless = domain.find("os/loader[@stateless='yes']") is not None
    has_source = bool(domain.findtext("os/nvram", "").strip()) or domain.find("os/nvram/source") is not None
    return is_uefi and not is_stateless and not has_source


def uses_file(domain: Element, path: str) -> bool:
    """Return whether `path` may be the NVRAM file of `domain`."""
    if has_implicit_path(domain):
        return f"/{domain.findtext('name')}_VARS." in path
    return path in list_paths(domain)
