"""Time Splice and upstream Placement on the same database server, with 1,000 GPU hosts.

Usage: python -m benchmarks.databases FOLDER [postgresql|mariadb]...

FOLDER keeps upstream's databases, which take minutes to load, and is shared with benchmarks.placement.
"""

import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.placement import FLEETS, bench, for_upstream, judge, peer, roomy, splice
from tests.cluster.databases import KINDS

TARGETS = [(r"limit=1000$", 30, None, None), (r"limit=1000 \+claim", 30, None, None), (r"clients=", 5, None, None)]


def compare(folder, kind):
    """Return the number of targets missed."""
    fleet, home = FLEETS["gpu"], folder / ("u-gpu" if kind == "postgresql" else f"u-gpu-{kind}")
    with roomy(KINDS[kind], folder / kind) as database, ExitStack() as stack:
        theirs = stack.enter_context(peer(home, fleet, lambda: for_upstream(database, "gpu")))
        database.sql("DROP DATABASE IF EXISTS splice")
        ours = splice(stack, fleet, "--database", database.create("splice")).url
        broken = "(?!forbidden)" if kind == "postgresql" else ""  # upstream answers it with a 500 there
        rows = bench([theirs, ours], *fleet, "--phase=run", f"--only=^{broken}.*(limit=1000|clients=|poll)")
    return judge(kind, rows, TARGETS)


if __name__ == "__main__":
    sys.exit(sum(compare(Path(sys.argv[1]).absolute(), kind) for kind in sys.argv[2:] or ["postgresql", "mariadb"]))
