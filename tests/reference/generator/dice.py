"""The seeded source of every random choice, and of object metadata."""

import itertools
import random
from datetime import UTC, datetime, timedelta

API_VERSIONS = {
    "ReplicaSet": "apps/v1",
    "StatefulSet": "apps/v1",
    "PodDisruptionBudget": "policy/v1",
    "PriorityClass": "scheduling.k8s.io/v1",
    "RuntimeClass": "node.k8s.io/v1",
    **dict.fromkeys(
        ["StorageClass", "CSINode", "CSIDriver", "CSIStorageCapacity", "VolumeAttachment"],
        "storage.k8s.io/v1",
    ),
}


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self._seed = seed
        self._serial = itertools.count(1)

    def serial(self):
        return next(self._serial)

    def chance(self, probability):
        return self.random() < probability

    def uses(self, feature, probability):
        """A chance that is scaled for each cluster, so that no feature always hides another."""
        emphasis = random.Random(f"{self._seed}/{feature}").choice([0.2, 0.6, 1, 1, 2.5])
        return self.chance(probability * emphasis)

    def pick(self, *options):
        return self.choice(options)

    def some(self, options, most, least=1):
        options = list(options)
        return self.sample(options, min(len(options), self.randint(least, most)))

    def several(self, make, most):
        return [make() for _ in range(self.randint(1, most))]

    def maybe(self, probability, **fields):
        """The fields or nothing, to be spliced into an object."""
        return fields if self.chance(probability) else {}

    def timestamp(self):
        """A time in no particular order, and equal to no other."""
        seconds = self.randrange(100) * 100_000 + self.serial()
        moment = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
        return moment.strftime("%Y-%m-%dT%H:%M:%SZ")

    def make(self, kind, name, namespace=None, metadata=None, **fields):
        serial = self.serial()
        identity = {"name": name, "uid": f"uid-{serial}", "resourceVersion": str(serial)}
        if namespace:
            identity["namespace"] = namespace
        return {
            "apiVersion": API_VERSIONS.get(kind, "v1"),
            "kind": kind,
            "metadata": identity | {"creationTimestamp": self.timestamp()} | (metadata or {}),
            **fields,
        }
