"""Safeguards of the engine, each with a way to remove it and a story that then breaks a rule.

They show that the judge can fail. If a change to Berth or to the stories makes a seeded one pass,
`python -m tests.world --without NAME` lists the seeds that fail now.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from tests.world import scenes
from tests.world.stories import Story
from workers.engine import Engine, core, fitting, keeping
from workers.engine.moving import carrier
from workers.engine.moving.search import MoveSearch
from workers.engine.planning import evictable, search, trimming
from workers.engine.victim_rules import VictimRules
from workers.engine.waking import parked, shortfalls
from workers.plugins.coscheduling import starvation
from workers.plugins.coscheduling.turns import Turns
from workers.plugins.fair_share.evictions import Reclaim
from workers.plugins.fair_share.protection import Walk
from workers.plugins.fair_share.queue import QueueAccount
from workers.plugins.fair_share.quota import QuotaAccount
from workers.plugins.fair_share.tree import Tree
from workers.state.holds import Holds


class Seeded(NamedTuple):
    seed: int
    features: tuple

    def __call__(self):
        Story(self.seed, self.features).play()


class Safeguard(NamedTuple):
    owner: object
    attribute: str
    stand_in: object
    fault: str
    """The kind that the judge must find."""
    play: Callable[[], None]

    def removed(self):
        return patch.object(self.owner, self.attribute, self.stand_in)


def says(answer):
    return lambda *_, **__: answer


def _singly(_rules, victims):
    return [(pod,) for pod in {pod.uid: pod for pod in victims}.values()]


def _everyone(walk, _share):
    return {uid: its.since for uid, its in walk.running.items()}


_GANGS = ("gangs", "priorities")
_QUOTAS = ("quotas", "priorities")
_ROLES = ("gangs", "roles", "affinity")
_RACKS = (*_GANGS, "topology", "affinity")
_BUDGETS = ("budgets", "priorities")
_NODES = (*_GANGS, "nodes", "stuck victims")

SAFEGUARDS = {
    # A unit starts if it can
    "backtracking": Safeguard(
        search.Search, "_could_do_better", says(False), "could start", Seeded(11, _ROLES)
    ),
    "other domains": Safeguard(search.Search, "note", says(None), "could start", Seeded(8, _RACKS)),
    "waking by sums": Safeguard(
        shortfalls.Shortfalls, "met", says(()), "could start", Seeded(9, _GANGS)
    ),
    "victims for a limit": Safeguard(
        trimming, "_least_harmful", says([]), "could evict", Seeded(8, _QUOTAS)
    ),
    # The right victims
    "gangs go whole": Safeguard(
        VictimRules, "together", _singly, "protected victim", Seeded(0, _GANGS)
    ),
    "guarantees": Safeguard(
        VictimRules, "guards", says([]), "protected victim", Seeded(7, _QUOTAS)
    ),
    "budgets": Safeguard(
        evictable.Evictable,
        "over_budget",
        says({}),
        "more harm than needed",
        Seeded(3, _BUDGETS),
    ),
    # Evictions stop
    "room kept from replacements": Safeguard(
        Reclaim, "keeps_room_from", says(0), "room taken", Seeded(8, _QUOTAS)
    ),
    "plans outlast their leader": Safeguard(
        Engine, "resume_evictions", says(None), "room taken", scenes.failover_in_a_reclaim
    ),
    "a guaranteed nominee stays so": Safeguard(
        QuotaAccount,
        "covers_nominees",
        says(False),
        "evicted for nothing",
        scenes.borrowing_beside_a_reclaim,
    ),
    # Holds end
    "a turn outlasts its leader": Safeguard(
        keeping, "resume", says(None), "promise", scenes.failover_in_a_turn
    ),
    "a hold ends whole": Safeguard(Holds, "end", says(None), "kept room", Seeded(3, _GANGS)),
    "holds are looked at again": Safeguard(
        parked.ParkedUnits, "_check_hold", says(None), "stale hold", Seeded(0, _NODES)
    ),
    "no room is kept in vain": Safeguard(
        starvation, "_can_be_expected_to_leave", says(True), "kept room", Seeded(0, _GANGS)
    ),
    # Queues
    "victims stay in demand": Safeguard(
        Tree, "remember_victim", says(None), "shares", scenes.reclaim
    ),
    "shares protect": Safeguard(Walk, "borrowers", _everyone, "protected victim", scenes.reclaim),
    "borrowers come of age": Safeguard(
        Tree, "watch_borrowers", says(None), "could evict", scenes.reclaim
    ),
    "capabilities": Safeguard(
        QueueAccount, "admit", says(None), "does not fit", scenes.at_a_capability
    ),
    # Promises are kept
    "backfill ends in time": Safeguard(
        fitting, "time_needed", says(1), "kept room", scenes.backfill
    ),
    "no promise outlasts its turn": Safeguard(
        Turns, "lasts_until", says(True), "promise", scenes.backfill
    ),
    # Moves
    "moves keep to budgets": Safeguard(
        MoveSearch, "_budgets_objection", says(""), "moves", partial(scenes.moves, budget=0)
    ),
    "destinations are held": Safeguard(
        carrier, "SYSTEM_PRIORITY", 0, "moves", partial(scenes.moves, owner="StatefulSet")
    ),
    "opened room outlasts its leader": Safeguard(
        core, "is_marked_victim", says(False), "evicts twice", scenes.failover_after_a_move
    ),
    "a replacement keeps its quota": Safeguard(
        QueueAccount, "replace", QueueAccount.nominate, "moves", partial(scenes.moves, queue="a")
    ),
}
