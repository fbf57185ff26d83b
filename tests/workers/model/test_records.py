import copy
import gc
import random
import weakref

import pytest

from cluster.lab.sandbox.objects import node, node_affinity, pod, pod_anti_affinity, spread, taint
from tests.workers.engine.scene import claim, edit, mounting, record, storage_class, thing, volume
from workers.model import KINDS, ModelError, Record, parse


def container(cpu=None, name="c", **fields):
    return {"name": name, "resources": {"requests": {} if cpu is None else {"cpu": cpu}}, **fields}


def sidecar(cpu):
    return container(cpu, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "real", "nonzero"),
    [
        ({"containers": [container(1), container(2)]}, 3000, 3000),
        ({"containers": [container(1)], "initContainers": [container(3)]}, 3000, 3000),
        # An init container runs beside the sidecars before it only: max(1 + 2, 2 + 3), then 3.
        ({"containers": [container(1)], "initContainers": [sidecar(2), container(3)]}, 5000, 5000),
        ({"containers": [container(1)], "initContainers": [container(3), sidecar(2)]}, 3000, 3000),
        ({"containers": [container(1)], "overhead": {"cpu": "250m"}}, 1250, 1250),
        ({"containers": [container(2)], "resources": {"requests": {"cpu": 3}}}, 3000, 3000),
        # The sum is rounded up, not each part.
        ({"containers": [container("400u"), container("400u")]}, 1, 1),
        # Only an absent request gets the default of 100m.
        ({"containers": [container(), container(0), container()]}, 0, 200),
    ],
)
def test_requests(spec, real, nonzero):
    requests = record(thing("Pod", "p", spec=spec)).spec.requests
    assert (requests.get("cpu"), requests.nonzero_cpu) == (real, nonzero)


@pytest.mark.parametrize(
    ("asked", "has", "reason", "held"),
    [(1, 2, "", 2000), (3, 2, "Deferred", 3000), (3, 2, "Infeasible", 2000)],
)
def test_a_resizing_pod_holds_the_larger_size_unless_that_is_infeasible(asked, has, reason, held):
    status = {
        "containerStatuses": [container(has, "main")],
        "conditions": [{"type": "PodResizePending", "reason": reason}],
    }
    parsed = record(edit(pod("p", asked), status=status))
    assert (parsed.held.get("cpu"), parsed.spec.requests.get("cpu")) == (held, asked * 1000)


def test_replicas_share_their_parts_and_escape_the_collector():
    def replica(i):
        token = [{"name": f"kube-api-access-{i}", "projected": {}}]
        return record(pod(f"p{i}", labels={"app": "x"}, nodeName=f"n{i}", volumes=token))

    a, b = replica(1), replica(2)
    assert a.spec is b.spec
    assert a.labels is b.labels
    assert not gc.is_tracked(a)


def test_a_spec_is_shared_only_while_a_pod_has_it():
    obj = pod("p", tolerations=[{"key": f"key-{i}"} for i in range(5000)])
    first = record(obj)
    assert record(obj).spec is first.spec
    spec = weakref.ref(first.spec)
    del first
    assert spec() is None


@pytest.mark.parametrize(
    ("condition", "status", "keys"),
    [
        ("Ready", "True", []),
        ("Ready", "False", ["not-ready"]),
        ("Ready", "Unknown", ["unreachable"]),
        ("DiskPressure", "True", ["disk-pressure"]),
        ("MemoryPressure", "True", ["memory-pressure"]),
        ("PIDPressure", "True", ["pid-pressure"]),
        ("PIDPressure", "False", []),
    ],
)
def test_node_conditions_act_as_taints(condition, status, keys):
    parsed = record(edit(node("n"), status={"conditions": [{"type": condition, "status": status}]}))
    assert [str(t) for t in parsed.taints] == [f"node.kubernetes.io/{k}:NoSchedule" for k in keys]


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        (pod("p", "lots"), r"^spec.containers\[0\].resources.requests.cpu: 'lots' is not a"),
        (pod("p", "-1"), "cpu: must not be negative"),
        (pod("p", priority="high"), "^spec.priority: Expected `int`"),
        (pod("p", affinity=node_affinity("zone")), r"matchExpressions\[0\].values: must not be"),
        (pod("p", topologySpreadConstraints=[spread({}, max_skew=0)]), "maxSkew"),
        (node("n", taints=[taint("a", "Sometimes")]), r"^spec.taints\[0\].effect"),
        (thing("Pod", "p", {"creationTimestamp": "noon"}), "^metadata.creationTimestamp"),
        ({"kind": "Pod", "metadata": {}}, "^metadata: .*`name`"),
    ],
)
def test_a_mistake_is_named_by_its_field(obj, message):
    with pytest.raises(ModelError, match=message):
        record(obj)


@pytest.mark.parametrize("kind", KINDS)
def test_nulls_and_unknown_fields_are_ignored(kind):
    bare = {"metadata": {"name": "x"}}
    noisy = {"metadata": {"name": "x", "labels": None}, "spec": None, "future": {"a": 1}}
    assert parse(kind, noisy) == parse(kind, bare)


def test_damaged_objects_give_a_record_or_a_model_error():
    rich = pod(
        "p",
        memory="1Gi",
        host_port=80,
        affinity=node_affinity("a", "b") | pod_anti_affinity({"a": "b"}, weight=5),
        topologySpreadConstraints=[spread({"a": "b"})],
        volumes=mounting("c"),
    )
    samples = [rich, node("n", taints=[taint("a")]), claim("c"), volume("v", host="n")]
    samples.append(storage_class())
    junk = [None, "", "x", -1, 2**70, 1e308, float("nan"), True, [], [None], {}, {1: 2}, "\ud800"]
    dice, outcomes = random.Random(1), set()
    for _ in range(3000):
        sample = dice.choice(samples)
        obj = part = copy.deepcopy(sample)
        while True:
            key = dice.choice(list(part) if isinstance(part, dict) else range(len(part)))
            if not (part[key] and isinstance(part[key], dict | list)) or dice.random() < 0.1:
                break
            part = part[key]
        part[key] = dice.choice(junk)
        try:
            outcomes.add(isinstance(parse(sample["kind"], obj), Record))
        except ModelError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
