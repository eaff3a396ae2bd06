"""Messages that say where a request fits, why it does not fit elsewhere, and what would change that."""

from datetime import datetime
from typing import Literal

from splice.protocol import Message, Problem

Kind = Literal["ask", "wait", "operate", "release"]


class Fall(Message, frozen=True):
    """The hosts that met every earlier constraint, but not this one."""

    hosts: int
    reason: str  # follows their number, as in "have fewer than 4 free PGPU"
    nearest: str  # one of them; where the constraint is a quantity, the one with the most
    most: int | None = None


class Holder(Message, frozen=True):
    """A consumer. Those of other projects have neither name nor project, unless an admin asks."""

    name: str | None
    project: str | None
    resources: dict[str, int]


class Miss(Message, frozen=True):
    host: str
    provider: str  # the root of its tree
    reason: str
    free: dict[str, int]  # of the classes that were asked for
    holders: tuple[Holder, ...] = ()  # of those classes, and of others on the same devices


class Fix(Message, frozen=True):
    """A change with which the solver found room."""

    kind: Kind
    change: str  # follows "It would fit", as in "without the trait CUSTOM_GOLD"
    host: str | None = None  # where it would then fit
    commands: tuple[str, ...] = ()
    ending: tuple[Holder, ...] = ()  # the consumers that would have to end


class Explanation(Message, frozen=True):
    subject: str  # such as "flavor train"
    looked_at: int
    fitting: int
    example: str | None = None  # a host that fits
    falls: tuple[Fall, ...] = ()
    misses: tuple[Miss, ...] = ()  # the nearest first
    fixes: tuple[Fix, ...] = ()  # each is enough by itself
    notes: tuple[str, ...] = ()
    over_quota: str | None = None  # if so, it is refused even where hosts fit
    text: str = ""  # all but the misses, for people

    @property
    def fits(self) -> bool:
        return bool(self.fitting) and not self.over_quota


class ExplainedProblem(Problem, frozen=True):
    """The body of a refusal with the code `no_fit`."""

    explanation: Explanation | None = None


class Disappointment(Message, frozen=True):
    """A candidates query that found nothing or was refused, or a claim that was over quota."""

    request_id: str  # Splice's own
    global_request_id: str | None  # the caller's, which for Nova is that of the user's action
    at: datetime
    query: str | None = None
    refusal: str | None = None
    version: int = 39  # the query's microversion
