"""For a plugin's tests: builders of pods and nodes, and one call that runs it in the real engine.

    outcome = schedule(PLUGIN, node("a"), node("b", labels={"disk": "ssd"}), pod("p"))
    assert outcome.nodes == {"p": "b"}

The plugin need not be installed, and no server is started.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from workers import config
from workers.builders import Object, node, pod
from workers.engine import (
    ALL_SHARDS,
    Decision,
    Engine,
    Failed,
    Gated,
    Placed,
    PluginError,
    Unit,
    Unschedulable,
    registry,
)
from workers.model import KINDS, Kind, parse
from workers.plugins import Failure, Plugin, Pod, Record, Waiting, Write
from workers.sharding import ShardReplica, ShardSender, WorkItem

__all__ = ["Outcome", "node", "pod", "schedule"]


@dataclass
class Outcome:
    """A pod goes by its name, or by `namespace/name` outside the namespace `default`."""

    nodes: dict[str, str] = field(default_factory=dict)
    """Where each pod was bound."""
    pending: dict[str, str] = field(default_factory=dict)
    """Why each of the others was not. One that waits for PreBind still holds its room."""
    scores: dict[str, dict[str, int]] = field(default_factory=dict)
    """Your plugin's score, before its weight, for each node that the pod fitted at its turn."""
    evicted: list[str] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    """What `Reserve` and `StatusWriter` parts asked for. None of them is carried out."""


def schedule(
    plugin: Plugin,
    *objects: Object,
    args: Mapping[str, Any] | None = None,
    weight: int = 1,
    now: float = 0,
) -> Outcome:
    """Schedule the pods that have no node, by the default profile with the plugin added.

    `objects` are as the API server would store them, and `args` as in `pluginConfig`. `now` is
    the clock, in seconds since the epoch. Pods go in queue order, and victims leave at once.
    """
    if problem := plugin.problem():
        raise ValueError(f"plugin {plugin.name}: {problem}")
    profile = {
        "plugins": {"multiPoint": {"enabled": [{"name": plugin.name, "weight": weight}]}},
        "pluginConfig": [{"name": plugin.name, "args": args}] if args else [],
    }
    with registry().including(plugin):
        values = json.dumps({"config": {"profiles": [profile]}})
        engine = Engine(config.loads(values, source="args", or_values=True).config)
        engine.set_time(now)
        kinds = {**KINDS, **engine.config.kinds}
        for kind in plugin.kinds:
            engine.set_served(kind.name, served=True)
        records = [parse(_kind_of(obj, kinds), obj) for obj in objects]
        for record in records:
            engine.apply(record)
        return _Run(engine, plugin.name, weight, records).to_the_end()


def _kind_of(obj: Object, kinds: Mapping[str, Kind]) -> Kind:
    """Several APIs have a PodGroup, so the apiVersion comes first."""
    written = obj.get("kind", "")
    path = f"/apis/{obj.get('apiVersion')}/{written.lower()}s"
    if found := next((kind for kind in kinds.values() if kind.path == path), kinds.get(written)):
        return found
    raise ValueError(f"no plugin watches the kind {written!r}: add it to your Plugin's `kinds`")


def _name(record: Pod) -> str:
    return record.key.removeprefix("default/")


class _Run:
    """Plays the leader's part and the API server's, one unit at a time."""

    def __init__(self, engine: Engine, plugin: str, weight: int, records: list[Record]) -> None:
        self._engine, self._plugin, self._weight = engine, plugin, weight
        self._outcome = Outcome()
        self._waiting = {r.uid: r for r in records if isinstance(r, Pod) and not r.node_name}
        self._refused: set[str] = set()
        self._sender, self._worker = ShardSender(engine), ShardReplica()
        for each in self._waiting.values():
            if each.scheduler_name not in engine.config.profiles:
                raise ValueError(f"pod {each.key} needs `schedulerName: berth`")

    def to_the_end(self) -> Outcome:
        engine = self._engine
        while pods := self._next_unit():
            self._note_scores(pods)
            # By way of a worker, so that an input which cannot be sent to one fails here too.
            batch = engine.plan(pods)
            request = self._sender.request(WorkItem.all_of(batch), ALL_SHARDS)
            reply = self._worker.handle(request).reply
            for decision in list(engine.place(batch, [self._sender.accept(reply)])):
                self._carry_out(decision)
            self._refused -= {woken.uid for woken in engine.woken()}
        self._outcome.writes += engine.status_writes()
        return self._outcome

    def _next_unit(self) -> list[Pod]:
        units: defaultdict[Unit, list[Pod]] = defaultdict(list)
        self._engine.regated()
        for each in self._waiting.values():
            if reason := self._engine.gate(each):
                self._outcome.pending[_name(each)] = reason
            else:
                units[self._engine.unit_of(each)].append(each)
        due = [
            (unit, pods)
            for unit, pods in units.items()
            if any(each.uid not in self._refused for each in pods)
        ]
        first = next(self._engine.in_queue_order(due), None)
        return units[first] if first else []

    def _note_scores(self, pods: list[Pod]) -> None:
        for each in pods:
            try:
                by_node = self._engine.evaluate(each).scores.items()
            except PluginError:
                continue  # its attempt meets the same fault, which becomes its message
            self._outcome.scores[_name(each)] = {
                name: scores[self._plugin] // self._weight
                for name, scores in by_node
                if self._plugin in scores
            }

    def _carry_out(self, decision: Decision) -> None:
        if isinstance(decision, Placed):
            self._bind(decision)
        elif isinstance(decision, Unschedulable) and decision.victims:
            for victim in decision.victims:
                if self._engine.get(Pod.kind, victim.key):  # each member of a gang names them all
                    self._engine.delete(Pod.kind, victim.key)
                    self._outcome.evicted.append(_name(victim))
                    self._outcome.nodes.pop(_name(victim), None)
        elif isinstance(decision, Unschedulable | Failed | Gated):
            self._outcome.pending[_name(decision.pod)] = decision.message
            self._refused.add(decision.pod.uid)

    def _bind(self, placed: Placed) -> None:
        engine, outcome, name = self._engine, self._outcome, _name(placed.pod)
        del self._waiting[placed.pod.uid]
        outcome.writes += placed.writes
        match engine.pre_bind(placed.pod.uid):
            case Waiting(what=what):
                outcome.pending[name] = f"waiting for {what}"
            case Failure(message=message):
                outcome.pending[name] = message
                engine.release(placed.pod.uid)
            case _:
                outcome.pending.pop(name, None)
                outcome.nodes[name] = placed.node
                engine.apply(replace(placed.pod, node_name=placed.node, nominated_node=""))
