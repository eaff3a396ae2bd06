"""Costly work, done in a forked copy of the process, which has the state as it stood and holds nobody up."""

import asyncio
import gc
import math
import os
import pickle
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from splice.ledger.turns import in_turns
from splice.model.errors import SpliceError, Unavailable
from splice.solver import effort
from splice.solver.effort import Allowance, Costly, Note
from splice.store.store import Store

AT_ONCE = 2  # copies; further costly requests wait their turn
LIFETIME = 20  # seconds
_REHEARSALS, _GROUNDWORKS = 3, 2
_REFUND = 0.002


class Copies:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(AT_ONCE)

    async def read[T](self, work: Callable[[], Awaitable[T]]) -> T:
        """The result or the refusal of work that changes nothing."""
        effort.allowance.set(None)
        async with self._turns:
            outcome: list[T] = await _outcome(_fork(partial(_at_once, work)))
        return outcome[0] if outcome else await work()

    async def write[T](self, store: Store, operation: Callable[[], T]) -> T:
        """A transaction cannot wait. So one that searches for long is undone, and rehearsed in a copy.

        A refusal there stands. Otherwise it runs again with the answers found, unless their hosts have changed.
        """
        effort.allowance.set(None)  # a handler that has written cannot be run again
        notes = None
        for _ in range(_REHEARSALS):
            try:
                return await attempt(partial(_write_briefly, store, notes, operation))
            except Costly:
                async with self._turns:
                    outcome = await _outcome(await store.write(_fork, partial(_rehearse, operation)))
            if not outcome:
                break
            notes = outcome[0]
        return await store.write(_within, Allowance(math.inf, replay=notes), operation)


async def attempt[T](work: Callable[[], Awaitable[T]]) -> T:
    """Work that was costly for want of a cache is tried again, once that has been filled between other requests."""
    for _ in range(_GROUNDWORKS):
        try:
            return await work()
        except Costly as costly:
            if (steps := costly.groundwork) is None:
                raise
        async for _step in in_turns(steps):
            pass
    return await work()


def _write_briefly[T](store: Store, notes: list[Note] | None, operation: Callable[[], T]) -> Awaitable[T]:
    return store.write(_within, Allowance(effort.SLICE, _REFUND, notes), operation)


def _within[T](allowance: Allowance, operation: Callable[[], T]) -> T:
    before = effort.allowance.set(allowance)
    try:
        return operation()
    finally:
        effort.allowance.reset(before)


def _rehearse(operation: Callable[[], object]) -> list[Note]:
    allowance = Allowance(math.inf)
    allowance.written = []
    try:
        _within(allowance, operation)
    except SpliceError:
        raise
    except Exception:  # it will come again in the real run, to the one who expects it
        pass
    return allowance.written


def _at_once[T](work: Callable[[], Awaitable[T]]) -> T:
    try:
        next(work().__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a copy has no event loop to wait in")


def _fork(work: Callable[[], object]) -> asyncio.Future[Any]:
    reading, writing = os.pipe()
    try:
        if not (child := os.fork()):
            _be_copy(work, writing)
    except OSError as error:
        os.close(reading)
        raise Unavailable(f"This needs a process of its own, which cannot be started: {error.strerror}.") from None
    finally:
        os.close(writing)
    return asyncio.get_running_loop().run_in_executor(None, _collect, child, reading)


def _be_copy(work: Callable[[], object], pipe: int) -> NoReturn:
    """It shares no socket, database or signal with the server, and ends by itself whatever becomes of that."""
    try:
        gc.disable()  # a collection would touch, and so copy, every page
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(LIFETIME)
        os.closerange(3, pipe)
        os.closerange(pipe + 1, os.sysconf("SC_OPEN_MAX"))
        try:
            outcome = pickle.dumps([work()])
        except SpliceError as error:
            outcome = pickle.dumps((type(error), error.args, vars(error)))
        except Exception:
            outcome = pickle.dumps([])
        with os.fdopen(pipe, "wb") as file:
            file.write(outcome)
        os._exit(0)
    finally:
        os._exit(1)


def _collect(child: int, pipe: int) -> Any:
    try:
        with os.fdopen(pipe, "rb") as file:
            return pickle.load(file)
    except EOFError, pickle.UnpicklingError:
        return None
    finally:
        os.waitpid(child, 0)


async def _outcome(copy: Awaitable[Any]) -> list[Any]:
    """The result in a list. Empty if the work failed there; the server then does it, and logs any fault."""
    if (outcome := await copy) is None:
        raise Unavailable(f"The work took over {LIFETIME} s or was killed. Ask for less, or try again.")
    if isinstance(outcome, list):
        return outcome
    kind, arguments, facts = outcome
    refusal = kind.__new__(kind, *arguments)
    vars(refusal).update(facts)
    raise refusal
