"""Bugs that the checker must catch. Each is patched into a process from outside, before the product starts.

Usage: python -m tests.faults.planted BUG serve ...
"""

import random
import signal
import sys
import threading
import time
from unittest.mock import patch


def twice():
    """A claim is checked as if nobody else had any."""
    from msgspec.structs import replace

    from splice.model.budget import Budget

    claimed = Budget.claimed

    def careless(budget, claims, *rest):
        return claimed(budget, claims, *rest) or replace(budget)

    patch.object(Budget, "claimed", careless).start()


def dirty():
    """An agent says that it has cleaned a unit, and has only put it to rest."""
    patch("splice.agent.work.clean", lambda driver, task, shelf: driver.rest(task)).start()


def lost():
    """A new request is acknowledged, but is gone again within its own transaction."""
    from splice.devices import requests

    create = requests.create

    def forgetful(tx, name, host, uuid, caller, *rest, **more):
        made = create(tx, name, host, uuid, caller, *rest, **more)
        if uuid[0] in "01234567":
            requests.delete(tx, uuid, caller)
        return made

    patch.object(requests, "create", forgetful).start()


def stale():
    """A server looks for the others' writes only now and then."""
    from splice.store.store import Store

    refresh, looked = Store.refresh, [0.0]

    def lazy(store):
        if time.monotonic() > looked[0] + 0.5:
            looked[0] = time.monotonic()
            refresh(store)

    patch.object(Store, "refresh", lazy).start()


def leaked():
    """An unbind leaves the claim that its bind made."""
    from splice.ledger import budgets

    vacate = budgets.vacate
    patch.object(budgets, "vacate", lambda tx, uuid, slots, with_claim: vacate(tx, uuid, slots, False)).start()


def doubt():
    """A commit whose answer was lost is taken to have happened."""
    patch("splice.store.store.Store._happened", lambda *_: True).start()


BUGS = {bug.__name__: bug for bug in (twice, dirty, lost, stale, leaked, doubt)}
SHOWS_AS = {name: name for name in BUGS} | {"doubt": "lost"}


def cut_commits():
    """Not a bug but a fault. From SIGUSR1 to SIGUSR2, connections often break just before or after COMMIT."""
    from splice.store.connection import Lost
    from splice.store.database import Database

    commit, cutting = Database.commit, threading.Event()

    def cut(database):
        if not (cutting.is_set() and random.random() < 0.3):
            return commit(database)
        if random.random() < 0.5:
            commit(database)
        database.close()
        raise Lost("The connection to the database broke.")

    patch.object(Database, "commit", cut).start()
    signal.signal(signal.SIGUSR1, lambda *_: cutting.set())
    signal.signal(signal.SIGUSR2, lambda *_: cutting.clear())


def plant(name):
    if name != "none":
        BUGS[name]()


if __name__ == "__main__":
    plant(sys.argv.pop(1))
    cut_commits()
    from splice.cli import main

    main()
