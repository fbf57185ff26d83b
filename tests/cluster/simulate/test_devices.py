"""`berth simulate` plays the ResourceClaim controller."""

import json

from cluster.lab.sandbox import devices as d
from cluster.lab.sandbox import objects as o
from tests.support.simulate import placements, refusal, run, running, simulate, stored

NODES = [o.node("a"), o.node("b")]
CLUSTER = [*NODES, *d.equip(NODES, 1), d.template("gpu")]


def trainers(replicas, **fields):
    return o.deployment(d.pod("train", templates=["gpu"], **fields), replicas)


def given(answer):
    return sorted(device for pod in answer["pods"] for device in pod.get("devices", ()))


def holder(node, cpu=1):
    """A running pod and the claim that was made for it, as a dump has them."""
    pod = running("old", node, cpu, "ReplicaSet/gone")
    pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]
    pod["status"] = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "old-gpu"}]}
    claim = stored(d.claim("old-gpu"))
    owner = {"kind": "Pod", "name": "old", "uid": "uid-old", "controller": True}
    claim["metadata"]["ownerReferences"] = [owner]
    result = {"request": "gpu", "driver": d.DRIVER, "pool": node, "device": "gpu-0"}
    claim["status"] = {
        "allocation": {"devices": {"results": [result]}},
        "reservedFor": [{"resource": "pods", "name": "old", "uid": "uid-old"}],
    }
    return pod, claim


def test_each_replica_gets_a_claim_and_a_device_of_its_own():
    answer = simulate(*CLUSTER, trainers(3))
    assert given(answer) == [f"{d.DRIVER}/a/gpu-0", f"{d.DRIVER}/b/gpu-0"]
    assert "2 cannot allocate all claims" in answer["pods"][-1]["message"]


def test_pods_of_one_claim_share_its_node():
    placed = placements(*CLUSTER, d.claim("c"), d.pod("p", "c"), d.pod("q", "c"))
    assert placed["p"] == placed["q"] is not None


def test_added_nodes_have_devices_too():
    answer = simulate(*CLUSTER, trainers(5), args=["--add-nodes", "a=auto"])
    assert answer["auto"]["copies"] == {"a": 3}
    assert len(set(given(answer))) == 5


def test_a_dump_holds_its_devices_even_without_its_pods():
    _, claim = holder("a")
    assert given(simulate(*CLUSTER, claim, trainers(2))) == [f"{d.DRIVER}/b/gpu-0"]


def test_a_moved_pod_gets_a_new_claim():
    for flag in ("--remove-nodes", "--fail-nodes"):
        assert given(simulate(*CLUSTER, *holder("a"), args=[flag, "a"])) == [f"{d.DRIVER}/b/gpu-0"]


def test_a_victim_gives_its_device_back_and_gets_another():
    urgent = o.pod("urgent", 4, priorityClassName="high", nodeSelector={o.HOSTNAME: "a"})
    answer = simulate(*CLUSTER, *holder("a"), o.priority_class("high", 9), urgent)
    assert given(answer) == [f"{d.DRIVER}/b/gpu-0"]


def test_a_class_serves_an_extended_resource():
    extended = d.device_class("extended", extendedResourceName="example.com/gpu")
    pods = o.deployment(o.pod("p", resources={"example.com/gpu": 1}), 3)
    assert len(set(given(simulate(*CLUSTER, extended, pods)))) == 2


def test_what_is_missing_misspelt_or_too_old_is_named():
    old = d.template("gpu") | {"apiVersion": "resource.k8s.io/v1beta1"}
    answer = simulate(*NODES, old, trainers(1))
    assert answer["unchecked"][0]["reason"] == "only resource.k8s.io/v1 is read"
    notes = "\n".join(answer["notes"])
    assert "no ResourceClaimTemplate default/gpu" in notes
    assert "resourceslices" in notes
    assert 'did you mean "count"' in refusal(*CLUSTER, d.claim("c", d.request(cuont=2)))


def test_a_live_cluster_has_devices(sandbox):
    sandbox.api.create_many([*CLUSTER, d.pod("p", templates=["gpu"])])
    result = run("--kubeconfig", sandbox.kubeconfig, "--json")
    assert len(given(json.loads(result.stdout))) == 1
