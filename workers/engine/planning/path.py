"""A plan in the making, as data that outlasts a pause."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from workers.engine.decisions import Placed
from workers.engine.planning.candidates import Candidates
from workers.engine.planning.domains import Domain
from workers.engine.planning.evictable import NO_HARM, Harm
from workers.engine.planning.members import Members
from workers.framework.evictions import Victims


class Move(NamedTuple):
    """A member goes to a node, once its victims have left."""

    uid: str
    """"" for victims that go before any member is placed."""
    node: str
    victims: Victims = ()
    short: frozenset[str] | None = None
    """The resources for which the victims go. None if no permit speaks for them."""
    scored: Placed | None = None


@dataclass(slots=True)
class Path:
    moves: list[Move] = field(default_factory=list)
    domains: dict[int, Domain] = field(default_factory=dict)
    """By the position of their set."""
    skipped: frozenset[int] = frozenset()
    """The kinds of members of which it places no more."""
    next: tuple[str, str] | None = None
    """The member that goes next, and its node. The path ends there if it cannot."""
    whole_or_nothing: bool = False
    """Unless all its moves still work, it is not worth following."""
    harm: Harm = NO_HARM
    candidates: dict[Hashable, Candidates] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)
    """The members that have found no node since its last move."""

    def branch(self) -> "Path":
        moves, domains = list(self.moves), dict(self.domains)
        return replace(self, moves=moves, domains=domains, next=None, candidates={}, refused=set())

    def key(self, members: Members) -> Hashable:
        """Equal for paths that have led to the same state, in whatever order."""
        placed = Counter((members.by_uid[m.uid].kind, m.node) for m in self.moves if m.uid)
        victims = frozenset(each[0].uid for move in self.moves for each in move.victims)
        domains = frozenset((i, domain[:2]) for i, domain in self.domains.items())
        return frozenset(placed.items()), victims, domains, self.skipped


class Cost(NamedTuple):
    """Of a whole plan. Compared field by field, and less is better."""

    top_priority: int
    """Negated: the highest among its members' own."""
    harm: Harm
    members: int
    """Negated."""
    looseness: int
    """How many levels its sets have had to widen."""
