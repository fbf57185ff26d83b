"""One leader's term: the engine and a queue, between the watch and the writes.

This is the only file of the world that touches Berth. It has no five-minute wake-up, so a unit
that the engine forgets to wake stays parked, where the checks find it.
"""

from tests.reference.objects import key
from tests.world.api import EPOCH
from workers.engine import Engine, Placed, Unfinished, Unschedulable
from workers.model import Pod, parse


class Leader:
    """`writer` makes its writes, and `plans` are those that an earlier leader left in the Lease."""

    def __init__(self, api, config, writer, plans=(), batch_size=8):
        self.api, self.writer, self.batch_size = api, writer, batch_size
        self.engine = Engine(config)
        self.kinds = config.kinds
        self.inbox = [(None, obj) for obj in api]
        self.stages, self.pods, self.timers = {}, {}, {}  # by UID
        for kind in self.kinds:
            self.engine.set_served(kind, served=True)
        self._follow()
        for nodes, victims in plans:
            self.engine.resume_evictions(nodes, victims)

    def next_timer(self):
        return min(self.timers.values(), default=float("inf"))

    def cycle(self):
        """False if there was nothing to do."""
        busy = bool(self.inbox)
        self._follow()
        if not (batch := self._take()):
            return busy or bool(self.inbox) or self.engine.has_more_to_wake
        asked = []
        for decisions in self.engine.transactions(self.engine.plan(batch)):
            self._carry_out(decisions)
            asked += [w for d in decisions if isinstance(d, Unschedulable) for w in d.claim_writes]
            if self.writer.dead:
                break
        self._write_claims(asked)
        return True

    def _follow(self):
        self.engine.set_time(EPOCH + self.api.now)
        events, self.inbox = self.inbox, []
        for old, new in events:
            self._apply(old, new)
        for pod in self.engine.regated():
            self._file(pod)
        due = [uid for uid, when in self.timers.items() if when <= self.api.now]
        for uid in due:
            del self.timers[uid]
        for uid in due + [pod.uid for pod in self.engine.woken()]:
            if self.stages.get(uid) == "parked":
                self.stages[uid] = "active"

    def _apply(self, old, new):
        kind = (new or old)["kind"]
        if kind not in self.kinds:
            return
        if new is None:
            self.engine.delete(kind, key(old))
        else:
            self.engine.apply(record := parse(self.kinds[kind], new))
        if kind != Pod.kind:
            return
        if new and not (record.node_name or record.terminating):
            self._file(record, changed=False)
        else:
            uid = (new or old)["metadata"]["uid"]
            self.engine.forget_gate(uid)
            for table in (self.stages, self.pods, self.timers):
                table.pop(uid, None)

    def _file(self, pod, changed=True):
        self.pods[pod.uid] = pod
        if self.stages.get(pod.uid) == "binding":
            return
        if self.engine.gate(pod):
            self.engine.unpark(pod.uid)
            self.stages[pod.uid] = "gated"
        elif changed or self.stages.get(pod.uid, "gated") == "gated":
            self.stages[pod.uid] = "active"

    def _take(self):
        active = [self.pods[uid] for uid, stage in self.stages.items() if stage == "active"]
        units = {self.engine.unit_of(pod): pod for pod in active}
        order = sorted(units, key=lambda u: (-u.priority, not u.urgent, u.created, u.name, u.key))
        batch = [units[unit] for unit in order[: self.batch_size]]
        for pod in batch:
            self.engine.unpark(pod.uid)
        return batch

    def _carry_out(self, decisions):
        placed = [each for each in decisions if isinstance(each, Placed)]
        refused = [each for each in decisions if isinstance(each, Unschedulable)]
        for each in decisions:
            uid = each.pod.uid
            self.timers.pop(uid, None)
            if isinstance(each, Placed | Unschedulable | Unfinished):
                stages = {Placed: "binding", Unschedulable: "parked", Unfinished: "active"}
                self.stages[uid] = stages[type(each)]
            else:
                self.writer.refuse(each.pod.key, "SchedulerError", each.message)
                self.stages[uid] = "parked"
        if placed:
            writes = [(w.target.kind, w.target.key, w.patch) for d in placed for w in d.writes]
            self.writer.bind({each.pod.key: each.node for each in placed}, writes)
        for each in refused:
            self.writer.refuse(each.pod.key, each.reason, each.message)
            if each.retry_after:
                self.timers[each.pod.uid] = self.api.now + each.retry_after
        self.writer.nominate(
            {d.pod.key: d.nominated_node for d in refused if d.nominated_node is not None},
            {victim.key for each in refused for victim in each.victims},
            {other.key for each in refused for other in each.displaced},
        )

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
        [decisions] = self.engine.transactions(self.engine.plan([self.pods[uid]]))
        if any(isinstance(each, Placed) or getattr(each, "victims", ()) for each in decisions):
            return "It was not woken."
        return f"Berth says: {getattr(decisions[0], 'message', decisions[0])}"

    def holds(self):
        """The node on which room is kept for each pod, by UID."""
        return dict(self.engine.state.nominations.node_of)

    def node_sums(self):
        table = self.engine.state.table
        infos = {name: table.infos[row] for name, row in table.row_of.items()}
        return {name: (info.pods, info.requested) for name, info in infos.items() if info.pods}

    def units(self):
        """The UIDs and the priority of each unit that is in a queue."""
        found = {}
        for uid, stage in self.stages.items():
            if stage != "gated":
                found.setdefault(self.engine.unit_of(self.pods[uid]), set()).add(uid)
        return {frozenset(uids): unit.priority for unit, uids in found.items()}

    def gated(self):
        return {uid for uid, stage in self.stages.items() if stage == "gated"}

    def quota_usage(self):
        """By namespace, what it would write to `status.used`, which nothing here ever sets."""
        writes = [w for w in self.engine.status_writes() if w.target.kind == "ElasticQuota"]
        return {write.target.namespace: write.patch["status"]["used"] for write in writes}
