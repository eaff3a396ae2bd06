"""The fault run: clients work while servers, agents and the database are broken, and then the checker judges.

Usage: python -m tests.faults.run [--database KIND] [--seed N] [--hosts N] [--operations N] [--faults N] [--bug NAME]
"""

import argparse
import asyncio
import gc
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import uvloop

from tests.cluster.databases import KINDS
from tests.faults import checker
from tests.faults.clients import Clients
from tests.faults.planted import BUGS, SHOWS_AS
from tests.faults.site import FAULTS, Site
from tests.faults.state_faults import StateFaults

AT_ONCE = 3  # faults


async def break_things(site, clients, options):
    """Faults begin in their planned order, spread over the operations, and overlap where their targets differ."""
    active, state_faults = {}, StateFaults(site, clients, options.seed)

    async def suffer(name, target, seconds):
        start = time.monotonic()
        inject_fault = getattr(site if hasattr(site, name) else state_faults, name)
        await asyncio.wait_for(inject_fault(target, seconds), 1200)
        clients.note(fault=name, target=target, start=start, end=time.monotonic())

    plan = site.plan(options.seed, options.faults, options.longest, options.only)
    for number, (name, target, seconds, needs) in enumerate(plan):
        await asyncio.sleep(0.2)
        due = options.operations * number / options.faults
        while clients.answered < due or len(active) >= AT_ONCE or any(needs & each for each in active.values()):
            await asyncio.sleep(0.1)
            for task in [task for task in active if task.done()]:
                del active[task]
                await task
        active[asyncio.create_task(suffer(name, target, seconds))] = needs
        if number % 20 == 19:
            print(f"{number + 1} faults, {clients.answered} operations", flush=True)
    await asyncio.gather(*active)
    while clients.answered < options.operations:
        await asyncio.sleep(0.1)


async def operate(site, clients):
    """An operator has repaired cards cleaned, and touches no others."""
    while True:
        for card in sorted(site.repaired):
            name = site.get_device_name(*card)
            status, device = await clients.call("GET", f"/v1/devices/{name}", again=True)
            if status == 200 and (device["state"] == "quarantined" or "splice device clean" in str(device["detail"])):
                await clients.call("POST", f"/v1/devices/{device['uuid']}/clean")
        await asyncio.sleep(max(1, len(site.repaired) / 40))


async def exercise(folder, database, options):
    with (folder / "history.jsonl").open("wb") as history:
        async with Site(folder, database, options.hosts, options.bug) as site:
            clients = Clients(site.wires(), site.rack_of, history, options.seed, options.life)
            await clients.prepare()
            await site.ask_hosts("describe", "first")
            clients.note(phase="begin")
            clients.stuck_after = options.timeout if options.bug == "none" else 5  # a bug may leave work hanging
            operator = asyncio.create_task(operate(site, clients))
            sessions = asyncio.gather(*map(clients.session, range(max(12, options.hosts // 2))))
            faults = asyncio.create_task(break_things(site, clients, options))
            await next(asyncio.as_completed([faults, sessions]))  # sessions end early only if all are stuck
            faults.cancel()
            clients.ending.set()
            await sessions
            await clients.sweep()
            await site.ask_hosts("remove_unknown_mdevs")
            clients.stuck_after = 600
            await clients.take_stock(min(120, options.timeout) if options.bug == "none" else 1)
            operator.cancel()
            await site.ask_hosts("describe", "last")
            return site.crashes()


def summarize(history, hardware):
    phases = {line["phase"]: number for number, line in enumerate(history) if "phase" in line}
    during = history[phases["begin"] : phases["end"]]
    calls = [line for line in during if "path" in line]
    answered = [call for call in calls if 0 < call["status"] < 500 and not call["again"]]
    changes = sum(call["method"] != "GET" and call["status"] < 300 for call in answered)
    faults = Counter(line["fault"].replace("_", " ") for line in during if "fault" in line)
    print(
        f"{len(answered)} operations in {calls[-1]['end'] - calls[0]['start']:.0f} s, of which {changes} changed "
        f"something. {sum(not 0 < call['status'] < 500 for call in calls)} more got no answer or a 5xx. "
        f"Guests opened {sum(event['event'] == 'open' for event in hardware)} units.\n"
        f"{faults.total()} faults: {', '.join(f'{count} {name}' for name, count in sorted(faults.items()))}"
    )


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database", choices=["sqlite", *KINDS], default="galera")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--hosts", type=int, default=200)
    parser.add_argument("--operations", type=int, default=100_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--longest", type=float, default=45, help="seconds that a fault may last")
    parser.add_argument("--timeout", type=float, default=600, help="seconds after which a wait is a violation")
    parser.add_argument("--life", type=float, default=2, help="seconds that a guest commonly lives")
    parser.add_argument(
        "--bug", choices=["none", *BUGS], default="none", help="plant it, and pass only if it is caught"
    )
    parser.add_argument("--keep", type=Path, help="a new folder for the records, which otherwise stay only on failure")
    return parser.parse_args()


def main():
    options = parse()
    folder = (options.keep or Path(tempfile.mkdtemp(prefix="splice-faults-"))).absolute()
    folder.mkdir(parents=True, exist_ok=not options.keep)
    print(f"Seed {options.seed} on {options.database}, with the records in {folder}", flush=True)
    with KINDS.get(options.database, nullcontext)() as database:
        crashes = uvloop.run(exercise(folder, database, options))
    gc.disable()  # the records are millions of objects, and no garbage
    summarize(*(records := checker.read(folder)))
    violations = checker.check(*records) + [checker.Violation("failed", crash) for crash in crashes]
    if options.bug == "none":
        checker.report(violations := [*violations, *checker.idleness(*records)])
        if violations:
            sys.exit(1)
    elif caught := [each.detail for each in violations if each.kind == SHOWS_AS[options.bug]]:
        print(f"The planted bug was caught {len(caught)} times, first as: {caught[0]}")
    else:
        sys.exit("The planted bug was not caught.")
    if not options.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
