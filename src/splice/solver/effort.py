"""How long a request may search while all others wait, and using again what a copy of the process found."""

import io
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

from splice.model.forest import Forest
from splice.model.request import Request
from splice.model.tree import Tree

Note = tuple[Request, int | None, bytes]  # a question, its limit, and its answer
SLICE = 0.05  # seconds


class Costly(Exception):
    """The allowance is spent. Nothing has been changed."""

    groundwork: Iterator[None] | None = None  # short steps that fill a cache, after which it may be quick


class Allowance:
    """Each search that finds something earns `refund` more seconds, so that a batch may take as long as it is large."""

    __slots__ = ("left", "refund", "replay", "written")

    def __init__(self, left: float, refund: float = 0.0, replay: list[Note] | None = None) -> None:
        self.left, self.refund = left, refund
        self.replay = deque(replay) if replay else None
        self.written: list[Note] | None = None


allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def expect(seconds: float) -> None:
    """Say before long work that is not a search, such as showing a whole fleet, about how long it will take."""
    if (given := allowance.get()) and seconds > given.left:
        raise Costly


def rationed[Solver: Callable[..., Any]](solve: Solver) -> Solver:
    """Make `solve` keep to the allowance, where there is one."""

    @wraps(solve)
    def within(forest: Forest, request: Request, limit: int | None, *rest: Any, **more: Any) -> Any:
        if (given := allowance.get()) is None:
            return solve(forest, request, limit, *rest, **more)
        forest.settle()
        if given.replay and (note := given.replay.popleft())[:2] == (request, limit):
            with suppress(_Changed):
                return _Reader(note[2], forest).load()
        given.replay, end = None, time.monotonic() + given.left

        def clock() -> float:
            if (now := time.monotonic()) > end:
                raise Costly
            return now

        answer = solve(forest, request, limit, *rest, clock=clock, **more)
        given.left = end - time.monotonic() + given.refund * bool(answer.candidates)
        if given.written is not None:
            _Writer(file := io.BytesIO()).dump(answer)
            given.written.append((request, limit, file.getvalue()))
        return answer

    return cast(Solver, within)


class _Changed(Exception):
    """A tree is no longer as it was when the answer was found."""


def _facts(tree: Tree) -> list[object]:
    """All that makes a pick mean what it does, and fit."""
    return [
        (t.ids, t.below, t.marks, t.spaces, {name: (each.limits, each.stepped) for name, each in t.stock.items()})
        for t in (tree, tree.pool)
    ]


class _Writer(pickle.Pickler):
    def persistent_id(self, each: object) -> object:
        return (each.providers[0].uuid, _facts(each)) if isinstance(each, Tree) else None


class _Reader(pickle.Unpickler):
    def __init__(self, note: bytes, forest: Forest) -> None:
        super().__init__(io.BytesIO(note))
        self._forest = forest

    def persistent_load(self, named: Any) -> Tree:
        if (tree := self._forest.by_root.get(named[0])) and tree.pool.sharers:
            self._forest.fill(tree.pool)
        if tree is None or _facts(tree) != named[1]:
            raise _Changed
        return tree
