"""What a pod waits for, and how pods are grouped."""

import pytest

from cluster.coordination.queues import RecordedDecision
from cluster.explain import waiting
from cluster.explain.groups import Grouping
from cluster.explain.snapshot import Snapshot
from cluster.lab.sandbox.objects import node, pod
from tests.workers.engine.scene import Scene, claim, edit, mounting, record, storage_class, volume
from tests.workers.plugins.gangs import members
from workers.model.storage import SELECTED_NODE

SELECTED = edit(claim("data"), metadata={"annotations": {SELECTED_NODE: "n"}})
POD = record(pod("p", volumes=mounting("data")))
PROVISIONER = "the provisioner csi.example to make a volume for the claim default/data"


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([storage_class(), SELECTED], PROVISIONER),
        ([storage_class(volumeBindingMode="Immediate"), claim("data")], PROVISIONER),
        (
            [claim("data")],
            "the claim default/data to be bound to a volume (there is no StorageClass fast)",
        ),
        ([storage_class(), claim("data")], None),  # the claim waits for the scheduler
        ([storage_class(), claim("data", volume="disk")], None),
    ],
)
def test_what_the_claims_alone_tell(objects, expected):
    found = waiting.waiting_of(POD, Scene(*objects).engine.get, "", None)
    assert (found and found.waiting_for) == expected


def test_the_time_waited_comes_from_the_best_source():
    find = Scene(storage_class(), SELECTED).engine.get

    def first_line(decision, selected_at):
        found = waiting.waiting_of(POD, find, "n", decision, selected_at)
        return waiting.section(found, now=1200).lines[0]

    after_failover = {"node": "n", "at": 1195, "epoch": 2, "attempts": 2, "feasible": 1}
    plain = RecordedDecision(**after_failover, ranking=())
    told = RecordedDecision(**after_failover, ranking=(), waiting_for="X", waiting_since=60)
    assert first_line(told, {"default/data": 600}) == "For 19 min, it has been waiting for: X."
    assert first_line(plain, {"default/data": 600}).startswith("For 10 min,")
    assert first_line(plain, {}).startswith("For up to 20 min,")


def test_a_volume_that_ties_the_pod_to_a_node_is_named():
    find = Scene(claim("data", volume="disk"), volume("disk", host="n")).engine.get
    assert list(waiting.volume_ties(POD, find)) == [
        "Its claim data has the volume disk, on nodes with kubernetes.io/hostname=n."
    ]


def refused(name, message):
    condition = {"type": "PodScheduled", "reason": "Unschedulable", "message": message}
    return record(edit(pod(name), status={"conditions": [condition]}))


def test_messages_that_differ_only_in_their_counts_are_one_cause():
    grouping = Grouping()
    for nodes in (3, 40):
        message = (
            f"0/{nodes} nodes are available: 1 node(s) had untolerated taint(s), {nodes - 1} "
            f"Insufficient cpu. preemption: 0/{nodes} nodes are available: {nodes} No victims."
        )
        grouping.add(refused(f"p{nodes}", message), None)
    [cause] = grouping.causes()
    assert cause.cause == "Had untolerated taint(s), Insufficient cpu"
    assert [(group.pod, group.count) for group in cause.workloads] == [("default/p3", 2)]


@pytest.mark.parametrize("reason", ["Cannot allocate all claims", "No seat. Ask for one"])
@pytest.mark.parametrize(
    "remarks",
    [
        "",
        " still not schedulable",
        " still not schedulable, preemption: 0/2 nodes are available: 2 No victims.",
        " deallocation of ResourceClaim completed, preemption: not eligible. It has no priority.",
    ],
)
def test_a_cause_is_the_filters_reason_without_what_post_filters_added(reason, remarks):
    message = f"0/2 nodes are available: 2 {reason}.{remarks}"
    assert Grouping().cause_of(refused("p", message), None).text == reason


@pytest.mark.parametrize("start", ["", "0/2 nodes are available: "])
@pytest.mark.parametrize("reason", ["Must be a number of pods, 1 or more: 'two'", "Seats: 3 left"])
def test_a_cause_keeps_the_numbers_that_count_no_nodes(start, reason):
    assert Grouping().cause_of(refused("p", f"{start}{reason}."), None).text == reason


def test_a_gangs_members_name_the_one_whose_volume_they_wait_for():
    head, worker = members("g", 2, cpu=1)
    pods = [edit(head, spec={"volumes": mounting("data")}), worker, *members("other", 1)]
    snapshot = Snapshot(Scene().engine.config)
    for obj in (node("n", 8), storage_class(), SELECTED, *pods):
        snapshot.engine.apply(record(obj))
    decision = RecordedDecision(node="n", at=1, epoch=1, attempts=1, feasible=1, ranking=())
    snapshot.hold_recorded({record(each).uid: decision for each in pods})
    waits = [snapshot.waiting(record(each)) for each in pods]
    assert [each.waiting_for for each in waits] == [
        PROVISIONER,
        f"default/g0, of the same gang, which waits for {PROVISIONER}",
        "its bind to complete",
    ]
    assert waiting.section(waits[1], now=9).lines[-1].endswith("describe pvc -n default data")
