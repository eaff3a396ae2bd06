from tests.explain.site import shared_site, site  # noqa: F401
