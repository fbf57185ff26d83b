"""Extenders on loopback, asked by Berth and by the real kube-scheduler."""

import base64
import json
import socket
import ssl
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from cluster.lab.sandbox.credentials import Credentials
from cluster.lab.sandbox.gangs import member, pod_group
from cluster.lab.sandbox.objects import HOSTNAME, node, pod
from tests.e2e import storage
from tests.e2e.extender import Extender, bind, needing
from tests.e2e.scene import PROMPTLY, priority_classes
from tests.reference.objects import annotations, condition, dig, name
from tests.reference.volumes import SELECTED_NODE
from tests.support import devices

SHARE, WHOLE, OPTIONAL = "example.com/share", "example.com/whole", "example.com/optional"


def managing(resource):
    return [{"name": resource, "ignoredByScheduler": True}]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One extender like HAMi's, behind mutual TLS; one that wants whole objects; one dead."""
    directory = tmp_path_factory.mktemp("extenders")
    keys = Credentials(directory, ["gpus.example"])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys.certificate, keys.key)
    tls.load_verify_locations(keys.certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    with Extender(tls) as sharing, Extender() as whole, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        verbs = {"filterVerb": "filter", "preemptVerb": "preempt"}
        extenders = [
            {
                "urlPrefix": f"http://127.0.0.1:{dead.getsockname()[1]}",
                "ignorable": True,
                "managedResources": managing(OPTIONAL),
                **verbs,
            },
            {
                "urlPrefix": f"{sharing.url}/",
                "enableHTTPS": True,
                "tlsConfig": {
                    "serverName": "gpus.example",
                    "caFile": str(keys.certificate),
                    "certFile": str(keys.certificate),
                    "keyData": base64.b64encode(keys.key.read_bytes()).decode(),
                },
                "bindVerb": "bind",
                "nodeCacheCapable": True,
                "httpTimeout": "1m",
                "managedResources": managing(SHARE),
                **verbs,
            },
            {
                "urlPrefix": whole.url,
                "prioritizeVerb": "prioritize",
                "weight": 5,
                "managedResources": managing(WHOLE),
                **verbs,
            },
        ]
        header = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
        }
        path = directory / "config.json"
        path.write_text(json.dumps(header | {"extenders": extenders}))
        yield SimpleNamespace(sharing=sharing, whole=whole, extenders=extenders, path=path)


@pytest.fixture(scope="module")
def installation(module_sandbox, site):
    profiles = [{"schedulerName": "reference"}]
    module_sandbox.start_kube_scheduler({"profiles": profiles, "extenders": site.extenders})
    module_sandbox.start_berth(2, 1, env={"BERTH_CONFIG": str(site.path)})
    return module_sandbox


def names(request):
    return sorted(request["NodeNames"] or map(name, request["Nodes"]["items"]))


def pod_name(request):
    return request.get("PodName") or name(request["Pod"])


def last_node_only(api, request):
    """Notes its choice on the pod, and replies in lower case, which Go reads too."""
    chosen = names(request)[-1]
    api.patch("Pod", pod_name(request), {"metadata": {"annotations": {"chosen": chosen}}})
    return {"nodenames": [chosen], "failedNodes": None}


def all_but_n0(request):
    if pod_name(request) == "refused":
        busy = {"n0": "busy", "n1": "busy"}
        return {"FailedNodes": busy, "FailedAndUnresolvableNodes": {"n2": "old"}}
    if pod_name(request) == "broken":
        return {"Error": "the inventory is offline"}
    kept = [each for each in request["Nodes"]["items"] if name(each) != "n0"]
    return {"Nodes": {"items": kept}, "FailedNodes": {"n0": "busy"}}


def spare_n2(request):
    proposed = request["NodeNameToMetaVictims"] or {
        node: {"Pods": [{"UID": victim["metadata"]["uid"]} for victim in victims["Pods"]]}
        for node, victims in request["NodeNameToVictims"].items()
    }
    return {"NodeNameToMetaVictims": {n: v for n, v in proposed.items() if n != "n2"}}


def claim_status(scene):
    """The devices of the claim "c", and the pods that it is reserved for."""
    claim = scene.api.get("ResourceClaim", "c")
    return devices.allocated(claim), [each["name"] for each in dig(claim, "status.reservedFor", [])]


@pytest.fixture
def sharing(scene, site):
    site.sharing.requests.clear()
    site.sharing.verbs = {
        "/filter": partial(last_node_only, scene.api),
        "/preempt": spare_n2,
        "/bind": partial(bind, scene.api),
    }
    return site.sharing


@pytest.fixture
def whole(site):
    site.whole.requests.clear()
    site.whole.verbs = {
        "/filter": all_but_n0,
        "/prioritize": lambda request: [{"Host": "n1", "Score": 10}, {"host": "n2", "score": 1}],
        "/preempt": spare_n2,
    }
    return site.whole


def comparable(value):
    """A request, less what must differ between two schedulers' pods, and the order of nodes."""
    if isinstance(value, list):
        return sorted(map(comparable, value), key=json.dumps)
    if not isinstance(value, dict):
        return value
    if "containers" in value.get("spec", ()):
        spec = value["spec"] | {"schedulerName": ""}
        return name(value), sorted(value), spec
    return {k: "" if k in ("UID", "PodUID") else comparable(v) for k, v in value.items()}


def transcript(extender, of):
    """By verb, in order. Binds run beside the decisions, in no fixed order."""
    by_verb = {}
    for verb, request in extender.requests:
        if pod_name(request) in of:
            by_verb.setdefault(verb, []).append(comparable(request))
    by_verb.get("/bind", []).sort(key=pod_name)
    extender.requests.clear()
    return by_verb


def test_requests_placements_and_messages_are_kube_schedulers(scene, sharing, whole):
    scene.given(node("n0", 3), node("n1", 2), node("n2", 4))

    def play(scheduler):
        nodes, messages = {}, []
        for prefix, resources, count in (("s", [SHARE], 3), ("w", [WHOLE], 3)):
            pods = [needing(f"{prefix}{i}", resources, scheduler=scheduler) for i in range(count)]
            if prefix == "w":
                scene.submit(needing("refused", [WHOLE], scheduler=scheduler))
                scene.submit(needing("broken", [WHOLE], scheduler=scheduler))
                messages.append(scene.pending("refused").partition(".")[0])
                messages.append(scene.pending("broken", reason="SchedulerError"))
            scene.submit(*pods)
            nodes |= {name(each): scene.bound(name(each)) for each in pods}
        scene.submit(needing("three", [SHARE, WHOLE, OPTIONAL], scheduler=scheduler))
        messages.append(scene.pending("three").partition(".")[0])
        asked = transcript(sharing, nodes), transcript(whole, nodes)
        scene.api.delete_all("Pod")
        return nodes, messages, asked

    ours, reference = play("berth"), play("reference")
    assert ours == reference
    assert ours[0] == {"s0": "n2", "s1": "n2", "s2": "n2", "w0": "n1", "w1": "n1", "w2": "n2"}
    assert [len(each["/filter"]) for each in ours[2]] == [3, 3]


@pytest.mark.parametrize("resource", [SHARE, WHOLE])
def test_preemption_is_kube_schedulers(scene, sharing, whole, resource):
    """The victim on n2 matters least, and the extender spares it."""
    scene.given(*priority_classes(), node("n1", 1), node("n2", 1))
    extender = sharing if resource == SHARE else whole

    def play(scheduler):
        victims = {"n1": "medium", "n2": "low"}
        scene.submit(*(pod(p, 1, nodeName=n, priorityClassName=p) for n, p in victims.items()))
        scene.submit(needing("urgent", [resource], priorityClassName="high", scheduler=scheduler))
        scene.wait_evicted("medium")
        scene.api.delete("Pod", "medium")
        assert scene.bound("urgent") == "n1" and not scene.is_terminating("low")
        scene.api.delete_all("Pod")
        return transcript(extender, ["urgent"])

    assert play("berth") == play("reference")


def test_a_silent_extender_delays_only_its_own_pods_and_a_dead_ignorable_one_none(
    scene, sharing, whole
):
    release = threading.Event()
    answer = sharing.verbs["/filter"]
    sharing.verbs["/filter"] = lambda request: release.wait(PROMPTLY) and answer(request)
    scene.given(node("n1", 8))
    scene.submit(needing("both", [SHARE, WHOLE]), *(needing(f"s{i}", [SHARE]) for i in range(3)))
    scene.until(lambda: scene.metric("berth_pods_awaiting_extenders") == 4, "four pods to wait")
    scene.submit(pod("plain"), needing("other", [WHOLE]), needing("optional", [OPTIONAL]))
    assert {scene.bound(each) for each in ("plain", "other", "optional")} == {"n1"}
    scene.api.delete("Pod", "s1")
    assert len(sharing.requests) == 1
    release.set()
    assert {scene.bound(each) for each in ("both", "s0", "s2")} == {"n1"}
    assert [pod_name(request) for request in sharing.asked("/filter")] == ["both", "s0", "s2"]


def test_a_filter_that_annotates_the_pod_is_asked_once_before_berths_own_bind(scene, whole):
    def annotate(request):
        last_node_only(scene.api, request)
        return {"Nodes": request["Nodes"]}

    whole.verbs["/filter"] = annotate
    scene.given(node("n1", 8))
    scene.submit(*(needing(f"w{i}", [WHOLE]) for i in range(5)))
    assert {scene.bound(f"w{i}") for i in range(5)} == {"n1"}
    assert len(whole.asked("/filter")) == 5


def test_a_gang_is_bound_only_once_every_member_is_allowed(scene, sharing):
    answer = sharing.verbs["/filter"]
    sharing.verbs["/filter"] = lambda r: {} if pod_name(r) == "m2" else answer(r)
    scene.given(node("n0", 1), node("n1", 1), node("n2", 1))
    members = [member(f"m{i}", "job", 1, resources={SHARE: 1}) for i in range(3)]
    scene.submit(pod_group("job", 3), *members)
    scene.pending("m0", "left out by")
    assert not sharing.asked("/bind")
    sharing.verbs["/filter"] = answer
    scene.label("Node", "n0", {"any": "change"})
    assert [scene.bound(f"m{i}") for i in range(3)] == ["n2", "n1", "n0"]


def test_bad_replies_fail_their_own_pod(scene, sharing):
    replies = {
        "html": (b"<html>", "reply is malformed"),
        "typed": ({"NodeNames": "n1"}, "reply is malformed"),
        "status": (503, "code 503"),
        "stranger": ({"NodeNames": ["n9"]}, '"n9" which is not found'),
    }
    sharing.verbs["/filter"] = lambda request: replies[pod_name(request)][0]
    scene.given(node("n1"))
    scene.submit(*(needing(each, [SHARE]) for each in replies))
    for each, (_, saying) in replies.items():
        scene.pending(each, saying, reason="SchedulerError")


def test_a_refused_bind_frees_its_room(scene, sharing):
    sharing.verbs["/bind"] = lambda request: {"Error": "the node is locked"}
    scene.given(node("n1", 1))
    scene.submit(needing("first", [SHARE]))
    scene.pending("first", "the node is locked", reason="SchedulerError")
    scene.submit(pod("second", 1))
    assert scene.bound("second") == "n1"


def test_the_bind_comes_after_the_claim_and_the_volume(scene, sharing):
    def note_and_bind(request):
        volume_claim = scene.api.get("PersistentVolumeClaim", "data")
        found.append((claim_status(scene), volume_claim["spec"].get("volumeName")))
        return bind(scene.api, request)

    def selected_node():
        return annotations(scene.api.get("PersistentVolumeClaim", "data")).get(SELECTED_NODE)

    found = []
    sharing.verbs["/bind"] = note_and_bind
    scene.given(node("n1"), node("n2"), node("n3"), storage.storage_class(), storage.claim("data"))
    scene.given(devices.device_class(), devices.offer("n1", "a"), devices.offer("n2", "a"))
    scene.given(devices.claim("c"))
    scene.submit(devices.user("p", "c", resources={SHARE: 1}, volumes=storage.mounts("data")))
    assert scene.until(selected_node, "a node to be selected for the volume") == "n2"
    scene.given(storage.bound_pair("data", node="n2")[0])
    storage.complete_binding(scene.api, "data", "data")
    assert scene.bound("p") == "n2"
    assert found == [((["n2/a"], ["p"]), "data")]
    assert [names(request) for request in sharing.asked("/filter")] == [["n1", "n2"]]


def test_unanswered_binds_delay_no_other_pod(scene, sharing):
    release, count = threading.Event(), 140
    sharing.verbs["/filter"] = lambda request: {"NodeNames": request["NodeNames"]}
    sharing.verbs["/bind"] = lambda request: release.wait(PROMPTLY) and bind(scene.api, request)
    scene.given(node("n1", 100), node("n2", 100))
    scene.api.create_many(needing(f"s{i}", [SHARE]) for i in range(count))
    scene.until(lambda: len(sharing.asked("/bind")) == 128, "the most binds that may be open")
    scene.submit(pod("plain"))
    scene.bound("plain")
    assert len(sharing.asked("/bind")) == 128
    release.set()
    assert all(scene.bound(f"s{i}") for i in range(count))


def test_a_bind_in_doubt_keeps_its_room_through_a_takeover_and_refusals(scene, sharing):
    """The first call changes the pod, hangs, and binds only after its leader has gone."""
    release = threading.Event()

    def late_bind(request):
        if len(sharing.asked("/bind")) > 1:
            return {"Error": "the node is locked"}
        scene.label("Pod", "first", {"changed": "yes"})
        return release.wait(PROMPTLY) and bind(scene.api, request)

    log = scene.sandbox.commit_log
    sharing.verbs["/bind"] = late_bind
    scene.given(node("n1", 1), devices.device_class(), devices.offer("all", "a", allNodes=True))
    scene.given(devices.claim("c"))
    scene.submit(devices.user("first", "c", cpu=1, resources={SHARE: 1}))
    scene.until(lambda: scene.pod("first")["metadata"].get("labels"), "the pod to be changed")
    scene.given(node("n2", 8))  # which both the plugins and the extender would prefer
    assert (log()["format"], log()["delegated"]) == (2, [scene.pod("first")["metadata"]["uid"]])
    leader = scene.sandbox.wait_leader()
    leader.kill()
    scene.sandbox.wait_leader(other_than=leader)
    scene.until(lambda: len(sharing.asked("/bind")) > 2, "two more binds, both refused")
    scene.submit(pod("second", 1, nodeSelector={HOSTNAME: "n1"}))
    scene.pending("second", "Insufficient cpu")
    assert claim_status(scene) == (["all/a"], ["first"])
    release.set()
    assert scene.bound("first") == "n1"
    scene.until(lambda: log()["format"] == 1, "the Lease to return to format 1")
    assert {request["Node"] for request in sharing.asked("/bind")} == {"n1"}
    assert len(sharing.asked("/filter")) == 1
    assert condition(scene.pod("second"), "PodScheduled")["status"] == "False"


def test_pods_in_line_for_an_extender_are_shown_as_they_are(scene, site):
    answer, sandbox = threading.Event(), scene.sandbox
    site.sharing.verbs = {
        "/filter": lambda request: answer.wait(60) and {"NodeNames": names(request)},
        "/bind": partial(bind, scene.api),
    }
    scene.given(node("n0", 32))
    pods = [needing(f"p{n}", [SHARE]) for n in range(21)]
    try:
        scene.submit(*pods)
        scene.until(lambda: scene.metric("berth_pods_awaiting_extenders") == 21, "the line")
        shown = {q: scene.metric("scheduler_pending_pods", queue=q) for q in ("active", "paused")}
        assert shown == {"active": 20, "paused": 1}
        scene.until(lambda: sandbox.status()["queues"]["active"] == 20, "status to show the line")
        assert "1 paused" in sandbox.berth("status").stdout
        first, last = (
            json.loads(sandbox.berth("explain", n, "--json").stdout) for n in ("p0", "p20")
        )
        assert (first["queue"]["stage"], first["waiting"]) == ("paused", None)
        assert (last["queue"]["stage"], last["queue"]["ahead"], last["waiting"]) == (
            "active",
            19,
            None,
        )
    finally:
        answer.set()
    assert {scene.bound(name(each)) for each in pods} == {"n0"}
