"""No 1.37 server is at hand, so the client's models of its API stand in as the schema."""

from kubernetes import client

from cluster.lab.sandbox.objects import node
from tests.workers.engine.scene import Scene, on, record
from workers.model.gangs import GangSpec


def pod_group():
    spec = client.V1beta1PodGroupSpec(
        scheduling_policy=client.V1beta1PodGroupSchedulingPolicy(
            gang=client.V1beta1GangSchedulingPolicy(min_count=1)
        ),
        scheduling_constraints=client.V1beta1PodGroupSchedulingConstraints(
            topology=[client.V1beta1TopologyConstraint(key="rack")]
        ),
        disruption_mode=client.V1beta1DisruptionMode(all={}),
        priority=7,
        priority_class_name="high",
        preemption_policy="Never",
    )
    group = client.V1beta1PodGroup(metadata=client.V1ObjectMeta(name="g"), spec=spec)
    return client.ApiClient().sanitize_for_serialization(group) | {"kind": "KubernetesPodGroup"}


def test_its_fields_are_read_under_their_upstream_names():
    assert record(pod_group()).spec == GangSpec(
        min_member=1,
        priority=7,
        priority_class="high",
        may_preempt=False,
        topology="rack",
        evicted_whole=True,
    )


def test_the_status_that_berth_writes_has_the_upstream_shape():
    scene = Scene(node("n"), pod_group(), on("n", "p", schedulingGroup={"podGroupName": "g"}))
    [write] = scene.engine.status_writes()
    [condition] = client.V1beta1PodGroupStatus.from_dict(write.patch["status"]).conditions
    assert (condition.type, condition.status) == ("PodGroupInitiallyScheduled", "True")
    assert write.patch["status"]["conditions"][0].keys() <= set(condition.attribute_map.values())
    assert write.subresource == "status"
