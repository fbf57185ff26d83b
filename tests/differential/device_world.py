"""Seeded clusters with devices, and pods whose claims use every feature of allocation.

kube-scheduler 1.34 tries pools and slices in a random order. So a node reaches only one slice of
each driver, which makes the first solution unique. `SPLIT` is the exception: its devices are alike.
"""

import random
from dataclasses import dataclass, field

from cluster.lab.sandbox import devices, objects

GPU, FPGA, SPLIT = devices.DRIVER, "fpga.example.com", "split.example.com"
NIC, MIG, TPU, FABRIC = (f"{name}.example.com" for name in ("nic", "mig", "tpu", "fabric"))
NAMESPACE = "lab"
EXTENDED = "example.com/gpu"
_ZONES = ("a", "b")
_ATTRIBUTES, _CAPACITY = f'device.attributes["{GPU}"]', f'device.capacity["{GPU}"]'
_SELECTORS = (
    f'{_ATTRIBUTES}.model == "a100"',
    f'{_ATTRIBUTES}.model.matches("^[al]") || {_ATTRIBUTES}.fast',
    f"{_ATTRIBUTES}.index % 2 == 0",
    f'{_ATTRIBUTES}.model.upperAscii() in ["H100", "L4"]',
    f'{_ATTRIBUTES}.version.isGreaterThan(semver("1.2.0"))',
    f"{_ATTRIBUTES}.version.major() == 1",
    f'{_CAPACITY}.memory.compareTo(quantity("40Gi")) >= 0',
    f'{_CAPACITY}.memory == quantity("81920Mi")',
    f"cel.bind(gpu, {_ATTRIBUTES}, gpu.index < 4 && !gpu.fast)",
    f"has({_ATTRIBUTES}.link) && {_ATTRIBUTES}.link == 1",
    f"{_ATTRIBUTES}.?link.orValue(0) == 0",
    f"[0, 1, 5].exists(i, i == {_ATTRIBUTES}.index)",
    'device.attributes["topology.example.com"].numa == 0',
    '!("model" in device.attributes["other.example.com"])',
    f"{_ATTRIBUTES}.link == 1 || {_ATTRIBUTES}.index >= 0",  # the error is absorbed
)
_FAULTY_SELECTOR = f"{_ATTRIBUTES}.link == 1"  # some devices lack it


@dataclass
class Case:
    """A pod, and the claims that are created for it."""

    name: str
    claims: list = field(default_factory=list)
    shared: list = field(default_factory=list)  # the names of other pods' claims
    fields: dict = field(default_factory=dict)  # for `objects.pod`
    from_template: bool = False
    features: set = field(default_factory=set)


class DeviceWorld:
    """With `gated`, it also uses what `devices.GATES` turn on."""

    def __init__(self, seed, gated):
        self.random = random.Random(seed)
        self.gated = gated
        self.nodes = [f"node-{i}" for i in range(self.random.randint(3, 7))]
        self._shareable = []
        self.cluster = [
            objects.namespace(NAMESPACE, devices.ADMIN_ACCESS),
            *(objects.node(n, 64, zone=_ZONES[i % 2]) for i, n in enumerate(self.nodes)),
            *self._classes(),
            *self._slices(),
            *(self._gated_objects() if gated else ()),
            _allocated(_claim("held"), self.nodes[0], f"{self.nodes[0]}-gpus"),
        ]

    def _chance(self, probability):
        return self.random.random() < probability

    # The cluster

    def _classes(self):
        for driver in (GPU, FPGA, SPLIT, NIC, MIG, TPU, FABRIC):
            yield devices.device_class(driver, f'device.driver == "{driver}"')
        large = f'{_CAPACITY}.memory.isGreaterThan(quantity("24Gi"))'
        yield devices.device_class("large", f'device.driver == "{GPU}"', large, config=[_config()])

    def _slices(self):
        for node in self.nodes:
            cards = [self._gpu(index) for index in range(self.random.choice((0, 4, 8, 8, 12)))]
            yield devices.resource_slice(f"{node}-gpus", cards, nodeName=node)
            yield from self._split_pool(node)
        for zone in _ZONES:
            cards = [self._numa_device(f"fpga-{i}") for i in range(self.random.randint(2, 8))]
            yield devices.resource_slice(
                f"fpgas-{zone}", cards, driver=FPGA, nodeSelector=_in_zone(zone)
            )

    def _numa_device(self, name, attributes=None, **fields):
        numa = {"topology.example.com/numa": self.random.randint(0, 1)}
        return devices.device(name, numa | (attributes or {}), **fields)

    def _gpu(self, index):
        pick = self.random.choice
        attributes = {
            "index": index,
            "model": pick(("a100", "h100", "l4")),
            "fast": self._chance(0.5),
            "version": {"version": pick(("1.0.0", "1.10.0", "2.0.0-rc.1"))},
            "rack": pick((1, "1", 2)),  # equal only with the same type
        }
        if self._chance(0.8):
            attributes["link"] = pick((0, 1))
        fields = {"capacity": {"memory": pick(("24Gi", "40Gi", "80Gi"))}}
        if self.gated and self._chance(0.15):
            fields["taints"] = [objects.taint("worn", pick(("NoSchedule", "NoExecute")), "yes")]
        return self._numa_device(f"gpu-{index}", attributes, **fields)

    def _split_pool(self, node):
        """Two slices and an outdated one. Now and then a third is yet to be published."""
        pool = {"driver": SPLIT, "pool": node, "nodeName": node}
        count = 3 if self._chance(0.03) else 2
        for part, generation in (("old", 1), ("left", 2), ("right", 2)):
            cards = [devices.device(f"{part}-{i}") for i in range(2)]
            yield devices.resource_slice(
                f"{node}-{part}", cards, generation=generation, slice_count=count, **pool
            )

    def _gated_objects(self):
        yield devices.device_class(
            "extended", f'device.driver == "{GPU}"', extendedResourceName=EXTENDED
        )
        # A slice each: kube-scheduler 1.34 checks the capacity of a slice's first device only.
        for nic in self._nics():
            yield devices.resource_slice(nic["name"], [nic], driver=NIC, allNodes=True)
        places = [{"allNodes": True}, {"nodeSelector": _in_zone("a")}]
        places += [{"nodeName": node} for node in self.nodes]
        tpus = [devices.device(f"tpu-{i}", **self.random.choice(places)) for i in range(10)]
        yield devices.resource_slice("tpus", tpus, driver=TPU, perDeviceNodeSelection=True)
        conditions = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Failed"]}
        attached = [
            devices.device(f"far-{i}", bindsToNode=self._chance(0.5), **conditions)
            for i in range(6)
        ]
        yield devices.resource_slice("fabric", attached, driver=FABRIC, allNodes=True)
        near = [devices.device("near")]
        yield devices.resource_slice("near", near, driver=FABRIC, nodeName=self.nodes[0])
        yield from map(_partitions, self.nodes[:3])
        selector = {"driver": GPU, "pool": f"{self.nodes[1]}-gpus", "device": "gpu-0"}
        yield {
            "apiVersion": devices.TAINT_RULES_API,
            "kind": "DeviceTaintRule",
            "metadata": {"name": "drain"},
            "spec": {"deviceSelector": selector, "taint": objects.taint("drained")},
        }

    def _nics(self):
        policies = (
            {"default": "1G", "validValues": ["1G", "2G", "5G"]},
            {"default": "2G", "validRange": {"min": "2G", "step": "2G", "max": "6G"}},
            {"default": "1G", "validRange": {"min": "1G"}},
            None,
        )
        for number, policy in enumerate(self.random.sample(policies, len(policies))):
            bandwidth = {"value": "10G"} | ({"requestPolicy": policy} if policy else {})
            yield self._numa_device(
                f"nic-{number}",
                {"index": number},
                capacity={"bandwidth": bandwidth},
                allowMultipleAllocations=True,
            )
        yield self._numa_device("whole", {"index": len(policies)}, capacity={"bandwidth": "4G"})

    # The pods

    def case(self, number):
        case = Case(f"pod-{number}")
        kinds = {
            self._fresh_claims: 30,
            self._shared_claim: 4,
            self._tied_claim: 2,
            self._full_claim: 0.5,
            self._extended_resource: 1.5 * self.gated,
        }
        self.random.choices(list(kinds), list(kinds.values()))[0](case)
        if self._chance(0.15):
            case.fields["nodeSelector"] = {objects.ZONE: self.random.choice(_ZONES)}
        return case

    def _fresh_claims(self, case):
        for number in range(self.random.choice((1, 1, 1, 2))):
            case.claims.append(self._new_claim(f"{case.name}-{number}", case.features))
        if len(case.claims) > 1:
            case.features.add("several claims")
        if self._chance(0.2):
            case.from_template = True
            case.features.add("template")
        else:
            self._shareable.append(case.claims[0]["metadata"]["name"])

    def _shared_claim(self, case):
        if self._shareable:
            case.shared.append(self.random.choice(self._shareable))
            case.features.add("shared claim")
        if not case.shared or self._chance(0.3):
            case.claims.append(self._new_claim(case.name, case.features))

    def _tied_claim(self, case):
        """Allocated before, from a slice that is gone, for a node that the pod may not want."""
        case.claims.append(_allocated(_claim(case.name), self.nodes[0], case.name))
        case.fields["nodeSelector"] = {objects.HOSTNAME: self.random.choice(self.nodes[:2])}
        case.features.add("allocated before")

    def _full_claim(self, case):
        claim = _allocated(_claim(case.name), self.nodes[0], case.name)
        claim["status"]["reservedFor"] = [
            {"resource": "pods", "name": f"other-{i}", "uid": f"uid-{i}"} for i in range(256)
        ]
        case.claims.append(claim)
        case.features.add("256 reservations")

    def _extended_resource(self, case):
        case.fields["resources"] = {EXTENDED: self.random.randint(1, 2)}
        case.features.add("extended resource")

    def _new_claim(self, name, features):
        count = self.random.choice((1, 1, 1, 2, 2, 3))
        requests = [self._request(f"r{number}", features) for number in range(count)]
        names = [request["name"] for request in requests] + [
            f"{request['name']}/{option['name']}"
            for request in requests
            for option in request.get("firstAvailable", ())
        ]

        def some_requests():
            return {"requests": self.random.sample(names, self.random.randint(0, min(2, count)))}

        fields = {}
        if self._chance(0.25):
            # Its distinctAttribute is broken for a request of several devices.
            single = all(each.get("exactly", {}).get("count") == 1 for each in requests)
            distinct = self.gated and single and self._chance(0.6)
            kind = "distinctAttribute" if distinct else "matchAttribute"
            attributes = (f"{GPU}/model", f"{GPU}/rack", f"{GPU}/link", "topology.example.com/numa")
            fields["constraints"] = [{kind: self.random.choice(attributes)} | some_requests()]
            features.add(kind)
        if self._chance(0.2):
            fields["config"] = [_config() | some_requests() for _ in range(2)]
            features.add("config")
        return _claim(name, *requests, **fields)

    def _request(self, name, features):
        if self._chance(0.2):
            count = self.random.randint(2, 3)
            options = [self._exactly(f"s{number}", features) for number in range(count)]
            features.add("firstAvailable")
            return devices.first_available(name, *options)
        request = self._exactly(name, features)
        if self._chance(0.08):
            request["exactly"]["adminAccess"] = True
            features.add("adminAccess")
        return request

    def _exactly(self, name, features):
        classes = {GPU: 10, "large": 3, FPGA: 2, SPLIT: 2, "missing": 0.15}
        if self.gated:
            classes |= {NIC: 5, MIG: 4, TPU: 2, FABRIC: 1}
            del classes[SPLIT]  # with the gates, 1.34 panics on a request that spans slices
        [of] = self.random.choices(list(classes), list(classes.values()))
        features.add(f"class {of}")
        selectors, fields = [], {}
        if of in (GPU, "large") and self._chance(0.5):
            selectors = self.random.sample(_SELECTORS, self.random.choice((1, 1, 2)))
            features.add("selectors")
            if self._chance(0.08):
                selectors.append(_FAULTY_SELECTOR)
                features.add("faulty selector")
        if of == MIG and self._chance(0.7):
            size = self.random.choice((1, 2, 4))
            selectors = [f'device.attributes["{MIG}"].size == {size}']
        if of == NIC:
            # One, by its index: 1.34 would give a request the same shareable device several times.
            selectors = [f'device.attributes["{NIC}"].index == {self.random.randint(0, 4)}']
        elif self._chance(0.08):
            fields["allocationMode"] = "All"
            features.add("All")
        elif self._chance(0.01):
            fields["count"] = 33
            features.add("too many devices")
        else:
            fields["count"] = self.random.choice((1, 1, 1, 2, 3))
        if self.gated:
            fields |= self._gated_fields(of, features)
        return devices.request(name, *selectors, of=of, **fields)

    def _gated_fields(self, of, features):
        fields, pick = {}, self.random.choice
        if of == NIC and self._chance(0.8):
            fields["capacity"] = {"requests": {"bandwidth": pick(("500M", "1G", "3G", "7G"))}}
            features.add("consumable capacity")
        if of == GPU and self._chance(0.3):
            tolerations = (
                {"operator": "Exists"},
                {"key": "drained", "operator": "Exists"},
                {"key": "worn", "value": pick(("yes", "no")), "effect": "NoSchedule"},
            )
            fields["tolerations"] = [pick(tolerations)]
            features.add("tolerations")
        return fields


def _claim(name, *requests, **fields):
    claim = devices.claim(name, *requests, namespace=NAMESPACE, **fields)
    claim["metadata"]["finalizers"] = [devices.FINALIZER]
    return claim


def _allocated(claim, node, pool):
    result = {"request": "gpu", "driver": GPU, "pool": pool, "device": "gpu-0"}
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    allocation = {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [term]}}
    allocation["allocationTimestamp"] = "2026-01-01T00:00:00Z"  # or 1.34 tries to add it, and fails
    return claim | {"status": {"allocation": allocation}}


def _partitions(node):
    """Two cards, each of which can be had whole, in halves or in quarters."""
    parts, counters = [], []
    for card in ("card-0", "card-1"):
        counters.append({"name": card, "counters": {"memory": {"value": "40Gi"}}})
        for size in (2, 4, 1):
            draw = {"counterSet": card, "counters": {"memory": {"value": f"{10 * size}Gi"}}}
            parts += [
                devices.device(f"{card}-{size}-{i}", {"size": size}, consumesCounters=[draw])
                for i in range(4 // size)
            ]
    return devices.resource_slice(
        f"{node}-mig", parts, driver=MIG, nodeName=node, sharedCounters=counters
    )


def _in_zone(zone):
    expression = {"key": objects.ZONE, "operator": "In", "values": [zone]}
    return {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}


def _config():
    return {"opaque": {"driver": GPU, "parameters": {"sharing": "TimeSlicing"}}}
