"""Time Splice beside upstream Placement at its best, and hold each row against its target.

Usage: python -m benchmarks.placement FOLDER [FLEET...]

Upstream runs on PostgreSQL (Debian's, started here on loopback) with its options for wide trees; its `forbidden` rows
fail there, and run on SQLite. Loading it takes about 20 minutes, so FOLDER keeps its databases for the next run.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean

import psutil

from tests.cluster.databases import PostgreSQL
from tests.conformance.peers import upstream
from tests.harness import Server

FLEETS = {"gpu": ("gpu", 1000), "flat": ("flat", 1000), "flat10k": ("flat", 10_000), "wide": ("wide", 1000)}
# fleet, rows, least ratio of any row, least geometric mean, most milliseconds of any row
TARGETS = [
    ("gpu", r"limit=1000$", 30, 50, None),
    ("gpu", r"limit=1000 \+claim", 30, 50, None),
    ("gpu", r"limit=10$", 100, None, None),
    ("gpu", r"limit=10 \+claim", 100, None, None),
    ("gpu", r"clients=1", 10, None, None),
    ("gpu", r"clients=8", 15, None, None),
    ("gpu", r"^poll", 8, None, None),
    ("flat", r"limit=1000$", 30, None, None),
    ("flat", r"limit=1000 \+claim", 30, None, None),
    ("flat10k", r"limit=1000$", 100, None, None),
    ("flat10k", r"limit=1000 \+claim", 100, None, None),
    ("wide", r"^\d[^+]*$", None, 15, 50),
    ("wide", r"\+claim", None, 15, 50),
]


def bench(urls, fleet, hosts, *options):
    command = [
        sys.executable,
        Path(__file__).with_name("fleet_bench.py"),
        *urls,
        "--fleet",
        fleet,
        "--hosts",
        str(hosts),
    ]
    output = subprocess.run([*command, "--json", *options], stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def for_upstream(server, name):
    """The URL of a database on this server, with its statistics up to date."""
    url = server.create(name)
    if isinstance(server, PostgreSQL):
        server.sql("VACUUM ANALYZE", name)
        return url.replace("postgresql:", "postgresql+psycopg2:")
    for (table,) in server.sql("SHOW TABLES", name):
        server.sql(f"ANALYZE TABLE {table}", name)
    return url.replace("mariadb:", "mysql+pymysql:")


@contextmanager
def roomy(kind, folder):
    server = kind(folder)
    try:
        yield server.start("--shared-buffers=512MB" if kind is PostgreSQL else "--innodb-buffer-pool-size=512M")
    finally:
        server.__exit__()


def peer(folder, fleet, database):
    if not (folder / "loaded").exists():
        with upstream(folder, DB=database(), TUNED="1000") as url:
            bench([url], *fleet, "--phase=load", "--load-clients=1")
        (folder / "loaded").touch()
    return upstream(folder, DB=database(), TUNED="1000")


def splice(stack, fleet, *options):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    server = Server(folder, "--auth", "headers", "--only", "placement", *options)
    bench([stack.enter_context(server).url], *fleet, "--phase=load")
    return server


def compare(folder, name, database):
    """Return the number of targets missed."""
    fleet, wanted = FLEETS[name], "|".join(f"(?:{rows})" for each, rows, *_ in TARGETS if each == name)
    with ExitStack() as stack:
        ours = splice(stack, fleet).url
        with peer(folder / f"u-{name}", fleet, lambda: for_upstream(database, name)) as url:
            rows = bench([url, ours], *fleet, "--phase=run", f"--only=^(?!forbidden)(?=.*(?:{wanted}))")
        if name != "wide":
            with peer(folder / f"u-{name}-s", fleet, lambda: "") as url:
                rows += bench([url, ours], *fleet, "--phase=run", f"--only=^(?=forbidden)(?=.*(?:{wanted}))")
    return judge(name, rows, [target for each, *target in TARGETS if each == name])


def judge(name, rows, targets):
    print(f"\n| {name} | Upstream | Splice | Ratio |\n|---|--:|--:|--:|")
    for row in rows:
        ratio = f"{row['ratio']:.0f}x" if row["ratio"] else ""
        print(f"| {row['name']} | {' | '.join(map(cell, row['results']))} | {ratio} |")
    return sum(not verdict(rows, *target) for target in targets)


def cell(result):
    return result["error"] or (
        f"{result['per_second']:.0f}/s" if result["per_second"] else f"{result['median_ms']:.2f} ms"
    )


def verdict(rows, pattern, least, least_mean, most_ms):
    rows = [row for row in rows if re.search(pattern, row["name"])]
    ratios, ours = [row["ratio"] for row in rows if row["ratio"]], [row["results"][1] for row in rows]
    slowest, mean = max(result["median_ms"] for result in ours), geometric_mean(ratios)
    met = min(ratios) >= (least or 0) and mean >= (least_mean or 0) and slowest <= (most_ms or slowest)
    met = met and not any(result["error"] for result in ours)
    print(
        f"{'met' if met else 'MISSED'}: {pattern}: least {min(ratios):.1f}x, mean {mean:.1f}x, slowest {slowest:.1f} ms"
    )
    return met


def scale():
    """10,000 GPU hosts against 1,000."""
    with ExitStack() as stack:
        small, large = splice(stack, ("gpu", 1000)), splice(stack, ("gpu", 10_000))
        large.kill()
        started = time.perf_counter()
        large.start()
        ready, met = time.perf_counter() - started, True
        print("\n| gpu | 1,000 hosts | 10,000 hosts | Ratio | Hosts in the answers |\n|---|--:|--:|--:|--:|")
        for row in bench([large.url, small.url], "gpu", 1000, "--phase=run", "--only=limit=1000"):
            many, few = row["results"]
            print(
                f"| {row['name']} | {cell(few)} | {cell(many)} | {row['ratio']:.1f} | {few['hosts']}, {many['hosts']} |"
            )
            met &= row["ratio"] <= 2 or few["hosts"] < 0.7 * many["hosts"]  # else too few of the 1,000 fit
        memory = psutil.Process(large.process.pid).memory_info().rss / 1e6
    met = met and ready <= 10 and memory < 500
    print(f"{'met' if met else 'MISSED'}: 10,000 hosts: ready in {ready:.1f} s, {memory:.0f} MB")
    return met


def main():
    folder, names = Path(sys.argv[1]).absolute(), sys.argv[2:] or [*FLEETS, "scale"]
    with roomy(PostgreSQL, folder / "postgresql") as database:
        return sum(not scale() if name == "scale" else compare(folder, name, database) for name in names)


if __name__ == "__main__":
    sys.exit(main())
