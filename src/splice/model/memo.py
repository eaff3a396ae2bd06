"""Remembering what was worked out from a few facts of a state that changes all the time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

_MOST, _LONGEST = 256, 4096  # results, and bytes of a question
_encode = msgspec.json.Encoder().encode


class _Witness:
    """Stands in for a source, and notes each call with its answer."""

    def __init__(self, source: object) -> None:
        self._source, self.calls = source, list[tuple[str, tuple[Any, ...], Any]]()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        answer = getattr(self._source, method)(*arguments)
        if (method, arguments, answer) not in self.calls:
            self.calls.append((method, arguments, answer))
        return answer


class Memo[Q: msgspec.Struct, S, T]:
    """A function that is pure but for calling methods of a source. Its result stands while they answer as they did.

    Nothing has to say when the source has changed. Nobody may change a result or an answer in place.
    """

    def __init__(self, work: Callable[[Q, S], T]) -> None:
        self._work, self._known = work, dict[bytes, tuple[list[Any], T]]()

    def __call__(self, question: Q, source: S) -> T:
        if len(key := _encode(question)) > _LONGEST:
            return self._work(question, source)
        known = self._known.pop(key, None)
        if not (known and all(getattr(source, method)(*given) == answer for method, given, answer in known[0])):
            witness: Any = _Witness(source)
            known = witness.calls, self._work(question, witness)
        self._known[key] = known
        if len(self._known) > _MOST:
            del self._known[next(iter(self._known))]
        return known[1]
