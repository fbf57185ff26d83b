"""Jobs that are suspended, by their authors or by Kueue."""

from dataclasses import replace

from cluster.simulate.objects import Inventory, Manifest, dig, merged
from cluster.simulate.plugin_kinds import names_a_gang
from workers.model.membership import GANG_SIZE, PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY

_QUEUE = "kueue.x-k8s.io/queue-name"


def runs(job: Manifest, inventory: Inventory, *, suspended: bool) -> bool:
    """Whether it gets pods. Kueue suspends a job of its queues as it is created."""
    if (queue := job.labels.get(_QUEUE)) and (suspended or not job.stored):
        inventory.note(
            f"{job.origin}: Kueue keeps it suspended until the queue {queue} has quota, and it is"
            " simulated as admitted"
        )
    elif suspended and job.stored:
        inventory.cannot_check(job.kind, job.origin, "it is suspended, and has no pods")
        return False
    elif suspended:
        inventory.note(f"{job.origin}: is suspended, and is simulated as resumed")
    return True


def as_admitted(job: Manifest, pods: int, inventory: Inventory) -> Manifest:
    """Kueue admits a Job that asks for a topology only whole, and within it. So does a gang."""
    template = job.spec["template"]
    annotations = dig(template, "metadata", "annotations") or {}
    wishes = [key for key in (REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY) if key in annotations]
    if not (wishes and pods > 0 and _QUEUE in job.labels):
        return job
    if names_a_gang(template, replace(job.origin, prefix=(*job.origin.prefix, "spec", "template"))):
        return job
    inventory.note(f"{job.origin}: Kueue follows its {wishes[0]}, so it is simulated as a gang")
    annotations = annotations | {GANG_SIZE: str(pods)}
    return job.updated(spec={"template": merged(template, metadata={"annotations": annotations})})
