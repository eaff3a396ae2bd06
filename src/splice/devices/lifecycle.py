"""Every transition of an ARQ and of a unit."""

from enum import Enum, StrEnum, auto


class ArqState(StrEnum):
    INITIAL = "Initial"
    BIND_STARTED = "BindStarted"
    BOUND = "Bound"
    BIND_FAILED = "BindFailed"
    UNBOUND = "Unbound"


class UnitState(StrEnum):
    FREE = "free"  # never stored: a free unit has no record
    PREPARING = "preparing"
    BOUND = "bound"
    CLEANING = "cleaning"
    QUARANTINED = "quarantined"


class Event(Enum):
    BIND = auto()
    PREPARED = auto()  # the host confirms, now or by its last report
    FAILED = auto()  # the host could not prepare or clean
    RELEASE = auto()
    CLEAN = auto()  # a unit is new, or an operator asks
    CLEANED = auto()


ARQ: dict[tuple[ArqState, Event], ArqState] = {
    (ArqState.INITIAL, Event.BIND): ArqState.BIND_STARTED,
    (ArqState.UNBOUND, Event.BIND): ArqState.BIND_STARTED,
    (ArqState.BIND_FAILED, Event.BIND): ArqState.BIND_STARTED,
    (ArqState.BIND_STARTED, Event.PREPARED): ArqState.BOUND,
    (ArqState.BIND_STARTED, Event.FAILED): ArqState.BIND_FAILED,
    (ArqState.BOUND, Event.FAILED): ArqState.BIND_FAILED,  # with another unit of the same request
    (ArqState.BIND_STARTED, Event.RELEASE): ArqState.UNBOUND,
    (ArqState.BOUND, Event.RELEASE): ArqState.UNBOUND,
    (ArqState.BIND_FAILED, Event.RELEASE): ArqState.UNBOUND,
    (ArqState.UNBOUND, Event.RELEASE): ArqState.UNBOUND,
    (ArqState.INITIAL, Event.RELEASE): ArqState.INITIAL,
}

# The only way back to FREE is through CLEANING.
UNIT: dict[tuple[UnitState, Event], UnitState] = {
    (UnitState.FREE, Event.BIND): UnitState.PREPARING,
    (UnitState.FREE, Event.CLEAN): UnitState.CLEANING,
    (UnitState.PREPARING, Event.PREPARED): UnitState.BOUND,
    (UnitState.PREPARING, Event.RELEASE): UnitState.CLEANING,
    (UnitState.BOUND, Event.RELEASE): UnitState.CLEANING,
    (UnitState.CLEANING, Event.BIND): UnitState.CLEANING,  # the ARQ waits
    (UnitState.CLEANING, Event.RELEASE): UnitState.CLEANING,  # and gives up waiting
    (UnitState.CLEANING, Event.FAILED): UnitState.QUARANTINED,
    (UnitState.CLEANING, Event.CLEANED): UnitState.FREE,
    (UnitState.QUARANTINED, Event.CLEAN): UnitState.CLEANING,
}
