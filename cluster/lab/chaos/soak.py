"""Creates and deletes many pods, and checks that nothing grows with their number."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import psutil

from cluster.lab.chaos.rig import Report, Rig, Settings
from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.api import Object, in_parallel

PODS = 100_000
NODES = 100
_WAVE = 1000
_SAMPLES = 10
_TOLERATIONS, _NODE_LABELS, _RELABELLED_PER_WAVE = 1000, 100, 20
# From the half-way sample to the last, a figure may grow by this share plus this much.
_SHARE, _SLACK = 0.02, 2

Sample = dict[str, float]


def soak(settings: Settings) -> Report:
    """Create and delete 100,000 pods. Memory and Redis's key count must level off."""
    total = settings.pods or PODS
    nodes = settings.nodes or NODES
    marks = [total * step // _SAMPLES for step in range(1, _SAMPLES + 1)]
    samples: list[Sample] = []
    fleet = objects.fleet(nodes, cpu=1000, pods=_WAVE)
    with Rig(settings, fleet, Sandbox()) as rig:
        with rig.recording_failure():
            done = 0
            for mark in marks:
                while done < mark:
                    wave = range(done, min(done + _WAVE, mark))
                    _relabel(rig, fleet, wave.start)
                    _pass_through(rig, [pod(number) for number in wave])
                    done = wave.stop
                    settings.on_progress(done, total)
                samples.append(_sample(rig, done))
            rig.failures += growth(samples[_SAMPLES // 2 - 1], samples[-1])
        rig.tables["After each tenth, with no pod left"] = [dict(sample) for sample in samples]
        return rig.report()


def pod(number: int) -> Object:
    """Labels, selectors and sizes never repeat for long, so any cache keyed by them must forget."""
    labels = {"app": f"app-{number // 10}"}
    rules: dict[str, Any] = {}
    if number // 10 % 5 == 1:
        rules["affinity"] = objects.pod_anti_affinity(labels)
    elif number // 10 % 5 == 2:
        rules["topologySpreadConstraints"] = [objects.spread(labels)]
    if number % 49 == 0:  # bulky, and of every kind in turn
        keys = (f"example.com/{number}-{i}" for i in range(_TOLERATIONS))
        rules["tolerations"] = [{"key": key, "operator": "Exists"} for key in keys]
    cpu = "2000" if number % 50 == 0 else "100m"  # one in fifty fits nowhere
    return objects.pod(f"pod-{number}", cpu, f"{1024 + number // 10}Ki", labels=labels, **rules)


def new_labels(node: Object, number: int) -> Object:
    """The node's own labels, and many that no node has had."""
    name = node["metadata"]["name"]
    new = {f"example.com/{name}-{number}-{i}": f"{number}-{i}" for i in range(_NODE_LABELS)}
    return dict(node["metadata"]["labels"]) | new


def _relabel(rig: Rig, fleet: list[Object], number: int) -> None:
    for node in fleet[:_RELABELLED_PER_WAVE]:
        patch = [{"op": "replace", "path": "/metadata/labels", "value": new_labels(node, number)}]
        rig.api.patch("Node", node["metadata"]["name"], patch, strategy="json")


def _pass_through(rig: Rig, pods: list[Object]) -> None:
    rig.api.create_many(pods)
    rig.wait(
        lambda: len(rig.pods.bound) + len(rig.pods.unschedulable) == len(pods), "a wave of pods"
    )
    in_parallel(partial(rig.api.delete, "Pod"), [each["metadata"]["name"] for each in pods])
    rig.wait(lambda: rig.pods.snapshot() == ([], []), "the wave to be deleted")


def _sample(rig: Rig, pods: int) -> Sample:
    rig.check_members()
    redis = rig.sandbox.redis_servers.client()
    rig.wait(lambda: not redis.exists(rig.sandbox.key("pods")), "the queues to empty")
    memory: Any = redis.info("memory")
    sample: Sample = {"pods": pods, "Redis keys": redis.dbsize()}
    sample["Redis MiB"] = _mebibytes(memory["used_memory"])
    for member in rig.members:
        sample[f"{member.id} MiB"] = _mebibytes(psutil.Process(member.pid).memory_info().rss)
    return sample


def growth(half_way: Sample, last: Sample) -> Iterator[str]:
    for name, before in half_way.items():
        if name != "pods" and last[name] > before * (1 + _SHARE) + _SLACK:
            yield f"{name} grew from {before} to {last[name]} in the second half"


def _mebibytes(size: int) -> float:
    return round(size / (1 << 20), 1)
