"""VolumeBinding's score, which 1.37 turns on, beside a kube-scheduler that has its gate on."""

import random

import pytest

from cluster.lab.sandbox.objects import HOSTNAME, node, pod
from tests.differential import berth_engine, kube_scheduler
from tests.differential.upload import GATE
from tests.e2e import storage
from workers.model import ServerVersion

NODES = [f"n{i}" for i in range(8)]
CLASSES = ("late", "later")
SHAPE = [{"utilization": 10, "score": 1}, {"utilization": 40, "score": 9}, {"utilization": 90}]


def generate(dice):
    """Each pod has classes of its own, so that no pod's score depends on where another went."""
    objects, pods = [storage.csi_driver(), *map(node, NODES)], []
    for number in range(6):
        classes = [f"{name}-{number}" for name in CLASSES]
        for name in classes:
            objects.append(storage.storage_class(name))
            for host in NODES:
                pool = storage.capacity(f"{dice.randint(20, 90)}Gi")
                pool["metadata"]["name"] = f"{name}-{host}"
                pool |= {
                    "storageClassName": name,
                    "nodeTopology": {"matchLabels": {HOSTNAME: host}},
                }
                objects.append(pool)
            for index in range(dice.randint(0, 4)):
                volume = storage.volume(f"{name}-{index}", dice.choice(NODES))
                size = f"{dice.randint(2, 15) * 4 + index}Gi"
                volume["spec"] |= {"storageClassName": name, "capacity": {"storage": size}}
                objects.append(volume)
        claims = [f"claim-{number}-{index}" for index in range(dice.randint(1, 3))]
        for name, size in zip(claims, dice.sample(range(1, 20), len(claims)), strict=True):
            claim = storage.claim(name)
            claim["spec"]["storageClassName"] = dice.choice(classes)
            claim["spec"]["resources"]["requests"]["storage"] = f"{size}Gi"
            objects.append(claim)
        volumes = storage.mounts(*claims)
        pods.append(pod(f"p{number}", volumes=volumes, scheduler="default-scheduler"))
    return objects, pods


@pytest.mark.parametrize("shape", [None, SHAPE], ids=["default", "shaped"])
def test_the_scores_are_kube_schedulers(sandbox, monkeypatch, shape):
    objects, pods = generate(random.Random(1 if shape else 0))
    for obj in objects:
        sandbox.api.create(obj)
        if obj["kind"] == "PersistentVolume":
            sandbox.api.patch(obj["kind"], obj["metadata"]["name"], obj, subresource="status")
    for each in pods:
        sandbox.api.create(each | {"spec": each["spec"] | {"schedulingGates": GATE}})

    plugin_config = [{"name": "VolumeBinding", "args": {"shape": shape}}] if shape else []
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"schedulerName": "default-scheduler", "pluginConfig": plugin_config}],
    }
    flags = [*kube_scheduler.FLAGS, "--feature-gates=StorageCapacityScoring=true"]
    monkeypatch.setattr(kube_scheduler, "FLAGS", flags)
    real = kube_scheduler.KubeScheduler(sandbox, config)
    engine = berth_engine.new_engine(config, objects + pods)
    engine.apply(ServerVersion.of(37))

    def of_volume_binding(scores):
        return {host: by_plugin.get("VolumeBinding", 0) for host, by_plugin in scores.items()}

    seen = set()
    try:
        for each in pods:
            theirs = of_volume_binding(real.attempt(each).verdict.scores)
            ours = engine.evaluate(engine.get("Pod", f"default/{each['metadata']['name']}"))
            assert of_volume_binding(ours.scores) == theirs
            seen.update(theirs.values())
    finally:
        real.close()
    assert len(seen) > 10
