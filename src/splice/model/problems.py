"""Collecting the errors in one input, so that its author sees them all at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from splice.model.errors import SpliceError

MAX_PROBLEMS = 100  # bounds the response, and the time spent on spelling suggestions


class Problems:
    def __init__(self) -> None:
        self._errors: list[SpliceError] = []

    def __bool__(self) -> bool:
        return bool(self._errors)

    @contextmanager
    def collect(self, prefix: str = "") -> Iterator[None]:
        """Record a `SpliceError` from the block, with `prefix` before each of its lines, and continue after it."""
        try:
            yield
        except SpliceError as error:
            if error.status >= 500:  # not a problem of the input
                raise
            self._errors += [error.reworded(prefix + line) for line in str(error).split("\n")]
        if len(self._errors) >= MAX_PROBLEMS:
            self.raise_all()

    def raise_all(self) -> None:
        """Raise one error with a line for each problem, if there is any. It has the type of the first."""
        if self._errors:
            raise self._errors[0].reworded("\n".join(map(str, self._errors[:MAX_PROBLEMS])))
