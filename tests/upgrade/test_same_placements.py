"""For the same seed, the working tree decides as the release does."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.reference.generator.changes import change
from tests.reference.generator.world import World
from tests.reference.objects import key
from tests.upgrade.release import HERE, profile_with

ROUNDS, PODS_A_ROUND = 4, 12
PLUGINS = ["PreferNewPool", "Quiet", "Roomy"]


def script(seed, kinds, plugins=()):
    """A generated cluster, and rounds of changes to it and of new pods."""
    world, known, rounds = World(seed), {}, []
    if plugins:
        arguments = [
            {"name": "PreferNewPool", "args": {"poolLabel": "topology.kubernetes.io/zone"}}
        ]
        profile = profile_with(*plugins) | {"pluginConfig": arguments}
        world.config["profiles"] = [profile, *world.config["profiles"][1:]]
    for _ in range(ROUNDS):
        pods = world.pending_pods(PODS_A_ROUND)
        now = {(obj["kind"], key(obj)): obj for obj in world.cluster if obj["kind"] in kinds}
        changed = [obj for name, obj in now.items() if known.get(name) is not obj]
        deleted = [obj for name, obj in known.items() if name not in now]
        rounds.append({"changed": changed, "deleted": deleted, "pods": pods})
        known = now
        for _ in range(5):
            change(world, spared=())
    tie_break = "round-robin" if seed % 3 == 0 else "random"
    return {"config": world.config, "seed": seed, "tie_break": tie_break, "rounds": rounds}


def decisions(version, scripts):
    command = version.python((HERE / "play.py").read_text())
    return json.loads(version.run(command, json.dumps(scripts)))


def test_generated_worlds_get_the_same_decisions_with_and_without_plugins(released, current):
    kinds = released.evaluate("workers.model", "list(KINDS)")
    plain = [script(seed, kinds) for seed in range(30)]
    extended = [script(seed, kinds, PLUGINS) for seed in range(1, 9)]
    scripts = plain + extended
    with ThreadPoolExecutor() as threads:
        before, after = threads.map(partial(decisions, scripts=scripts), [released, current])
    for played, old, new in zip(scripts, before, after, strict=True):
        assert new == old, f"seed {played['seed']}, plugins: {played in extended}"

    outcomes = Counter(outcome for played in before for _, outcome, *_ in played)
    assert min(outcomes["placed"], outcomes["unschedulable"], outcomes["preempts"]) > 30, outcomes
    assert not outcomes["failed"]
    assert before[len(plain) :] != before[1 : len(extended) + 1], "the plugins should matter"
