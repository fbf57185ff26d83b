"""Berth's engine, fed with plain API objects and read in the reference's terms."""

import json

from tests.reference.objects import key
from tests.reference.scheduler import Verdict, nomination
from workers.config import loads
from workers.engine import Engine, Failed, Placed, Unschedulable
from workers.model import KINDS, parse


def new_engine(config, objects=()):
    engine = Engine(loads(json.dumps(config), "berth").config)
    for obj in objects:
        apply(engine, obj)
    return engine


def apply(engine, obj):
    if obj["kind"] in KINDS:
        engine.apply(parse(obj["kind"], obj))


def decide(engine, pod):
    """Schedule one pod. Returns the decision, and the verdict that stands behind it."""
    record = engine.get("Pod", key(pod))
    evaluation = engine.evaluate(record)
    [decision] = engine.place(engine.plan([record]))
    verdict = _verdict(pod, decision, evaluation)
    verdict.reasons = {node: set(reasons) for node, reasons in evaluation.reasons.items()}
    return decision, verdict


def agrees(verdict, reference):
    """The reference gives no reasons where it did not have to look at each node."""
    return verdict == reference and reference.reasons in ({}, verdict.reasons)


def _verdict(pod, decision, evaluation):
    if isinstance(decision, Placed):
        if decision.feasible == 1:
            return Verdict(feasible=frozenset([decision.node]))
        scores = {
            node: {plugin: score for plugin, score in by_plugin.items() if score}
            for node, by_plugin in evaluation.scores.items()
        }
        return Verdict(feasible=frozenset(scores), scores=scores)
    if isinstance(decision, Failed):
        return Verdict(message=decision.message)
    assert isinstance(decision, Unschedulable), decision.message
    nominated = decision.nominated_node
    return Verdict(
        message=decision.message,
        nominated=nomination(pod) if nominated is None else nominated,
        victims=frozenset(victim.key for victim in decision.victims),
    )
