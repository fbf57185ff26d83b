"""The stages of a pending unit, the moves between them, and what each move entails."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import NamedTuple


class Stage(StrEnum):
    GATED = auto()  # not worth trying yet
    ACTIVE = auto()
    BACKOFF = auto()
    UNSCHEDULABLE = auto()
    DECIDING = auto()  # in a batch
    PAUSED = auto()  # waits for an extender, and holds no room
    RESERVED = auto()  # holds room, and waits for PreBind
    BINDING = auto()  # has an open intent


class Reason(StrEnum):
    ADDED = auto()
    GATED = auto()
    HELD_BACK = auto()  # by a backoff from an earlier leader, or from a member that joined
    INHERITED = auto()  # an earlier leader left its intent open
    BACKED_OFF = auto()
    CHANGED_LANE = auto()
    TAKEN = auto()
    DRAWN_IN = auto()  # decided with its gang, wherever it was waiting
    PUT_BACK = auto()  # its batch ended first, or its plan needs another
    ASKED = auto()
    ANSWERED = auto()
    REJECTED = auto()
    WOKEN = auto()
    TIMED_OUT = auto()
    PLACED = auto()
    READY = auto()
    OUTDATED = auto()  # the pod changed under its bind, which is nobody's fault
    FAILED = auto()
    BOUND = auto()  # as this leader intended
    LEFT = auto()  # deleted, or bound by someone else


class Effects(NamedTuple):
    """What the engine must do about each of the unit's pods."""

    unpark: bool = False
    release_room: bool = False
    end_hold: bool = False
    forget_replies: bool = False


class Rule(NamedTuple):
    sources: tuple[Stage | None, ...]  # None is outside the queue
    targets: tuple[Stage | None, ...]
    effects: Effects = Effects()


GATED, ACTIVE, BACKOFF, UNSCHEDULABLE, DECIDING, PAUSED, RESERVED, BINDING = Stage
_WAITING = (ACTIVE, BACKOFF, UNSCHEDULABLE, PAUSED)
_START_OVER = Effects(unpark=True, release_room=True, end_hold=True, forget_replies=True)
# The engine sees for itself that a pod which left needs no hold and no wake-up.
_LEAVE = Effects(release_room=True, forget_replies=True)

RULES: Mapping[Reason, Rule] = {
    Reason.ADDED: Rule((None, GATED), (ACTIVE,)),
    Reason.GATED: Rule((None, *_WAITING, DECIDING, RESERVED), (GATED,), _START_OVER),
    Reason.HELD_BACK: Rule((ACTIVE,), (BACKOFF,)),
    Reason.INHERITED: Rule((None,), (BINDING,)),
    Reason.BACKED_OFF: Rule((BACKOFF,), (ACTIVE,)),
    Reason.CHANGED_LANE: Rule((ACTIVE,), (ACTIVE,)),
    Reason.TAKEN: Rule((ACTIVE,), (DECIDING,)),
    Reason.DRAWN_IN: Rule((GATED, *_WAITING), (DECIDING,)),
    Reason.PUT_BACK: Rule((DECIDING,), (ACTIVE,)),
    Reason.ASKED: Rule((DECIDING,), (PAUSED,)),
    Reason.ANSWERED: Rule((PAUSED,), (ACTIVE,)),
    Reason.REJECTED: Rule((DECIDING,), (UNSCHEDULABLE,)),
    Reason.WOKEN: Rule((UNSCHEDULABLE,), (ACTIVE, BACKOFF), Effects(unpark=True)),
    Reason.TIMED_OUT: Rule((UNSCHEDULABLE,), (ACTIVE, BACKOFF), Effects(unpark=True)),
    Reason.PLACED: Rule((DECIDING,), (RESERVED,)),
    Reason.READY: Rule((RESERVED,), (BINDING,)),
    Reason.OUTDATED: Rule((BINDING,), (ACTIVE, BACKOFF), Effects(release_room=True)),
    Reason.FAILED: Rule((DECIDING, UNSCHEDULABLE, RESERVED, BINDING), (BACKOFF,), _START_OVER),
    Reason.BOUND: Rule((BINDING,), (None,)),
    Reason.LEFT: Rule(tuple(Stage), (None,), _LEAVE),
}


class IllegalMove(RuntimeError):
    """A bug in whoever asked for it."""


NO_EFFECTS = Effects()

MOVES: Mapping[tuple[Stage | None, Stage | None, Reason], Effects] = {
    # A newcomer keeps the nomination that its status shows.
    (old, new, reason): rule.effects if old and any(rule.effects) else NO_EFFECTS
    for reason, rule in RULES.items()
    for old in rule.sources
    for new in rule.targets
}
"""Every move that is allowed."""
