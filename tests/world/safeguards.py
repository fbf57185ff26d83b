"""Safeguards of the engine, each with a way to remove it and a story that then breaks a rule.

They show that the judge can fail. If a change to Berth or to the stories makes one of them pass,
`python -m tests.world --without NAME` lists the seeds that fail now.
"""

from typing import NamedTuple
from unittest.mock import patch

from workers.engine import Engine
from workers.engine.planning import evictable, search, trimming
from workers.engine.victim_rules import VictimRules
from workers.engine.waking import parked, shortfalls
from workers.plugins.coscheduling import starvation
from workers.plugins.fair_share.evictions import Reclaim
from workers.state.holds import Holds


class Safeguard(NamedTuple):
    owner: object
    attribute: str
    stand_in: object
    fault: str
    """The kind that the judge must find."""
    features: tuple
    seed: int

    def removed(self):
        return patch.object(self.owner, self.attribute, self.stand_in)


def says(answer):
    return lambda *_, **__: answer


def _singly(_rules, victims):
    return [(pod,) for pod in {pod.uid: pod for pod in victims}.values()]


_GANGS = ("gangs", "priorities")
_QUOTAS = ("quotas", "priorities")
_ROLES = ("gangs", "roles", "affinity")
_RACKS = (*_GANGS, "topology", "affinity")
_BUDGETS = ("budgets", "priorities")
_NODES = (*_GANGS, "nodes", "stuck victims")
_FAILOVERS = (*_QUOTAS, "gangs", "failovers")

SAFEGUARDS = {
    # A unit starts if it can
    "backtracking": Safeguard(
        search.Search, "_could_do_better", says(False), "could start", _ROLES, 11
    ),
    "other domains": Safeguard(search.Search, "note", says(None), "could start", _RACKS, 8),
    "waking by sums": Safeguard(shortfalls.Shortfalls, "met", says(()), "could start", _GANGS, 9),
    "victims for a limit": Safeguard(
        trimming, "_least_harmful", says([]), "could evict", _QUOTAS, 9
    ),
    # The right victims
    "gangs go whole": Safeguard(VictimRules, "together", _singly, "protected victim", _GANGS, 0),
    "guarantees": Safeguard(VictimRules, "guards", says([]), "protected victim", _QUOTAS, 7),
    "budgets": Safeguard(
        evictable.Evictable, "over_budget", says(set()), "more harm than needed", _BUDGETS, 3
    ),
    # Evictions stop
    "room kept from replacements": Safeguard(
        Reclaim, "keeps_room_from", says(0), "room taken", _QUOTAS, 5
    ),
    "plans outlast their leader": Safeguard(
        Engine, "resume_evictions", says(None), "room taken", _FAILOVERS, 39
    ),
    # Holds end
    "holds are looked at again": Safeguard(
        parked.ParkedUnits, "_check_hold", says(None), "stale hold", _NODES, 0
    ),
    "a hold ends whole": Safeguard(Holds, "end", says(None), "kept room", _GANGS, 3),
    "no room is kept in vain": Safeguard(
        starvation, "_can_be_expected_to_leave", says(True), "kept room", _GANGS, 0
    ),
}
