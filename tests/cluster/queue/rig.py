"""An engine, its queue and a store, in virtual time. The test plays the API server."""

from cluster.queue.batches import Batches
from cluster.queue.driver import Driver
from cluster.queue.history import Backoff
from cluster.queue.stages import Reason, Stage
from cluster.queue.store import MemoryStore
from tests.workers.engine.scene import Scene, record
from workers.engine import Failed, Unschedulable
from workers.model import Pod

START = 1_900_000_000.0


class Rig(Scene):
    def __init__(self, *objects, store=None, backoff=Backoff(), now=START, **scene):  # noqa: B008
        super().__init__(**scene)
        self.now, self.store, self.moves = now, store or MemoryStore(), []
        self.engine.set_served("PodGroup", served=True)
        self.queue = Driver(self.engine, backoff, lambda: self.now)
        self.queue.listen(self.moves.append, *Reason)
        self.batches = Batches(self.queue)
        self.create(*objects)
        self.batches.restore(self.store.reset())

    def create(self, *objects):
        self.add(*objects)
        for each in map(record, objects):
            if isinstance(each, Pod) and not each.node_name:
                self.queue.file(each)
        self._regate()

    def delete(self, obj):
        super().delete(obj)
        self.queue.remove(record(obj))
        self._regate()

    def _regate(self):
        for pod in self.engine.regated():
            self.queue.file(pod)

    def entry(self, name):
        return next(e for e in self.queue.units.by_key.values() if name in names(e.pods.values()))

    def stages(self):
        return {str(stage): pods for stage, pods in self.queue.units.pods_in.items() if pods}

    def take(self, count=100):
        """The names of the units in the next batch, which stay Deciding."""
        self.queue.wake()
        return [entry.unit.name for entry in self.batches.take_from(self.store, count)]

    def refuse(self, name, **fields):
        pods = self.entry(name).pods.values()
        self.queue.decided([Unschedulable(pod, "no room", frozenset(), **fields) for pod in pods])

    def fail(self, name, *, overran=False):
        self.queue.decided([Failed(pod, "bad", overran) for pod in self.entry(name).pods.values()])

    def wake(self, name):
        self.queue.wake_unit(self.entry(name))

    def cycle(self, count=100):
        """The engine decides. Placed pods stay Reserved."""
        taken = self.take(count)
        heads = [entry.head for entry in self.queue.units.staged[Stage.DECIDING]]
        for decisions in self.engine.transactions(self.engine.plan(heads)):
            self.queue.decided(decisions)
        self.batches.end()
        self._regate()
        return taken


def names(pods):
    return sorted(pod.name for pod in pods)
