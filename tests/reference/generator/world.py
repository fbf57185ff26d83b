"""A random cluster, pods to schedule on it, and changes to it. The API server accepts them all."""

from copy import deepcopy

from tests.reference import resources, scheduler
from tests.reference.generator import nodes, pods, profiles, storage
from tests.reference.generator.dice import Dice
from tests.reference.nodes import host_ports
from tests.reference.objects import Cluster, dig, key, name, namespace

PREEMPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}


class World:
    """`cluster` holds everything but the pending pods, which `pending_pods` hands out."""

    def __init__(self, seed):
        self.dice = dice = Dice(seed)
        self.config = profiles.configuration(dice)
        self.cluster = Cluster()
        # Fewer than 100, where preemption begins to sample nodes at random.
        count = dice.randint(45, 70) if seed % 10 == 0 else dice.randint(3, 16)
        self.node_names = [f"node-{i}" for i in range(count)]
        self._shared_claims = {space: [] for space in pods.NAMESPACES}
        self._add(self._admission_classes())
        self._add(self.namespace(space) for space in pods.NAMESPACES)
        self._add(nodes.node(dice, node) for node in self.node_names)
        self._add(storage.csi_node(dice, node) for node in self.node_names if dice.chance(0.8))
        self._add(storage.classes(dice))
        self._add(storage.pool(dice, zone) for zone in nodes.ZONES)
        self._add(storage.free_volume(dice, self.node_names) for _ in range(8))
        for make in (self.service, self.controller, self.budget):
            self._add(make() for _ in range(5))
        for _ in range(len(self.node_names) * dice.pick(1, 2, 5)):
            self._add(self.running_pod())
        self._add(self.attachment() for _ in range(3))

    def _add(self, objects):
        for obj in objects:
            self.cluster.put(obj)

    def _admission_classes(self):
        for class_name, (value, policy) in pods.PRIORITY_CLASSES.items():
            yield self.dice.make("PriorityClass", class_name, value=value, preemptionPolicy=policy)
        overhead = {"podFixed": pods.OVERHEAD}
        yield self.dice.make("RuntimeClass", "sandboxed", handler="sandboxed", overhead=overhead)

    def _some_namespace(self):
        return self.dice.choices(pods.NAMESPACES, [6, 2, 1])[0]

    def namespace(self, space):
        labels = self.dice.maybe(0.7, team=self.dice.pick("x", "y"))
        labels["kubernetes.io/metadata.name"] = space
        return self.dice.make("Namespace", space, metadata={"labels": labels})

    def service(self):
        dice = self.dice
        selector = {k: dice.choice(pods.POD_LABELS[k]) for k in dice.some(pods.POD_LABELS, 2)}
        spec = {"clusterIP": "None", **dice.maybe(0.9, selector=selector)}
        return dice.make(
            "Service", f"service-{dice.randrange(3)}", self._some_namespace(), spec=spec
        )

    def controller(self):
        dice = self.dice
        app, kind = dice.choice(list(pods.OWNER_KINDS.items()))
        selector = labels = {"app": app, **dice.maybe(0.3, revision="1")}
        if kind != "ReplicationController":
            more = [{"key": "tier", "operator": "NotIn", "values": ["back"]}]
            selector = {"matchLabels": labels, **dice.maybe(0.3, matchExpressions=more)}
        template = {
            "metadata": {"labels": labels},
            "spec": {"containers": [{"name": "app", "image": "web:1"}]},
        }
        spec = {"selector": selector, "template": template}
        return dice.make(kind, app, self._some_namespace(), spec=spec)

    def budget(self):
        dice = self.dice
        spec = dice.maybe(0.95, selector=pods.label_selector(dice, pods.POD_LABELS))
        status = {
            "disruptionsAllowed": dice.pick(0, 0, 1, 2),
            "disruptedPods": {f"running-{dice.randrange(20)}": dice.timestamp()},
        }
        budget_name, space = f"budget-{dice.randrange(3)}", self._some_namespace()
        return dice.make("PodDisruptionBudget", budget_name, space, spec=spec, status=status)

    def attachment(self):
        volume = self.dice.choice(self.cluster.all("PersistentVolume"))
        return storage.attachment(self.dice, volume, self.dice.choice(self.node_names))

    def _pod(self, pod_name, space, template):
        metadata, spec = deepcopy(template)
        # Without a start time kube-scheduler would order victims by its own clock.
        status = {"startTime": self.dice.timestamp()}
        return self.dice.make("Pod", pod_name, space, metadata, spec=spec, status=status)

    def _volume(self, pod, volume_name, make_claim):
        """One volume of the pod; the claims and PersistentVolumes behind it join the cluster."""
        dice, space = self.dice, namespace(pod)
        if dice.chance(0.25):
            return storage.inline_disk(dice)
        if dice.chance(0.15):
            made = make_claim(dice, f"{name(pod)}-{volume_name}", space, self.node_names)
            owner = {"apiVersion": "v1", "kind": "Pod", "name": name(pod), "controller": True}
            for claim in made[:1]:
                claim["metadata"]["ownerReferences"] = [owner | {"uid": pod["metadata"]["uid"]}]
            self._add(made)
            return {
                "ephemeral": {"volumeClaimTemplate": {"spec": storage.claim_spec(dice, "zonal")}}
            }
        reusable = [
            claim
            for claim in self._shared_claims[space]
            if {"claimName": name(claim)}
            not in (v.get("persistentVolumeClaim") for v in pod["spec"]["volumes"])
            and not ("nodeName" in pod["spec"] and self._is_exclusive(claim))
        ]
        if reusable and dice.chance(0.35):
            return {"persistentVolumeClaim": {"claimName": name(dice.choice(reusable))}}
        claim_name = f"claim-{dice.serial()}"
        made = make_claim(dice, claim_name, space, self.node_names)
        self._add(made)
        if make_claim is not storage.broken_claim:
            self._shared_claims[space].append(made[0])
        return {"persistentVolumeClaim": {"claimName": claim_name}}

    @staticmethod
    def _is_exclusive(claim):
        return "ReadWriteOncePod" in claim["spec"]["accessModes"]

    def _add_volumes(self, pod, claim_makers):
        pod["spec"]["volumes"] = volumes = []
        for i in range(self.dice.pick(1, 1, 2, 3)):
            source = self._volume(pod, f"data-{i}", self.dice.choice(claim_makers))
            volumes.append({"name": f"data-{i}", **source})

    def running_pod(self):
        """A list of one pod on a random node, or of none if it would hardly have got there."""
        dice, count = self.dice, len(self.cluster.all("Pod"))
        pod_name = f"running-{count if count < 20 else 100 + dice.serial()}"
        pod = self._pod(pod_name, self._some_namespace(), pods.template(dice, self.node_names))
        pod["spec"] |= {"nodeName": dice.choice(self.node_names), "schedulerName": "berth"}
        attempt, node = scheduler.begin(self.cluster, self.config, pod), pod["spec"]["nodeName"]
        if node in attempt.placed:
            neighbours = attempt.placed[node]
            full = resources.fit_filter(attempt, self.cluster.get("Node", node), neighbours)
            if (full and dice.chance(0.95)) or any(
                host_ports(pod) & host_ports(p) for p in neighbours
            ):
                return []
        if dice.uses("volumes", 0.25):
            self._add_volumes(pod, [storage.bound_claim])
        pod["status"]["phase"] = "Running"
        if dice.uses("resize", 0.1):
            pod["status"] |= pods.resize_status(dice, pod["spec"])
        if dice.uses("terminating", 0.08):
            pod["metadata"]["deletionTimestamp"] = dice.timestamp()
            pod["status"] |= dice.maybe(0.6, conditions=[PREEMPTED])
        return [pod]

    def _replicas(self):
        dice, space = self.dice, self._some_namespace()
        template = pods.template(dice, self.node_names)
        template[1]["schedulerName"] = dice.pick("berth", "berth", "second", "third")
        has_volumes = dice.uses("volumes", 0.25)
        for _ in range(dice.pick(1, 1, 1, 2, 3, 6)):
            pod = self._pod(f"pending-{dice.serial()}", space, template)
            if dice.chance(0.15):
                pod["metadata"]["labels"] = pods.pod_labels(dice)
            if dice.uses("nominations", 0.06):
                pod["status"]["nominatedNodeName"] = dice.choice([*self.node_names, "gone"])
            if has_volumes:
                makers = [storage.bound_claim, storage.waiting_claim] * 6 + [storage.broken_claim]
                self._add_volumes(pod, makers)
                self._protect_if_waiting(pod)
            yield pod

    def _protect_if_waiting(self, pod):
        """Keep a pod that waits for a volume from being a victim: it would vanish at once."""
        for volume in pod["spec"]["volumes"]:
            claim_name = dig(
                volume, "persistentVolumeClaim.claimName", f"{name(pod)}-{volume['name']}"
            )
            claim = self.cluster.get("PersistentVolumeClaim", claim_name, namespace(pod))
            if claim and "volumeName" not in claim["spec"]:
                pod["spec"] |= pods.priority_fields(pods.TOP_PRIORITY)

    def pending_pods(self, count):
        """Replicas of several workloads, partly interleaved. Their claims join the cluster."""
        made = []
        while len(made) < count:
            made += self._replicas()
        order = {key(pod): index + self.dice.uniform(0, 4) for index, pod in enumerate(made)}
        return sorted(made, key=lambda pod: order[key(pod)])[:count]
