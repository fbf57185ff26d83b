"""The rules that differ between versions of Kubernetes, each on both sides of its first version."""

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.workers.engine.scene import (
    Scene,
    claim,
    csi_node,
    edit,
    mounting,
    on,
    profile,
    record,
    storage_class,
    thing,
    volume,
)
from workers.model import ModelError, ServerVersion

HOSTNAME = "kubernetes.io/hostname"


def scene_of(minor, *objects, **options):
    scene = Scene(*objects, **options)
    scene.engine.apply(ServerVersion.of(minor))
    return scene


@pytest.mark.parametrize(
    ("info", "minor"),
    [
        ({"gitVersion": "v1.36.2-eks-4f2d", "minor": "36+"}, 36),
        ({"gitVersion": "v1.35.1+k3s1"}, 35),
        ({"gitVersion": "v1.37.0", "emulationMajor": "1", "emulationMinor": "35"}, 35),
    ],
)
def test_the_version_that_a_server_reports(info, minor):
    assert ServerVersion.read(info).minor == minor


@pytest.mark.parametrize("text", ["", "36", "2.1", "1.x", "1.36x", "1.3600"])
def test_what_is_no_version(text):
    with pytest.raises(ModelError, match="not a Kubernetes version"):
        ServerVersion.parse(text)


@pytest.mark.parametrize(("minor", "treated_as"), [(32, 33), (33, None), (38, None), (340, 38)])
def test_an_unknown_version_gets_a_warning(minor, treated_as):
    warning = ServerVersion.of(minor).warning()
    assert warning.endswith(f"1.{minor} as 1.{treated_as}") if treated_as else warning is None


# Resizes


def cpus(amount):
    return {"cpu": str(amount)}


def resized(*, spec, status=(), init=(), pod_level=None, pod_status=None, infeasible=False):
    """Sizes are in CPUs. A status is a pair of what is allocated and what is applied."""

    def reported(allocated, applied):
        return {"allocatedResources": cpus(allocated), "resources": {"requests": cpus(applied)}}

    def containers(prefix, sizes):
        requests = [{"requests": cpus(size)} if size else {} for size in sizes]
        return [{"name": f"{prefix}{i}", "resources": each} for i, each in enumerate(requests)]

    obj = on("n", "resized")
    obj["spec"]["containers"] = containers("c", spec)
    obj["spec"]["initContainers"] = containers("i", [size for size, _ in init])
    if pod_level:
        obj["spec"]["resources"] = {"requests": cpus(pod_level)}
    obj["status"] = {
        "containerStatuses": [{"name": f"c{i}", **reported(*s)} for i, s in enumerate(status)],
        "initContainerStatuses": [
            {"name": f"i{i}", **reported(*s)} for i, (_, s) in enumerate(init)
        ],
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]
        * infeasible,
        **(reported(*pod_status) if pod_status else {}),
    }
    return obj


RESIZES = {
    # What the pod holds in 1.34, 1.36 and 1.37.
    "settled": (resized(spec=[2], status=[(2, 2)]), (2, 2, 2)),
    "growing": (resized(spec=[3], status=[(1, 1)]), (3, 3, 3)),
    "infeasible": (resized(spec=[9], status=[(2, 1)], infeasible=True), (2, 2, 2)),
    "pod shrinking": (resized(spec=[0], pod_level=1, pod_status=(1, 3)), (1, 3, 3)),
    "pod allocated": (resized(spec=[0], pod_level=1, pod_status=(3, 2)), (1, 3, 3)),
    "pod growing": (resized(spec=[0], pod_level=4, pod_status=(2, 2)), (4, 4, 4)),
    "pod infeasible": (
        resized(spec=[0], pod_level=9, pod_status=(2, 2), infeasible=True),
        (9, 2, 2),
    ),
    "swapping": (resized(spec=[1, 2], status=[(2, 2), (1, 1)]), (4, 4, 3)),
    "init shrinking": (resized(spec=[1], init=[(2, (2, 4))]), (2, 2, 4)),
    "the kubelet's sums": (resized(spec=[1], status=[(1, 1)], pod_status=(2, 3)), (1, 1, 3)),
}


@pytest.mark.parametrize(("obj", "expected"), RESIZES.values(), ids=RESIZES)
def test_what_a_resized_pod_holds(obj, expected):
    held = [record(obj).as_of(minor).held for minor in (34, 36, 37)]
    assert tuple(each.get("cpu") // 1000 for each in held) == expected
    assert tuple(each.nonzero_cpu // 1000 for each in held) == expected


def test_an_upgrade_counts_resized_pods_again_and_wakes_those_that_now_fit():
    swapping, _ = RESIZES["swapping"]
    scene = scene_of(36, node("n", cpu="4"), swapping)
    assert scene.nodes(pod("p", cpu="1")) == [None]
    scene.engine.apply(ServerVersion.of(37))
    assert scene.woken() == ["p"]
    assert scene.nodes(pod("p", cpu="1"), pod("q", cpu="1")) == ["n", None]


def test_a_shrinking_pod_keeps_its_room_until_the_kubelet_has_shrunk_it():
    shrinking, _ = RESIZES["pod shrinking"]
    scene = scene_of(36, node("n", cpu="4"))
    scene.add(shrinking)
    assert scene.nodes(pod("p", cpu="3")) == [None]
    scene.add(resized(spec=[0], pod_level=1, pod_status=(1, 1)))
    assert scene.woken() == ["p"]


# NodeDeclaredFeatures


def with_container(section, **fields):
    return edit(pod("p"), spec={section: [{"name": "x", **fields}]})


RESTART_ALL = {"restartPolicyRules": [{"action": "Restart"}, {"action": "RestartAllContainers"}]}
BIND_OPTIONS = {"volumeMounts": [{"name": "a"}, {"name": "b", "bindMountOptions": ["noexec"]}]}


@pytest.mark.parametrize(
    ("obj", "feature", "since"),
    [
        (with_container("containers", **RESTART_ALL), "RestartAllContainersOnContainerExits", 36),
        (
            with_container("initContainers", **RESTART_ALL),
            "RestartAllContainersOnContainerExits",
            36,
        ),
        (pod("p", hostNetwork=True, hostUsers=False), "UserNamespacesHostNetworkSupport", 36),
        (with_container("containers", **BIND_OPTIONS), "VolumeBindMountOptions", 37),
    ],
)
def test_a_node_must_declare_the_features_that_a_pod_uses(obj, feature, since):
    def declaring(name, *features):
        return edit(node(name), status={"declaredFeatures": features})

    nodes = [node("old"), declaring("other", "Other"), declaring("new", "Other", feature)]
    assert scene_of(since - 1, *nodes).reasons(obj) == {}
    reason = "node(s) didn't match Pod's required features"
    assert scene_of(since, *nodes).reasons(obj) == {"old": reason, "other": reason}
    assert scene_of(since, *nodes).place_by_worker(obj)[0].node == "new"

    scene = scene_of(since, node("old"))
    assert scene.nodes(obj) == [None]
    scene.add(declaring("old", feature))
    assert scene.woken() == ["p"]


@pytest.mark.parametrize(
    "obj",
    [
        pod("p", hostNetwork=True),
        pod("p", hostUsers=False),
        with_container("containers", restartPolicyRules=[{"action": "Restart"}]),
        with_container("containers", volumeMounts=[{"name": "a", "bindMountOptions": []}]),
    ],
)
def test_pods_that_need_no_declared_feature(obj):
    assert scene_of(37, node("old")).nodes(obj) == ["old"]


# Scores


@pytest.mark.parametrize("copies", [1, 40], ids=["node by node", "in bulk"])
def test_balance_is_scored_by_its_improvement_from_1_36(copies):
    usage = {"even": ("2", "2Gi"), "helped": ("1", "5Gi"), "harmed": ("5", "1Gi")}
    objects = []
    for name, (cpu, memory) in usage.items():
        for i in range(copies):
            objects += [
                node(f"{name}{i}", cpu="8", memory="8Gi"),
                on(f"{name}{i}", f"{name}{i}", cpu=cpu, memory=memory),
            ]
    incoming, plugin = pod("p", cpu="3", memory="1Gi"), "NodeResourcesBalancedAllocation"

    def scores(minor):
        by_node = scene_of(minor, *objects).scores(incoming, plugin)
        best = scene_of(minor, *objects, profile=profile(scores={plugin: 1}))
        [decision] = best.place_by_worker(incoming)
        assert decision.ranking[0].scores == {plugin: max(by_node.values())}
        return [by_node[f"{name}0"] for name in usage]

    # Without the pod the balances are 100, 75 and 75.
    assert scores(35) == [87, 87, 62]
    assert scores(36) == [68, 81, 68]


@pytest.mark.parametrize(("minor", "score"), [(35, 0), (36, 48), (37, 24)])
def test_image_volumes_count_for_locality(minor, score):
    images = [{"names": ["weights:latest"], "sizeBytes": 1000 * 2**20}]
    scene = scene_of(minor, edit(node("warm"), status={"images": images}), node("cold"))
    incoming = pod("p", volumes=[{"name": "model", "image": {"reference": "weights"}}])
    assert scene.scores(incoming, "ImageLocality") == {"warm": score, "cold": 0}
    assert record(incoming).spec.volumes is None


def driver(**spec):
    return thing("CSIDriver", "csi.example", spec=spec)


def pool(host, size):
    topology = {"matchLabels": {HOSTNAME: host}}
    return thing(
        "CSIStorageCapacity", host, storageClassName="fast", nodeTopology=topology, capacity=size
    )


def test_storage_is_scored_from_1_37_or_with_a_shape():
    objects = [node("a"), node("b"), node("c"), storage_class(), driver(storageCapacity=True)]
    objects += [pool("a", "100Gi"), pool("b", "40Gi"), pool("c", "100Gi")]
    objects += [claim("one", "10Gi"), claim("two", "20Gi"), volume("local", "16Gi", host="c")]
    incoming = pod("p", volumes=mounting("one", "two"))
    assert set(scene_of(36, *objects).scores(incoming, "VolumeBinding").values()) == {0}
    assert scene_of(37, *objects).scores(incoming, "VolumeBinding") == {"a": 70, "b": 25, "c": 38}

    shape = [{"utilization": 0, "score": 0}, {"utilization": 100, "score": 10}]
    packing = scene_of(34, *objects, profile=profile({"VolumeBinding": {"shape": shape}}))
    assert packing.scores(incoming, "VolumeBinding") == {"a": 30, "b": 75, "c": 62}


def test_each_pod_of_a_batch_is_scored_by_the_volumes_that_are_left():
    objects = [node("a"), node("b"), storage_class(), claim("one"), claim("two")]
    objects += [volume("a1", "10Gi", host="a"), volume("b1", "2Gi", host="b")]
    scene = scene_of(37, *objects, profile=profile(scores={"VolumeBinding": 1}))
    pods = [pod(name, volumes=mounting(name)) for name in ("one", "two")]
    assert scene.nodes(*pods) == ["a", "b"]


def test_a_score_that_the_version_lacks_does_not_lower_the_mean():
    chosen = profile(scores={"TaintToleration": 1, "VolumeBinding": 1})
    for minor, mean in ((36, 100), (37, 50)):
        decision = scene_of(minor, node("a"), node("b"), profile=chosen).one(pod("p"))
        assert decision.ranking[0].total == mean


# Filters and messages


def test_a_driver_may_insist_on_being_installed():
    objects = [node("bare"), node("other"), node("ready"), storage_class(), claim("data")]
    objects += [
        csi_node("ready", None),
        thing("CSINode", "other", spec={"drivers": [{"name": "x"}]}),
    ]
    insisting = driver(preventPodSchedulingIfMissing=True)
    incoming = pod("p", volumes=mounting("data"))
    assert scene_of(37, *objects, driver()).reasons(incoming) == {}
    assert scene_of(35, *objects, insisting).reasons(incoming) == {}
    reason = "csi.example CSI driver is not installed on the node"
    assert scene_of(37, *objects, insisting).reasons(incoming) == {"bare": reason, "other": reason}


@pytest.mark.parametrize("remedy", [csi_node("bare", 5), driver()], ids=["installed", "relents"])
def test_a_pod_that_waits_for_a_driver_is_woken(remedy):
    insisting = driver(preventPodSchedulingIfMissing=True)
    scene = scene_of(37, node("bare"), storage_class(), claim("data"), insisting)
    incoming = pod("p", volumes=mounting("data"))
    assert "1 csi.example CSI driver is not installed on the node" in scene.one(incoming).message
    scene.add(remedy)
    assert scene.woken() == ["p"]
    assert scene.nodes(incoming) == ["bare"]


@pytest.mark.parametrize(
    ("operator", "bound", "value", "tolerates"),
    [
        ("Gt", "900", "950", True),
        ("Gt", "950", "950", False),
        ("Gt", "1000", "950", False),
        ("Lt", "1000", "950", True),
        ("Lt", "950", "950", False),
        ("Gt", "-5", "0", True),
        ("Gt", "1", "0950", False),
        ("Gt", "+1", "950", False),
        ("Gt", "1", "high", False),
        ("Lt", "1", "", False),
        ("Gt", "1", str(2**63), False),
    ],
)
def test_tolerations_that_compare(operator, bound, value, tolerates):
    taint = {"key": "sla", "value": value, "effect": "NoSchedule"}
    scene = scene_of(35, edit(node("n"), spec={"taints": [taint]}))
    toleration = {"key": "sla", "operator": operator, "value": bound}
    assert bool(scene.reasons(pod("p", tolerations=[toleration]))) != tolerates
    assert scene.reasons(pod("p", tolerations=[toleration | {"key": "other"}]))


@pytest.mark.parametrize(
    ("minor", "ending"),
    [
        (36, ""),
        (37, " preemption: found a potential placement for pod on node n, preempting 2 victims"),
    ],
)
def test_the_message_of_a_successful_preemption(minor, ending):
    scene = scene_of(minor, node("n", cpu="2"), on("n", "a", cpu="1"), on("n", "b", cpu="1"))
    message = scene.one(pod("p", cpu="2", priority=10)).message
    assert message == f"0/1 nodes are available: 1 Insufficient cpu.{ending}"


@pytest.mark.parametrize(("minor", "where"), [(36, "n"), (37, None)])
def test_a_gated_pods_nomination_holds_room(minor, where):
    gated = pod("gated", 1, priority=9, schedulingGates=[{"name": "later"}])
    scene = scene_of(minor, node("n", 1), edit(gated, status={"nominatedNodeName": "n"}))
    assert scene.nodes(pod("low", 1)) == [where]


@pytest.mark.parametrize(("minor", "refused"), [(37, []), (38, ["a"])])
def test_a_spread_constraint_with_an_empty_selector_counts_every_pod(minor, refused):
    rule = {"maxSkew": 1, "topologyKey": HOSTNAME, "whenUnsatisfiable": "DoNotSchedule"}
    scene = scene_of(minor, node("a"), node("b"), on("a", "other"))
    empty = pod("p", topologySpreadConstraints=[rule | {"labelSelector": {}}])
    assert list(scene.reasons(empty)) == refused
    assert scene.reasons(pod("absent", topologySpreadConstraints=[rule])) == {}
