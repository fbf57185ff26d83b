"""Room that is kept for a unit which has waited long: who may use it, and its "starts by"."""

import re
from math import inf

from tests.world import rules
from tests.world.api import seconds
from tests.world.fault import Fault
from tests.world.fit import Room

_STARTS_BY = re.compile(r"It starts by (\S+Z)\.")


class Promises:
    def __init__(self, api):
        self.api = api
        self.told = {}  # by a waiting pod's UID, the time in its latest message
        self.let_in = {}  # by UID, when each pod that was backfilled said that it would end
        self._owed = {}  # those of `told` that nothing has excused since, each with its nodes

    def excuse(self, test=lambda uid, nodes: True):
        self._owed = {uid: owed for uid, owed in self._owed.items() if not test(uid, owed[1])}

    def refusing(self, uid, message, look):
        found = _STARTS_BY.search(message)
        when = seconds(found[1]) if found else inf
        self.told.pop(uid, None)
        if not (found or uid in self._owed):
            return
        view = look()
        self._excuse_the_outlived(view)
        [pod] = [pod for pod in view.pending if pod.uid == uid]
        before, nodes = self._owed.pop(uid, (inf, ()))
        ousted = any(
            view.priority(other) > view.priority(pod) and node in nodes
            for other, node in view.kept.items()
        )
        has_a_plan = pod in view.holds and "Room is kept" not in message
        if when > before and not (ousted or has_a_plan):
            raise Fault("promise", f"{pod} was to start by {before:g} s, and now: {message}")
        if found:
            self.told[uid] = when
        # A hold keeps neither devices nor disks.
        if found and pod in view.kept and not any(p.claim or p.disk for p in view.units[pod].pods):
            self._owed[uid] = when, set(view.kept.values())

    def binding(self, view, unit, placement, may_pass):
        """`may_pass` tells whether the unit outranks a pod that keeps room."""
        self.excuse(lambda uid, _: any(pod.uid == uid for pod in unit.pods))
        kept = {pod: node for pod, node in view.kept.items() if pod not in unit.pods}
        room = Room(view, held=kept)
        nodes = set(placement.values()) & set(kept.values())
        if not any(room.short(placement, node) for node in nodes):
            if kept and rules.over_limit(view, placement, held=kept):
                self.let_in.update({pod.uid: self.api.now + pod.limit for pod in placement})
                if not view.ends_in_time(placement, next(iter(kept))):
                    self.excuse()
            return
        holder = next(iter(kept))
        if view.ends_in_time(placement, holder):
            self.let_in.update({pod.uid: self.api.now + pod.limit for pod in placement})
        elif may_pass(holder):
            self.excuse()
        else:
            raise Fault("kept room", f"{unit} takes the room of {list(kept)}, and may delay it")

    def at_rest(self, view):
        self._excuse_the_outlived(view)
        for pod in view.pending:
            if (when := self._owed.get(pod.uid, [inf])[0]) < self.api.now:
                raise Fault("promise", f"{pod} was to start by {when:g} s")

    def _excuse_the_outlived(self, view):
        """A promise rests on pods ending when they said that they would."""
        now = self.api.now
        late = {
            pod.node
            for pod in view.bound
            if (pod.stops_by if pod.leaving else pod.since + pod.limit) <= now
        }
        self.excuse(lambda _, nodes: late if view.tree.guaranteed else nodes & late)
