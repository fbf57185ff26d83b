"""Which devices a pod's claims get, and what is then written."""

from collections import Counter

import pytest

from cluster.lab.sandbox.objects import node
from tests.support.devices import DRIVER, claim, device, device_class, offer, user, wanting
from tests.workers.engine.scene import Scene, edit, profile, record, thing
from workers.engine import Failed, Placed, Unschedulable
from workers.framework.points import Failure, Ready, Waiting
from workers.model import ServerVersion
from workers.model.claims import CLAIMS_BEHIND, FINALIZER, DeviceUse, OpenClaimIntent

ALL = {"allocationMode": "All"}
TAINT = {"key": "broken", "effect": "NoSchedule"}
NUMA = f"{DRIVER}/numa"
SHARED = {
    "allowMultipleAllocations": True,
    "capacity": {
        "memory": {
            "value": "10Gi",
            "requestPolicy": {"default": "2Gi", "validRange": {"min": "2Gi", "step": "2Gi"}},
        }
    },
}


def memory(amount):
    return wanting(capacity={"requests": {"memory": amount}})


def part(name, units):
    drawn = {"counterSet": "card", "counters": {"units": {"value": units}}}
    return device(name, {"consumesCounters": [drawn]})


class Devices(Scene):
    def __init__(self, *objects, **options):
        super().__init__(node("n1"), device_class(), *objects, **options)

    def ask(self, *requests, name="c", **devices):
        """The decision for a new pod with a new claim, which has its finalizer."""
        self.add(edit(claim(name, *requests, **devices), metadata={"finalizers": [FINALIZER]}))
        return self.one(user(name))

    def written(self):
        [write] = self.engine.claim_writes(())
        return write.patch["status"]

    def get(self, *requests, **options):
        decision = self.ask(*requests, **options)
        if not isinstance(decision, Placed):
            assert "cannot allocate all claims" in decision.message
            return None
        return " ".join(r["device"] for r in self.written()["allocation"]["devices"]["results"])

    def show(self, name, **status):
        self.add(edit(claim(name), status=status))


FOUR = [device("a", numa=0), device("b", numa=1), device("c", numa=1), device("d", numa=True)]


@pytest.mark.parametrize(
    ("requests", "constraints", "expected"),
    [
        ([wanting(count=2)], [], "a b"),
        ([wanting(count=5)], [], None),
        ([wanting(**ALL)], [], "a b c d"),
        ([wanting("false", **ALL)], [], None),
        ([wanting(), wanting("$.numa == 0")], [], "b a"),
        ([wanting(), wanting(**ALL)], [], None),
        ([wanting(count=2)], [{"matchAttribute": NUMA}], "b c"),
        ([wanting(count=3)], [{"matchAttribute": NUMA}], None),
        ([wanting(count=3)], [{"distinctAttribute": NUMA}], "a b d"),
        ([wanting()], [{"matchAttribute": f"{DRIVER}/absent"}], None),
        ([wanting(), [wanting(count=2)]], [{"matchAttribute": NUMA, "requests": ["r1"]}], "a b c"),
        ([[wanting(count=4), wanting()], wanting()], [], "a b"),
        ([[wanting(count=40), wanting(**ALL)]], [], "a b c d"),
    ],
)
def test_the_first_solution(requests, constraints, expected):
    assert Devices(offer("n1", *FOUR)).get(*requests, constraints=constraints) == expected


def test_devices_are_taken_until_their_claims_let_go():
    scene = Devices(offer("n1", "a", "b"))
    assert scene.get(wanting(), name="first") == "a"
    assert scene.get(wanting(**ALL), name="all") is None
    assert scene.get(wanting(adminAccess=True, **ALL), name="admin") == "a b"
    assert scene.get(wanting(), name="second") == "b"
    assert scene.get(wanting(), name="third") is None
    assert scene.woken() == []
    scene.engine.release("default/first")
    assert scene.woken() == ["third"]


def test_only_the_newest_generation_counts_and_incomplete_pools_are_skipped_since_1_35():
    scene = Devices(offer("n1", "old"), offer("n1", "a", "b", name="new", generation=2, slices=2))
    assert scene.get(wanting(**ALL), name="all") is None
    assert scene.get(name="one") == "a"
    scene.engine.apply(ServerVersion.of(35))
    assert scene.get(name="two") is None


def test_taints_and_taint_rules_need_tolerations():
    scene = Devices(offer("n1", device("a", {"taints": [TAINT]}), "b", "c"))
    rule = thing("DeviceTaintRule", "r", spec={"deviceSelector": {"device": "b"}, "taint": TAINT})
    scene.add(rule)
    assert scene.get(name="plain") == "c"
    tolerant = wanting(count=2, tolerations=[{"key": "broken", "operator": "Exists"}])
    assert scene.get(tolerant, name="tolerant") == "a b"


@pytest.mark.parametrize("limit", [{}, {"tolerationSeconds": 0}, {"tolerationSeconds": 30}])
def test_an_allocation_carries_what_the_kubelet_and_the_eviction_controller_read(limit):
    scene = Devices(offer("n1", "a", skipNodeOperations=["NodePrepareResources"]))
    tolerations = [{"key": "broken", "operator": "Exists", "effect": "NoExecute", **limit}]
    scene.ask(wanting(tolerations=tolerations))
    allocation = scene.written()["allocation"]
    [result] = allocation["devices"]["results"]
    assert result["tolerations"] == tolerations
    assert result["skipNodeOperations"] == ["NodePrepareResources"]
    assert "allocationTimestamp" in allocation


@pytest.mark.parametrize("own_slice", [False, True])
def test_partitions_share_their_counters(own_slice):
    counters = {"sharedCounters": [{"name": "card", "counters": {"units": {"value": 4}}}]}
    parts = [part("whole", 4), part("half-0", 2), part("half-1", 2)]
    scene = Devices(offer("n1", *parts, **counters))
    if own_slice:
        scene.add(offer("n1", *parts, slices=2), offer("n1", name="x", slices=2, **counters))
    assert scene.get(wanting(count=2), name="both") == "half-0 half-1"
    assert scene.get(name="more") is None


def test_capacity_is_rounded_up_and_shared():
    scene = Devices(offer("n1", device("a", SHARED)))
    scene.ask(memory("3Gi"), wanting())
    first, second = scene.written()["allocation"]["devices"]["results"]
    assert [first["consumedCapacity"], second["consumedCapacity"]] == [
        {"memory": "4Gi"},
        {"memory": "2Gi"},
    ]
    assert first["shareID"] != second["shareID"]
    assert scene.get(memory("5Gi"), name="large") is None
    assert scene.get(memory("4Gi"), name="rest") == "a"


def test_the_allocation_says_where_it_works_and_how_to_configure_it():
    def config(value, **fields):
        return {"opaque": {"driver": DRIVER, "parameters": {"from": value}}, **fields}

    zone = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "z", "operator": "Exists"}]}]}
    scene = Devices(offer("net", "a", nodeSelector=zone), device_class(config=[config("class")]))
    scene.add(edit(node("n2"), metadata={"labels": {"z": "1"}}))
    own = [config("unchosen", requests=["r0/s0"]), config("parent", requests=["r0"])]
    assert scene.ask([wanting(count=2), wanting()], config=own).node == "n2"
    allocation = scene.written()["allocation"]
    assert allocation["nodeSelector"]["nodeSelectorTerms"][0]["matchExpressions"][0]["key"] == "z"
    assert allocation["devices"]["config"] == [
        config("class", source="FromClass", requests=["r0/s1"]),
        config("parent", source="FromClaim", requests=["r0"]),
    ]


def test_earlier_subrequests_are_preferred_since_1_35():
    scene = Devices(node("n2"), offer("n1", "a"), offer("n2", "a", "b"))
    scene.add(claim("c", [wanting(count=2), wanting()]))
    assert scene.scores(user("c"), "DynamicResources") == {"n1": 0, "n2": 0}
    scene.engine.apply(ServerVersion.of(35))
    assert scene.scores(user("c"), "DynamicResources") == {"n1": 87, "n2": 100}


def test_a_faulty_selector_counts_only_on_a_node_that_is_otherwise_fit():
    scene = Devices(node("n2"), offer("n1", device("a", gb=80)), offer("n2", "bare"))
    failed = scene.ask(wanting("true", "$.gb > 1"))
    assert isinstance(failed, Failed)
    assert "claim default/c: selector #1: CEL runtime error: no such key: gb" in failed.message
    scene.add(edit(node("n2"), spec={"unschedulable": True}))
    assert scene.one(user("c")).node == "n1"


def test_a_faulty_selector_of_all_counts_though_an_earlier_request_fails():
    scene = Devices(offer("n1", "bare"))
    failed = scene.ask(wanting("false"), wanting("$.gb > 1", **ALL))
    assert isinstance(failed, Failed)
    assert "no such key: gb" in failed.message


def test_a_faulty_selector_is_not_run_on_a_device_that_the_pod_has_taken():
    scene = Devices(offer("n1", "bare", device("large", gb=80)))
    assert isinstance(scene.ask(wanting(), wanting("$.gb > 1")), Placed)


def test_the_search_is_bounded():
    gpus = offer("n1", *(device(f"d{i}", numa=i % 15) for i in range(60)))
    scene = Devices(gpus, profile=profile({"DynamicResources": {"filterTimeout": "1s"}}))
    assert scene.get(*[wanting(count=16, allocationMode="ExactCount")] * 2, name="easy")
    refused = scene.ask(wanting(count=16), constraints=[{"distinctAttribute": NUMA}])
    assert isinstance(refused, Unschedulable)
    assert "1 timed out trying to allocate devices" in refused.message
    scene.engine.apply(ServerVersion.of(36))
    failed = scene.one(user("c"))
    assert isinstance(failed, Failed)
    assert "node n1: timed out trying to allocate devices" in failed.message


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (wanting(deviceClassName="tpu"), "request r0: device class tpu does not exist"),
        (wanting(count=33), "exceeds the claim limit of 32"),
        (wanting(allocationMode="Most"), "request r0: unsupported count mode Most"),
    ],
)
def test_refusals(asked, words):
    assert words in Devices(offer("n1", "a")).ask(asked).message


def test_a_kind_of_constraint_that_is_not_known_fails_the_pod():
    failed = Devices(offer("n1", "a")).ask(constraints=[{"adjacent": "slot"}])
    assert "constraint #0: empty constraint (unsupported constraint type?)" in failed.message


@pytest.mark.parametrize(
    ("later", "chosen"),
    [
        ([wanting(count=32), wanting(count=16)], {"r0/s1": 16, "r1/s1": 16}),
        ([wanting("false", **ALL), wanting(count=2)], {"r0/s1": 16, "r1/s1": 2}),
        (wanting(), {"r0/s1": 16, "r1": 1}),
    ],
)
def test_a_subrequest_that_leaves_later_ones_no_room_in_the_claim_is_not_searched(later, chosen):
    scene = Devices(offer("n1", *(f"d{i}" for i in range(64))))
    assert isinstance(scene.ask([wanting(count=32), wanting(count=16)], later), Placed)
    results = scene.written()["allocation"]["devices"]["results"]
    assert Counter(result["request"] for result in results) == chosen


def test_all_counts_towards_the_claims_limit():
    scene = Devices(offer("n1", *(f"d{i}" for i in range(30))))
    failed = scene.ask(wanting(count=3), [wanting(**ALL), wanting(count=31)])
    assert "number of requested devices 33 exceeds the claim limit of 32" in failed.message


def test_all_passes_over_a_shared_device_that_is_used_up():
    scene = Devices(offer("n1", device("a", SHARED), device("b", SHARED)))
    assert scene.get(memory("10Gi"), name="first") == "a"
    assert scene.get(memory("2Gi") | ALL) == "b"


def test_a_pod_is_held_back_until_its_template_has_made_its_own_claim():
    scene = Devices(claim("made"))
    pod = edit(
        user("p"), spec={"resourceClaims": [{"name": "e", "resourceClaimTemplateName": "t"}]}
    )

    def gate(**status):
        statuses = {"resourceClaimStatuses": [{"name": "e", **status}]}
        return scene.engine.gate(record(edit(pod, status=statuses)))

    assert "not created yet" in scene.engine.gate(record(pod))
    assert "pod is not owner" in gate(resourceClaimName="made")
    assert gate() == ""
    scene.engine.apply(CLAIMS_BEHIND)
    assert "catching up" in gate(resourceClaimName="made")


def test_the_writes_come_in_order_and_the_bind_waits_for_the_driver():
    slow = device("a", {"bindingConditions": ["Ready"], "bindingFailureConditions": ["Failed"]})
    scene = Devices(offer("n1", slow), claim("c"))
    scene.engine.set_time(1000)
    assert scene.nodes(user("p", "c"), user("q", "c")) == ["n1", "n1"]
    [finalizer] = scene.engine.claim_writes(())
    assert not finalizer.needs_intent
    scene.add(edit(claim("c"), **finalizer.patch))
    [write] = scene.engine.claim_writes(["default/c"])
    assert write.takes == (DeviceUse((DRIVER, "n1", "a")),)
    assert write.for_pods == ("default/p", "default/q")

    def progress(condition):
        conditions = [{"type": condition, "status": "True"}]
        report = {"driver": DRIVER, "pool": "n1", "device": "a", "conditions": conditions}
        scene.show("c", **write.patch["status"], devices=[report])
        return type(scene.engine.pre_bind("default/p"))

    assert [progress(c) for c in ("Other", "Ready", "Failed")] == [Waiting, Ready, Failure]
    scene.engine.release("default/q")
    [removal] = scene.engine.claim_writes(())
    assert removal.releases == ("default/q",)
    scene.delete(user("p"))
    assert scene.engine.claim_writes(()) == []  # the controller's to clear
    scene.show("c", allocation=write.patch["status"]["allocation"])
    scene.engine.set_time(1601)
    [deallocation] = scene.one(user("p", "c")).claim_writes
    assert deallocation.patch["status"]["allocation"] is None


def intent(name, *devices):
    key, uses = f"default/{name}", tuple(DeviceUse((DRIVER, "n1", each)) for each in devices)
    return OpenClaimIntent(
        uid=key, namespace="default", name=name, key=key, resource_version=0, uses=uses
    )


def test_an_open_intent_holds_its_devices_and_its_pods():
    scene = Devices(offer("n1", "a"), claim("gone"))
    scene.engine.apply(intent("gone", "a"))
    assert isinstance(scene.ask(), Unschedulable)
    assert "may still take effect" in scene.engine.gate(record(user("gone")))
    scene.engine.delete(OpenClaimIntent.kind, "default/gone")
    assert scene.woken() == ["c"]

    scene.one(user("c"))
    scene.show("c", **scene.written())
    assert isinstance(scene.engine.pre_bind("default/c"), Ready)
    scene.engine.apply(intent("c"))
    assert isinstance(scene.engine.pre_bind("default/c"), Waiting)


@pytest.mark.parametrize(
    ("requests", "constraints", "words"),
    [
        ([wanting("$.numa == 7")], [], "4 not picked by selector #0"),
        ([wanting(count=4)], [], "1 held by other claims"),
        ([wanting(count=3)], [{"matchAttribute": NUMA}], f"meet matchAttribute {NUMA}"),
        ([wanting(count=2), wanting(count=2)], [], "but not for all at once"),
    ],
)
def test_explain_names_the_cause(requests, constraints, words):
    scene = Devices(offer("n1", *FOUR))
    scene.ask(name="holder")
    scene.ask(*requests, constraints=constraints)
    [nearest] = scene.engine.explain(record(user("c"))).nearest
    assert words in nearest.obstacles[0]


def test_explain_says_who_holds_the_devices():
    scene = Devices(offer("n1", "a", "b", "c"))
    scene.ask(wanting(count=2), name="two")
    scene.ask(name="one")
    scene.ask()
    [note] = scene.engine.explain(record(user("c"))).notes
    assert note == "Its devices are held: a, b by claim default/two; c by claim default/one"


ADMIN = wanting(adminAccess=True)
CARD = {"sharedCounters": [{"name": "card", "counters": {"units": {"value": 4}}}]}


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (offer("n1", "a"), "a"),
        (offer("n1", part("a", 2), **CARD), "a"),
        (offer("n1", part("a", 4), **CARD), None),
        (offer("n1", device("a", SHARED)), "a"),
        (offer("n1", device("a", SHARED | {"capacity": {"memory": {"value": "1Gi"}}})), None),
    ],
    ids=["whole", "counters left", "no counters left", "capacity left", "no capacity left"],
)
def test_admin_access_takes_a_held_device_but_needs_counters_and_capacity(devices, expected):
    scene = Devices(devices)
    assert scene.get(name="first") == "a"
    assert scene.get(ADMIN, name="admin") == expected


def test_admin_access_keeps_a_device_only_from_its_own_pods_later_requests():
    scene = Devices(offer("n1", "a"))
    assert scene.get(ADMIN, wanting(), name="both") is None
    assert scene.get(ADMIN, name="admin") == "a"
    assert scene.get(name="other") == "a"


@pytest.mark.parametrize(("minor", "hinted"), [(36, False), (37, True)])
def test_a_missing_key_comes_with_its_device_and_a_hint_since_1_37(minor, hinted):
    scene = Devices(offer("n1", "bare"))
    scene.engine.apply(ServerVersion.of(minor))
    message = scene.ask(wanting("$.gb > 1")).message
    assert ("has()" in message) == (f"#0 on device {DRIVER}/n1/bare: CEL" in message) == hinted


def in_two_slices(first, second):
    return [offer("n1", *first, slices=2), offer("n1", name="x", slices=2, **second)]


OTHER_COUNTER = {"sharedCounters": [{"name": "card", "counters": {"cores": {"value": 4}}}]}
UNSOUND_POOLS = {
    "lists device a twice": [offer("n1", "a", slices=2), offer("n1", "a", name="x", slices=2)],
    "lacks the counter set card": [offer("n1", "a", part("b", 1))],
    "lacks the counter units of card": in_two_slices(["a", part("b", 1)], OTHER_COUNTER),
    "defines counter set card twice": [
        offer("n1", "a", slices=3),
        *(offer("n1", name=name, slices=3, **CARD) for name in "xy"),
    ],
    "lacks some of its slices": [offer("n1", "a", slices=2)],
}


@pytest.mark.parametrize(("flaw", "slices"), UNSOUND_POOLS.items(), ids=UNSOUND_POOLS)
def test_an_unsound_pool_is_skipped_and_named_since_1_35(flaw, slices):
    def obstacle(name):
        return scene.engine.explain(record(user(name))).nearest[0].obstacles[0]

    scene = Devices(*slices)
    scene.engine.apply(ServerVersion.of(35))
    reason = "cannot allocate all" if "slices" in flaw else "invalid resource pools were"
    assert f"1 {reason}" in scene.ask().message
    assert f"pool {DRIVER}/n1 {flaw}" in obstacle("c")

    scene.add(offer("sound", "z", allNodes=True))
    assert scene.woken() == ["c"]
    assert f"1 {reason}" in scene.ask(wanting(**ALL), name="all").message
    assert f"pool {DRIVER}/n1 {flaw}" in obstacle("all")
    assert scene.get(name="one") == "z"
