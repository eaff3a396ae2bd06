"""Refusals. Each names its object and, where there is one, the next step."""

import difflib
import heapq
import shlex
import sys
from collections.abc import Iterable
from typing import Any, Self


class SpliceError(Exception):
    """A refusal to show to the user as it is. `code` is for programs, and never changes."""

    status = 500
    code = "error"
    exit_code = 1  # of a command
    public_message: str | None = None  # replaces the message for a caller who may not list the hosts

    def __init__(self, message: str, code: str | None = None, explanation: Any = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.explanation = explanation  # of a NoFit: a `splice.explanation.Explanation`

    def reworded(self, message: str) -> Self:
        return type(self)(message, self.code, self.explanation)


class Invalid(SpliceError):
    status, code = 400, "invalid"


class Unauthenticated(SpliceError):
    status, code, exit_code = 401, "unauthenticated", 9


class Forbidden(SpliceError):
    status, code, exit_code = 403, "forbidden", 9


class NotFound(SpliceError):
    status, code, exit_code = 404, "not_found", 4


class Conflict(SpliceError):
    status, code, exit_code = 409, "conflict", 5


class NoFit(Conflict):
    code, exit_code = "no_fit", 6


class OverQuota(Conflict):
    code, exit_code = "over_quota", 7


class Unavailable(SpliceError):
    """Something that the operation needs is away; trying again may succeed."""

    status, code, exit_code = 503, "unavailable", 8


def missing_extra(module: str | None, extra: str) -> Invalid:
    """By this interpreter's own pip, which has Splice already. Another would look for that name in the index."""
    return Invalid(
        f"This needs {module}. Install it with: {shlex.quote(sys.executable)} -m pip install 'splice[{extra}]'"
    )


def suggestion(word: str, known: Iterable[str], most: int = 3) -> str:
    """A sentence that offers the nearest known words, with a leading space, or nothing."""
    word, known = word[:255], list(known)
    if len(known) > 200:  # difflib takes some tens of microseconds for each
        pairs = {word[i : i + 2].lower() for i in range(len(word) - 1)}
        known = heapq.nlargest(
            200, known, lambda w: sum(map(w.lower().__contains__, pairs)) - abs(len(w) - len(word)) / 4
        )
    nearest = difflib.get_close_matches(word, known, n=most)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""
