"""Each check of devices finds its fault, and blames nothing that Kubernetes allows."""

import pytest

from cluster.lab.audit import Check
from cluster.lab.sandbox import devices, objects
from tests.cluster.lab.audit.story import Story, lease, refused

NODES = [objects.node("a"), objects.node("b")]
CLUSTER = [*NODES, lease(), *devices.equip(NODES, 1)]
UNDEFINED = {"counterSet": "none", "counters": {"memory": {"value": "1"}}}
INVALID_POOL = devices.resource_slice(
    "invalid",
    [devices.device("free"), devices.device("part", consumesCounters=[UNDEFINED])],
    nodeName="a",
)


def granted(name, device="gpu-0", pool="a", pods=(), node=None, **result):
    result |= {"request": "gpu", "driver": devices.DRIVER, "pool": pool, "device": device}
    allocation = {"devices": {"results": [result]}}
    if node:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        allocation["nodeSelector"] = {"nodeSelectorTerms": [term]}
    consumers = [{"resource": "pods", "name": pod, "uid": f"uid-{pod}"} for pod in pods]
    return devices.claim(name) | {"status": {"allocation": allocation, "reservedFor": consumers}}


def share(name, amount):
    return granted(name, "nic", "net", shareID=name, consumedCapacity={"bandwidth": amount})


def test_a_device_given_twice_is_found_though_it_was_given_back():
    story = Story(*CLUSTER)
    story.add(granted("one"), granted("two"), granted("two", pods=["p"]))
    story.delete("one", "ResourceClaim")
    assert story.at_bind() == [(Check.DEVICES, "two")]


def test_a_device_may_pass_from_claim_to_claim_and_be_watched_by_an_admin():
    story = Story(*CLUSTER)
    story.add(granted("one"), granted("admin", adminAccess=True), granted("one", pods=["p", "q"]))
    story.add(devices.claim("one"), granted("two"), granted("elsewhere", pool="b"))
    assert story.at_bind() == []
    assert story.checks().judged[Check.DEVICES] == 4


@pytest.mark.parametrize(
    ("third", "blamed"),
    [(share("c", "2G"), []), (share("c", "2001M"), ["c"]), (granted("c", "nic", "net"), ["c"])],
)
def test_shares_must_fit_the_capacity(third, blamed):
    nic = devices.device("nic", capacity={"bandwidth": "10G"}, allowMultipleAllocations=True)
    story = Story(*CLUSTER, devices.resource_slice("net", [nic], allNodes=True))
    story.add(share("a", "4G"), share("b", "4G"), third)
    assert story.at_bind() == [(Check.DEVICES, name) for name in blamed]


@pytest.mark.parametrize(("second", "blamed"), [("right", []), ("whole", ["two"])])
def test_partitions_must_fit_their_counters(second, blamed):
    def part(name, amount):
        draw = {"counterSet": "card", "counters": {"memory": {"value": amount}}}
        return devices.device(name, consumesCounters=[draw])

    parts = [part("left", "4Gi"), part("right", "4Gi"), part("whole", "8Gi")]
    counters = [{"name": "card", "counters": {"memory": {"value": "8Gi"}}}]
    story = Story(*CLUSTER, devices.resource_slice("mig", parts, sharedCounters=counters))
    story.add(granted("one", "left", "mig"), granted("two", second, "mig"))
    assert story.at_bind() == [(Check.DEVICES, name) for name in blamed]


@pytest.mark.parametrize(
    ("claim", "problem"),
    [
        (granted("c", pods=["p"], node="a"), None),
        (devices.claim("other"), "did not exist"),
        (devices.claim("c"), "was not allocated"),
        (granted("c", pods=["q"]), "was not reserved for it"),
        (granted("c", pods=["p"], node="b"), "was allocated for other nodes"),
        (granted("c", pool="b", pods=["p"]), "which the node does not reach"),
    ],
)
def test_a_pod_is_bound_only_with_its_devices(claim, problem):
    story = Story(*CLUSTER)
    story.add(claim)
    story.place(devices.pod("p", "c"), "a")
    found = [(each.check, problem in each.message) for each in story.checks().violations]
    assert found == ([(Check.CLAIMS, True)] if problem else [])


@pytest.mark.parametrize("pod_left", [False, True])
def test_a_claim_stays_with_its_bound_pod(pod_left):
    story = Story(*CLUSTER)
    story.add(granted("c", pods=["p"]))
    story.place(devices.pod("p", "c"), "a")
    if pod_left:
        story.delete("p")
    story.add(devices.claim("c"))
    assert story.at_bind() == ([] if pod_left else [(Check.CLAIMS, "p")])


def test_an_extended_resource_that_a_claim_serves_is_not_asked_of_the_node():
    mapping = {"containerName": "main", "resourceName": "example.com/gpu", "requestName": "gpu"}
    served = {"resourceClaimName": "c", "requestMappings": [mapping]}
    pod = objects.pod("p", resources={"example.com/gpu": 1})
    story = Story(*CLUSTER)
    story.add(granted("c", pods=["p"]))
    story.place(pod | {"status": {"extendedResourceClaimStatus": served}}, "a")
    story.commit()
    assert story.at_bind() == story.at_end() == []
    assert story.checks().judged[Check.CLAIMS] == 1


@pytest.mark.parametrize(
    ("given", "would_fit"),
    [
        ([devices.claim("c")], True),
        ([devices.claim("c"), granted("x")], True),
        ([devices.claim("c"), granted("x"), granted("y", pool="b")], False),
        ([devices.claim("c", devices.request(count=2))], False),
        ([devices.claim("c", devices.request("gpu", "false"))], False),
        ([devices.claim("c", devices.request(of="missing"))], False),
        ([devices.claim("c"), devices.device_class(devices.DRIVER, "false")], False),
        ([devices.claim("c"), {"kind": "DeviceTaintRule", "metadata": {"name": "all"}}], False),
        ([], False),
        ([devices.claim("c"), granted("x"), granted("y", pool="b"), INVALID_POOL], False),
    ],
)
def test_would_fit_is_said_only_of_plain_claims_and_free_devices(given, would_fit):
    story = Story(*CLUSTER, *given, refused(devices.pod("p", "c")))
    assert story.at_end() == ([(Check.WOULD_FIT, "p")] if would_fit else [])


@pytest.mark.parametrize(
    ("given", "lost"),
    [([devices.claim("c")], True), ([], False), ([granted("c", pods=["p"])], False)],
)
def test_a_pod_may_wait_only_for_its_claim_or_its_devices(given, lost):
    story = Story(*CLUSTER, *given, devices.pod("p", "c"))
    assert story.at_end() == ([(Check.LOST_POD, "p")] if lost else [])


@pytest.mark.parametrize(("given", "lost"), [([], False), ([granted("c", pods=["p"])], True)])
def test_a_pod_is_in_no_queue_only_while_it_lacks_a_claim(given, lost):
    story = Story(*CLUSTER, *given, devices.pod("p", "c"))
    assert story.at_end({}) == ([(Check.LOST_POD, "p")] if lost else [])
