"""What an audit found."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path

import msgspec

Tables = Mapping[str, Sequence[Mapping[str, object]]]  # a caller's own rows, by title

_SHOWN = 5


class Check(StrEnum):
    CAPACITY = "capacity"
    HOST_PORTS = "host-ports"
    VOLUME_LIMITS = "volume-limits"
    NODE_RULES = "node-rules"
    ANTI_AFFINITY = "anti-affinity"
    SKEW = "skew"
    AFFINITY = "affinity"
    QUOTA = "quota"
    QUEUE_LIMIT = "queue-limit"
    DEVICES = "devices"
    CLAIMS = "claims"
    COMMIT_LOG = "commit-log"
    EVICTION_LOOP = "eviction-loop"
    RECLAIM = "reclaim"
    MOVES = "moves"
    GANG_TOPOLOGY = "gang-topology"
    OVERCOMMIT = "overcommit"
    LOST_POD = "lost-pod"
    WOULD_FIT = "would-fit"
    PARTIAL_GANG = "partial-gang"
    INTENT_LEFT = "intent-left"
    QUEUE_LEFT = "queue-left"


class Violation(msgspec.Struct, frozen=True):
    check: Check
    subject: str
    message: str
    at: float | None = None  # None for the end state


class Progress(msgspec.Struct, frozen=True):
    """The audited scheduler's live pods."""

    bound: int
    unschedulable: int
    waiting: int


class Bind(msgspec.Struct, frozen=True, gc=False):
    at: float
    pod: str
    node: str
    epoch: int | None
    created: float | None  # when the watch showed the new pod; None if a list did


class Term(msgspec.Struct, frozen=True):
    at: float
    holder: str
    epoch: int


class Fault(msgspec.Struct, frozen=True):
    at: float
    kind: str
    detail: str = ""
    takeover: float | None = None  # seconds to a new leader's first bind, before the next fault
    pause: float | None = None  # the longest wait for a bind, before the next fault


class Gap(msgspec.Struct, frozen=True):
    """A watch could not resume, so a list took its place."""

    at: float
    kind: str
    after: int
    until: int
    changed: int


class Result(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool
    server: str
    scheduler: str
    started: float
    ended: float
    nodes: int
    pods: Progress
    judged: dict[Check, int]  # how many binds, pods or nodes each check looked at
    violations: list[Violation]
    notes: list[str]
    gaps: list[Gap]
    faults: list[Fault]
    leaders: list[Term]
    binds: list[Bind]

    @property
    def verdict(self) -> str:
        return "No violations" if self.ok else counted(len(self.violations), "violation")

    def overview(self) -> list[str]:
        return [
            f"{counted(len(self.binds), 'bind')}, {counted(len(self.faults), 'marked fault')} and "
            f"{counted(len(self.leaders), 'leader term')} in {self.ended - self.started:.1f} s.",
            f"At the end: {counted(self.nodes, 'node')}; {counted(self.pods.bound, 'pod')} bound, "
            f"{self.pods.unschedulable:,} Unschedulable, {self.pods.waiting:,} waiting.",
        ]

    def summary(self) -> str:
        lines = [f"Audit of scheduler {self.scheduler} at {self.server}", *self.overview()]
        lines += [f"Note: {note}" for note in self.notes]
        for check, count in Counter(found.check for found in self.violations).items():
            lines.append(f"{check}: {counted(count, 'violation')}")
            examples = [found for found in self.violations if found.check == check][:_SHOWN]
            lines += [f"  {found.subject}: {found.message}" for found in examples]
            if count > _SHOWN:
                lines.append(f"  and {count - _SHOWN:,} more")
        return "\n".join(map(_printable, [*lines, f"{self.verdict}."]))

    def write_json(self, path: Path, extra: Tables | None = None) -> None:
        document = msgspec.structs.asdict(self) | ({"extra": extra} if extra else {})
        path.write_bytes(msgspec.json.encode(document) + b"\n")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _printable(text: Iterable[str]) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
