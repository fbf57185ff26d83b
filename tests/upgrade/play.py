"""Plays scripts from standard input through whichever engine is on the path, and prints decisions.

It runs under the release too, so it uses only what both versions have, and nothing from `tests`.
"""

import itertools
import json
import sys

from msgspec.structs import replace

from workers.config import loads
from workers.engine import Engine, Placed, Unschedulable
from workers.model import parse


def key(obj):
    metadata = obj["metadata"]
    return "/".join(filter(None, [metadata.get("namespace"), metadata["name"]]))


class Player:
    def __init__(self, script):
        config = loads(json.dumps(script["config"]), "berth").config
        self.engine = Engine(replace(config, seed=script["seed"], tie_break=script["tie_break"]))
        self.pending = {}
        self.versions = itertools.count(1)

    def apply(self, obj):
        metadata = obj["metadata"] | {"resourceVersion": str(next(self.versions))}
        self.engine.apply(parse(obj["kind"], obj | {"metadata": metadata}))

    def play_round(self, changed, deleted, pods):
        """Every pod that is still pending is tried again, so wake-ups are free to differ."""
        for obj in changed + pods:
            self.apply(obj)
        for obj in deleted:
            self.engine.delete(obj["kind"], key(obj))
        self.pending |= {key(pod): pod for pod in pods}
        batch = self.engine.plan([self.engine.get("Pod", name) for name in self.pending])
        decisions = list(self.engine.place(batch))
        return [[decision.pod.key, *self.carry_out(decision)] for decision in decisions]

    def carry_out(self, decision):
        if isinstance(decision, Placed):
            pod = self.pending.pop(decision.pod.key, None)
            # A pod with volumes stays reserved, as while they are provisioned.
            if pod and "volumes" not in pod["spec"]:
                self.apply(pod | {"spec": pod["spec"] | {"nodeName": decision.node}})
            return "placed", decision.node
        if isinstance(decision, Unschedulable):
            victims = sorted(victim.key for victim in decision.victims)
            for victim in victims:
                self.engine.delete("Pod", victim)
            return "preempts" if victims else "unschedulable", decision.nominated_node, victims
        return "failed", decision.message


def play(script):
    player = Player(script)
    return [decision for step in script["rounds"] for decision in player.play_round(**step)]


if __name__ == "__main__":
    json.dump([play(script) for script in json.load(sys.stdin)], sys.stdout)
