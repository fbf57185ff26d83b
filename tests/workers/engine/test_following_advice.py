"""Somebody who reads the advice, and does just what it says, sees the pod or the gang start."""

import random
import re
from collections import Counter

import pytest

from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.objects import HOSTNAME, ZONE, node, pod, taint
from tests.support import devices
from tests.workers.engine.scene import Scene, edit, mounting, on, profile, record, volume
from tests.workers.engine.scene import claim as volume_claim
from tests.workers.plugins.gangs import LABEL, REQUIRED, Gangs, group, members, nodes
from workers.engine.advising.changes import NONE_FOUND, NOT_ROOM

GPU, WEB = "nvidia.com/gpu", {"app": "web"}
POOLS = ["general", "batch"]


def made_up_cluster(rng):
    objects = []
    for name in (f"n{i}" for i in range(rng.randint(1, 5))):
        gpus, taints = rng.choice([0, 0, 4]), [taint("team", value="ml")] * (rng.random() < 0.3)
        fields = {"zone": rng.choice(["east", "west", "west", None]), "taints": taints}
        fields |= {"labels": {"pool": rng.choice(POOLS)}, "unschedulable": rng.random() < 0.1}
        objects.append(node(name, 8, "32Gi", resources={GPU: gpus or None}, **fields))
        for i in range(rng.randint(0, 3)):
            size = {"resources": {GPU: rng.randint(0, 1) if gpus else None}}
            size |= {"host_port": 80 if i == 0 and rng.random() < 0.3 else None}
            labels = rng.choice([WEB, {"app": "db"}])
            objects.append(on(name, f"{name}-{i}", 2, "8Gi", labels=labels, **size))
        if rng.random() < 0.15:
            nominee = pod(f"{name}-nominee", 2, "1Gi")
            objects.append(edit(nominee, status={"nominatedNodeName": name}))
    return objects


def made_up_spec(rng):
    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.3 else None

    spread = sometimes(o.spread(WEB), o.spread(WEB, HOSTNAME))
    affinity = sometimes(o.node_affinity(ZONE, "east", "north"), o.node_affinity(ZONE, "wesst"))
    others = sometimes(o.pod_anti_affinity(WEB), o.pod_anti_affinity({"app": "db"}, ZONE))
    return {
        "cpu": rng.choice([1, 4, 7, 12]),
        "memory": rng.choice(["1Gi", "20Gi", "40Gi"]),
        "resources": sometimes({GPU: 1}, {GPU: 4}, {GPU: 8}, {f"{GPU}s": 2}),
        "host_port": sometimes(80, None),
        "nodeSelector": sometimes(*({"pool": pool} for pool in [*POOLS, "genral", "tpu"])) or {},
        "affinity": (affinity or {}) | (others or {}),
        "topologySpreadConstraints": [spread] if spread else [],
    }


def made_up_unit(rng, size):
    if size == 1:
        return [pod("p", labels=WEB, **made_up_spec(rng))]
    seeds, rack = [rng.random(), rng.random()], rng.choice([{}, {}, {REQUIRED: ZONE}])
    specs = (made_up_spec(random.Random(seeds[i == 0 and size % 2])) for i in range(size))
    fields = {"labels": WEB | {LABEL: "g"}, "annotations": rack}
    return [pod(f"g{i}", **fields, **spec) for i, spec in enumerate(specs)]


def requests(obj):
    return obj["spec"]["containers"][0]["resources"]["requests"]


class Reader:
    """Knows only the words. Each method has the phrase that it follows as its docstring."""

    def __init__(self, objects, pods):
        self.objects = {each["metadata"]["name"]: each for each in objects}
        self.pods, self.here, self.followed = pods, "", []

    def follow(self, advice):
        phrases = [each for name, each in vars(Reader).items() if name.startswith("do_")]
        while advice := re.sub(r"^(in its pods|[,;]| |and\b)+", "", advice):
            found = [(m, each) for each in phrases if (m := re.match(each.__doc__, advice))]
            assert found, f"cannot follow {advice!r}"
            match, method = found[0]
            method(self, *match.groups())
            self.followed.append(method.__name__)
            advice = advice[match.end() :]

    def specs(self):
        return [each["spec"] for each in self.pods]

    def do_go_to(self, name):
        r"to fit on (\w+)"
        self.here = name

    def do_add(self, count, amounts, labels, like):
        r"(?:add )?(a|\d+) nodes?(?:, each)? with (.*?) free(?:, and the labels? ([^;]*?=\w+)(?=;|$|, and the))?(?:, and the (?:other )?labels of (\w+))?"  # noqa: E501
        room = {name: n for n, name in re.findall(r"(\d\w*) ([\w./]+)", amounts)}
        copied = self.objects[like]["metadata"]["labels"] if like else {}
        for _ in range(1 if count == "a" else int(count)):
            name = f"new{len(self.objects)}"
            said = copied | dict(re.findall(r"([\w./]+)=(\w+)", labels or "")) | {HOSTNAME: name}
            self.objects[name] = node(name, 0, "0", labels=said, resources=room)

    def do_free(self, amount, resource):
        r"free (\d+)(?:Gi)? (\S+) there"
        left, unit = int(amount), "Gi" * (resource == "memory")
        for each in self.objects.values():
            if each["spec"].get("nodeName") == self.here:
                held = int(requests(each).get(resource, "0").removesuffix("Gi"))
                requests(each)[resource] = f"{max(0, held - left)}{unit}"
                left = max(0, left - held)

    def do_free_on(self, amount, resource, name):
        r"free (\d+)(?:Gi)? (\S+) on (\w+)"
        self.here = name
        self.do_free(amount, resource)

    def do_shrink(self, amount, resource):
        r"request at most (\w+) (\S+)"
        requests(self.pods[0])[resource] = amount

    def do_rename(self, meant, typed):
        r"request (\S+) in place of ([\w./]+)"
        for each in filter(lambda each: typed in requests(each), self.pods):
            requests(each)[meant] = requests(each).pop(typed)

    def do_tolerate(self, key, value):
        r"tolerate (\w+)=(\w+):NoSchedule"
        for spec in self.specs():
            spec["tolerations"] = [{"key": key, "value": value}]

    def do_uncordon(self):
        r"uncordon it"
        self.objects[self.here]["spec"]["unschedulable"] = False

    def do_select(self, old, new):
        r"(?:change|drop) pool=(\w+) (?:to pool=(\w+) in|from) the nodeSelector"
        for spec in self.specs():
            if spec["nodeSelector"] == {"pool": old}:
                spec["nodeSelector"] = {"pool": new} if new else {}

    def do_affinity(self, old, new):
        r"(?:change|drop) \S+zone(=\w+| In \(.*?\)) (?:to \S+zone(=\w+| In \(.*?\)) in|from) the node affinity"  # noqa: E501
        before = o.node_affinity(ZONE, *re.findall("[a-z]{3,}", old))["nodeAffinity"]
        for affinity in (spec["affinity"] for spec in self.specs()):
            if affinity.get("nodeAffinity") == before:
                del affinity["nodeAffinity"]
                affinity |= o.node_affinity(ZONE, *re.findall("[a-z]{3,}", new)) if new else {}

    def do_skew(self, skew):
        r"raise maxSkew for \S+ to (\d+)"
        self.specs()[0]["topologySpreadConstraints"][0]["maxSkew"] = int(skew)

    def do_not_spread(self, key):
        r"set whenUnsatisfiable for (\S+) to ScheduleAnyway"
        for spec in self.specs():
            for rule in spec["topologySpreadConstraints"]:
                if rule["topologyKey"] == key:
                    rule["whenUnsatisfiable"] = "ScheduleAnyway"

    def do_give_up_port(self):
        r"give up host port 80/TCP"
        del self.specs()[0]["containers"][0]["ports"]

    def do_remove(self, keys, more):
        r"(?:move|outrank or delete) ((?:default/[\w-]+(?:, )?)+)( and \d+ more like it)?(?:,? ?or make the anti-affinity preferred)?"  # noqa: E501
        for name in re.findall(r"default/([\w-]+)", keys):
            del self.objects[name]
        if more:
            del self.specs()[0]["affinity"]["podAntiAffinity"]

    def do_lower(self, fewer):
        r"lower its minimum by (\d+)"
        self.objects["g"]["spec"]["minMember"] -= int(fewer)


def follow(seed, size):
    """The phrases that were followed."""
    rng = random.Random(seed)
    objects, pods = [*made_up_cluster(rng), group("g", size)], made_up_unit(rng, size)
    scene = Gangs(*objects, *pods)
    found = scene.engine.explain(record(pods[-1]))
    assert bool(scene.bound(*pods)) == bool(found.feasible), f"seed {seed}: explaining left a trace"
    if found.feasible:
        return []
    if found.smallest_change.startswith((NONE_FOUND, NOT_ROOM)):
        return ["nothing"]
    reader = Reader(objects, pods)
    reader.follow(found.smallest_change)
    assert Gangs(*reader.objects.values(), *pods).bound(*pods), (seed, found.smallest_change)
    return reader.followed


def test_a_pod_starts_once_its_advice_is_followed():
    followed = Counter(phrase for seed in range(300) for phrase in follow(seed, 1))
    every = {name for name in vars(Reader) if name.startswith("do_")}
    assert followed.keys() == every - {"do_lower", "do_free_on"}


def test_a_gang_starts_once_its_advice_is_followed():
    followed = Counter(phrase for seed in range(60) for phrase in follow(seed, 2 + seed % 3))
    # Some of these gangs contradict themselves, as by keeping to one zone and spreading over all.
    assert followed["do_add"] > 40 and followed["nothing"] < 6


def advice(objects, pods):
    return Gangs(*objects, *pods).engine.explain(record(pods[0])).smallest_change


def test_a_new_node_has_all_that_the_pod_asks_for():
    big = pod("p", 12, "40Gi", resources={GPU: 2}, nodeSelector={"pool": "ml"})
    said = f"add a node with 12 cpu, 40Gi memory and 2 {GPU} free, and the label pool=ml"
    assert advice([node("n", 8, "32Gi")], [big]) == said


def test_a_new_node_goes_where_the_volume_is():
    disk = volume("disk", labels={ZONE: "west"})
    objects = [node("a", zone="east"), node("b", zone="west"), disk]
    objects.append(volume_claim("data", volume="disk"))
    said = f"add a node with 64 cpu free, and the label {ZONE}=west"
    assert advice(objects, [pod("p", 64, volumes=mounting("data"))]) == said


def test_a_new_node_is_like_one_that_the_profile_allows():
    added = o.node_affinity("pool", "ours")["nodeAffinity"]
    scene = Scene(
        node("a"),
        node("b", labels={"pool": "ours"}),
        profile=profile({"NodeAffinity": {"addedAffinity": added}}),
    )
    said = scene.engine.explain(record(pod("p", 64))).smallest_change
    assert said == "add a node with 64 cpu free, and the labels of b"


def test_a_new_node_brings_the_devices():
    objects = [node("n"), devices.device_class(), devices.claim("p")]
    assert advice(objects, [devices.user("p")]).endswith("and the devices that one pod claims")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "add 2 nodes, each with 4 cpu free"),
        (
            {"annotations": {REQUIRED: "rack"}},
            "add 2 nodes, each with 4 cpu free, and the label rack=r1",
        ),
        (
            {"nodeSelector": {"pool": "genral"}},
            "change pool=genral to pool=general in the nodeSelector,"
            " and add 2 nodes, each with 4 cpu free, and the label pool=general",
        ),
        ({"nodeSelector": {HOSTNAME: "n0"}}, "lower its minimum by 12"),
    ],
)
def test_a_gang_is_told_what_all_its_members_lack(fields, said):
    objects = [*nodes(2, rack="r1", pool="general"), group("g", 16)]
    assert advice(objects, members("g", 16, cpu=1, **fields)) == said


def test_made_up_nodes_reach_no_worker_and_wake_nobody():
    scene, large = Scene(node("n")), pod("large", 64)
    assert scene.nodes(large) == [None] and not scene.woken()
    assert scene.engine.explain(record(large)).smallest_change.startswith("add a node")
    assert not scene.woken()
    assert "0/1 nodes" in scene.place_by_worker(large)[0].message
