"""Answers that are not JSON."""

import urllib3
from prometheus_client.parser import text_string_to_metric_families


def fetch(server, path, method="GET", token=None, headers=None, **more):
    """On a connection of its own, so that any worker may get it."""
    sent = {"X-Auth-Token": token or server.token} if headers is None else headers
    with urllib3.PoolManager() as pool:
        return pool.request(method, server.url + path, headers=sent, redirect=False, retries=False, **more)


def scrape(server):
    """Each sample by its name and the values of its labels, in the order of their names."""
    families = text_string_to_metric_families(fetch(server, "/metrics").data.decode())
    return {(s.name, *(v for _, v in sorted(s.labels.items()))): s.value for each in families for s in each.samples}
