"""Who waits in what order, and for whom room is held."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from cluster.explain.section import Section, counted, duration, rounded, some
from workers.engine import Engine, HeldRoom, InLine
from workers.model import Pod

UNKNOWN_HOLDS = (
    "No leader says which room it keeps for units that have waited long, so that counts as free."
)
_HOLDS_SHOWN = 10
_AHEAD_SHOWN = 3
_REASONS = {
    "nomination": "pods are making way for it",
    "starvation": "it has waited long",
    "binding": "its bind has failed",
    "move": "it is being moved there",
}


class Place(Struct, frozen=True, kw_only=True):
    """Where one pod's unit stands."""

    unit: str
    place: int
    of: int
    kind: str
    queue: str
    place_in_queue: int
    of_queue: int
    ahead: Sequence[str]
    """The first few units of its queue that are before it."""
    starts_by: float | None


def held_room(engine: Engine, told: Sequence[HeldRoom] | None) -> list[HeldRoom]:
    """What the leader has told, and then what the pods' status shows."""
    return [*(told or ()), *engine.census.nominations()]


def caveats(told: Sequence[HeldRoom] | None) -> Iterator[str]:
    if told is None:
        yield UNKNOWN_HOLDS
    for room in told or ():
        if room.left_out:
            pods = counted(room.left_out, "more pod")
            yield f"The leader does not list the room for {pods} of {room.name}: it counts as free."


def in_the_way(engine: Engine, pod: Pod, held: Sequence[HeldRoom]) -> list[HeldRoom]:
    """Its own room, and what is kept from it on nodes that it could use."""
    suitable = engine.census.nodes_that_suit(pod) if held else set()
    return [
        room
        for room in held
        if pod.uid in room.nodes
        or (room.priority >= pod.priority and not suitable.isdisjoint(room.nodes.values()))
    ]


def place_of(pod: Pod, line: Sequence[InLine], held: Collection[HeldRoom]) -> Place | None:
    if (own := next((unit for unit in line if pod.key in unit.pods), None)) is None:
        return None
    fellows = [unit.name for unit in line if (unit.kind, unit.queue) == (own.kind, own.queue)]
    return Place(
        unit=own.name,
        place=own.place,
        of=len(line),
        kind=own.kind,
        queue=own.queue,
        place_in_queue=own.place_in_queue,
        of_queue=len(fellows),
        ahead=fellows[: min(own.place_in_queue - 1, _AHEAD_SHOWN)],
        starts_by=starts_by(own, held),
    )


def starts_by(unit: InLine, held: Collection[HeldRoom]) -> float | None:
    return next((room.starts_by for room in held if room.name == unit.name), None) or None


def sections(place: Place | None, held: Sequence[HeldRoom]) -> Iterator[Section]:
    if place:
        yield _place_section(place)
    if held:
        yield held_section(held)


def _place_section(place: Place) -> Section:
    where = f"{place.unit} is number {place.place:,} of {counted(place.of, 'waiting unit')}"
    if place.queue:
        where += (
            f", and {place.place_in_queue:,} of {place.of_queue:,} in {place.kind} {place.queue}"
        )
    lines = [f"{where}."]
    if place.ahead:
        names = some(place.ahead, place.place_in_queue - 1)
        lines.append(f"Before it{' there' if place.queue else ''}: {names}.")
    if place.starts_by:
        lines.append(f"It starts by {_moment(place.starts_by)}.")
    return Section("Its place in line", lines)


def line_section(line: Sequence[InLine], held: Collection[HeldRoom], shown: int) -> Section:
    now, rows = time.time(), []
    for unit in line[:shown]:
        start = starts_by(unit, held)
        rows.append(
            (
                f"{unit.place:,}",
                unit.name,
                unit.queue or "-",
                f"{len(unit.pods):,}",
                _asks(unit),
                str(unit.priority),
                duration(now - unit.created),
                _moment(start) if start else "",
            )
        )
    lines = [f"The first {shown:,} of {len(line):,} units."] if len(line) > shown else []
    columns = ("place", "unit", "queue", "pods", "asks for", "priority", "waited", "starts by")
    return Section("Waiting, in order", lines if line else ["Nothing waits."], columns, rows)


def held_section(held: Sequence[HeldRoom]) -> Section:
    rows = [
        (
            room.name,
            _REASONS.get(room.reason, room.reason),
            some(sorted(set(room.nodes.values()))) + (", and others" if room.left_out else ""),
            _moment(room.starts_by) if room.starts_by else "",
        )
        for room in held[:_HOLDS_SHOWN]
    ]
    if rest := len(held) - len(rows):
        rows.append((f"and {rest:,} more", "", "", ""))
    return Section("Room that is held", (), ("for", "because", "on", "starts by"), rows)


def _asks(unit: InLine) -> str:
    """Devices are what is scarce, so they stand for the rest."""
    asks = {name: amount for name, amount in unit.asks.items() if amount}
    names = sorted(name for name in asks if "/" in name) or sorted(asks)
    return some([f"{rounded(name, asks[name])} {name}" for name in names], shown=3)


def _moment(when: float) -> str:
    return datetime.fromtimestamp(math.ceil(when), UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
