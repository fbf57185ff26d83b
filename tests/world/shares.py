"""Holds the leader's shares against a recount. The judge's other checks then go by them."""

from itertools import combinations

from tests.world import sharing
from tests.world.fault import Fault

LINGERS = 30


class Shares:
    def __init__(self, api):
        self.api = api
        self.of, self.supply = {}, {}
        self._checked = None
        self._named = {}  # by UID, whether a pod that some plan counted on was evicted for it
        self._gone = []  # each with the time, its queue, and whether it was evicted

    def new_leader(self):
        """It knows of no victim that has gone, so it has only the API objects to go by."""
        self._gone.clear()

    def named(self, pods, evicted):
        for pod in pods:
            self._named[pod.uid] = evicted or self._named.get(pod.uid, False)

    def was_named(self, uid):
        return uid in self._named

    def gone(self, pod, queue):
        self._gone.append((self.api.now, pod, queue, self._named.pop(pod.uid)))

    def check(self, look, berths, moving):
        """Berth is free to count pods as victims that it only waited for, or has yet to move."""
        self._gone = [each for each in self._gone if self.api.now < each[0] + LINGERS]
        if self._checked == (self.api.version, len(self._gone)) and berths == self.of:
            return
        view, self._checked = look(), (self.api.version, len(self._gone))
        victims = {pod: queue for _, pod, queue, evicted in self._gone if evicted}
        doubtful = [(pod, queue) for _, pod, queue, evicted in self._gone if not evicted]
        doubtful += [(pod, view.queue(pod)) for pod in view.bound if pod.uid in moving]
        choices = (some for n in range(len(doubtful) + 1) for some in combinations(doubtful, n))
        if not any(sharing.recount(view, victims | dict(some)) == berths for some in choices):
            naive = sharing.recount(view, victims)
            raise Fault("shares", f"Berth has {berths}, and a recount gives {naive}")
        self.of, self.supply = berths, sharing.supply(view)
