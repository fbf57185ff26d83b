"""One leader's term: the engine and its queue, between the watch and the writes.

This is the only file of the world that runs Berth. It turns the five-minute wake-up off, so a unit
that the engine forgets to wake stays parked, where the judge finds it.
"""

import json
import math
from functools import cache

from cluster.coordination.turn_log import OpenTurn
from cluster.queue import driver
from cluster.queue.batches import Batches
from cluster.queue.history import Backoff
from cluster.queue.stages import Stage
from cluster.queue.store import MemoryStore
from tests.reference.objects import key
from tests.world.api import EPOCH
from workers.config import loads
from workers.engine import Engine, Failed, Placed, Unschedulable
from workers.model import Pod, parse
from workers.plugins.fair_share.ledger import Ledger
from workers.state.overrun import Unlimited


class _Hasty(Unlimited):
    """A limit under which a search pauses whenever `pauses` says so, and nothing overruns."""

    def __init__(self, pauses):
        self._pauses = pauses

    def timer(self, share):
        return lambda: share > 1 or not self._pauses()


@cache
def configured(min_run, moves_after):
    moves = {"minRunSeconds": min_run, "afterSeconds": moves_after}
    arguments = {"FairShare": {"minRunSeconds": min_run}, "Defragmentation": moves}
    profile = {"pluginConfig": [{"name": name, "args": args} for name, args in arguments.items()]}
    return loads(json.dumps({"config": {"profiles": [profile]}}), or_values=True).config


class Leader:
    """`writer` makes its writes. `plans`, `moves` and `turns` are from the Lease."""

    def __init__(
        self, api, writer, plans=(), moves=None, turns=(), *, config, batch_size=8, pauses=None
    ):
        self.api, self.writer, self.batch_size = api, writer, batch_size
        self.engine = Engine(config, pauses and _Hasty(pauses))
        self.kinds = self.engine.config.kinds
        self.inbox = []
        self.queue = driver.Driver(self.engine, Backoff(), lambda: EPOCH + api.now, math.inf)
        self.batches, self.store = Batches(self.queue), MemoryStore()
        self.engine.set_time(EPOCH + api.now)
        for kind in self.kinds:
            self.engine.set_served(kind, served=True)
        for obj in (obj for obj in api if obj["kind"] in self.kinds):
            self.engine.apply(parse(self.kinds[obj["kind"]], obj))
        for pod in self.engine.records(Pod.kind).values():
            if not pod.node_name:
                self._file(pod)
        for nodes, victims in plans:
            self.engine.resume_evictions(nodes, victims)
        if moves:
            entry = self.queue.units.by_uid.get(moves.preemptor)
            self.engine.resume_moves(moves, entry.pods.values() if entry else ())
        for turn in turns:
            if room := turn.among(self.engine.state.pods.pending, self.engine.records("Node")):
                self.engine.resume_kept_room(room)
        self._moves = moves
        self.batches.restore(self.store.reset())

    def turns(self):
        return [OpenTurn.of(room) for room in self.engine.kept_room()]

    def next_timer(self):
        alarm = self.queue.next_alarm - EPOCH
        return min(alarm, self.api.now + self.batches.ready_in(self.batch_size))

    def cycle(self):
        """False if there was nothing to do."""
        self.engine.set_time(EPOCH + self.api.now)
        events, self.inbox = self.inbox, []
        for old, new in events:
            self._apply(old, new)
        for pod in self.engine.regated():
            self._file(pod)
        self.queue.wake()
        heads = [entry.head for entry in self.batches.take_from(self.store, self.batch_size)]
        asked = []
        batch = self.engine.plan(heads) if heads else None
        self._record_moves()
        if batch:
            self.writer.begin_batch()
        for decisions in self.engine.transactions(batch, from_queue=True) if batch else ():
            self._carry_out(decisions)
            asked += [w for d in decisions if isinstance(d, Unschedulable) for w in d.claim_writes]
            if self.writer.dead:
                break
        self.batches.end()
        moved = not self.writer.dead and self._move()
        self._write_claims(asked)
        waiting = self.engine.has_more_to_wake or not self.batches.ready_in(self.batch_size)
        return bool(events or heads or moved or self.inbox or waiting)

    def _apply(self, old, new):
        if (kind := (new or old)["kind"]) not in self.kinds:
            return
        record = parse(self.kinds[kind], new or old)
        if new:
            self.engine.apply(record)
        else:
            self.engine.delete(kind, key(old))
        if kind == Pod.kind and new and not record.node_name:
            self._file(record)
        elif kind == Pod.kind:
            self.queue.remove(record, as_intended=self.queue.stage_of(record.uid) is Stage.BINDING)

    def _file(self, pod):
        self.queue.file(pod)
        if gate := self.engine.gate_of(pod.uid):
            self.writer.refuse(pod.key, gate.condition, gate.reason)
            self.writer.nominate({pod.key: ""})

    def _carry_out(self, decisions):
        self.queue.decided(decisions)
        if placed := [each for each in decisions if isinstance(each, Placed)]:
            writes = [(w.target.kind, w.target.key, w.patch) for d in placed for w in d.writes]
            self.writer.bind({each.pod.key: each.node for each in placed}, writes)
            for each in placed:
                self.queue.ready(each.pod.uid)
        for each in (each for each in decisions if isinstance(each, Failed)):
            self.writer.refuse(each.pod.key, "SchedulerError", each.message)
            self.writer.nominate({each.pod.key: ""})
        refused = [each for each in decisions if isinstance(each, Unschedulable)]
        for each in refused:
            self.writer.refuse(each.pod.key, each.reason, each.message)
        self.writer.nominate(
            {d.pod.key: d.nominated_node for d in refused if d.nominated_node is not None},
            {victim.key for each in refused for victim in each.victims},
            {other.key for each in refused for other in each.displaced},
        )
        self._record_moves()

    def _record_moves(self):
        if (record := self.engine.moves.record) is not self._moves:
            self._moves = record
            self.writer.record_moves(record)

    def _move(self):
        due = self.engine.moves.due()
        self._record_moves()
        for move in due:
            if not self.writer.dead and not self.writer.move(move.pod.key):
                self.engine.moves.refused(move.pod.uid, "429", by_budget=True)
                break
        return bool(due)

    def _write_claims(self, asked):
        """Claims have a watch of their own, so the engine hears of them before the binds."""
        writes = [*asked, *self.engine.claim_writes(())]
        while writes:
            for write in writes:
                self.writer.write(write.claim.kind, write.claim.key, write.patch)
            for event in [e for e in self.inbox if (e[1] or e[0])["kind"] == "ResourceClaim"]:
                self.inbox.remove(event)
                self._apply(*event)
            writes = self.engine.claim_writes([write.claim.key for write in writes])

    # What Berth believes, in plain terms, for the checks

    def why_not(self, uid):
        """For a report. It tells a missed wake-up from a wrong decision, and spoils the engine."""
        self.engine.unpark(uid)
        [decisions] = self.engine.transactions(
            self.engine.plan([self.queue.units.by_uid[uid].head])
        )
        if any(isinstance(each, Placed) or getattr(each, "victims", ()) for each in decisions):
            return "It was not woken."
        return f"Berth says: {getattr(decisions[0], 'message', decisions[0])}"

    def holds(self):
        """The node on which room is kept for each pod, by UID.

        A pod that is bound stands for its replacement, which does not exist yet.
        """
        holds = self.engine.state.holds.node_of
        return {uid.removesuffix("/moved"): node for uid, node in holds.items()}

    def shares(self, with_root=False):
        queues = self.engine.state.cluster.index(Ledger).tree.root.branch()
        return {queue.name: dict(queue.share) for queue in queues if with_root or queue.parent}

    def node_sums(self):
        table = self.engine.state.table
        infos = {name: table.infos[row] for name, row in table.row_of.items()}
        return {name: (info.pods, info.requested) for name, info in infos.items() if info.pods}

    def stages(self):
        """How many pods the queue counts in each stage."""
        return {stage.name.title(): n for stage, n in self.queue.units.pods_in.items() if n}

    def units(self):
        """The UIDs and the priority of each unit that is not gated."""
        entries = [e for e in self.queue.units.by_key.values() if e.stage is not Stage.GATED]
        return {frozenset(entry.pods): entry.unit.priority for entry in entries}

    def quota_usage(self):
        """By namespace, what it would write to `status.used`, which nothing here ever sets."""
        writes = [w for w in self.engine.status_writes() if w.target.kind == "ElasticQuota"]
        return {write.target.namespace: write.patch["status"]["used"] for write in writes}
