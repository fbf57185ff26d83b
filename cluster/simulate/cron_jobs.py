"""One run of each CronJob that is written. Those of a dump have only the Jobs that it holds."""

from dataclasses import replace

from cluster.explain.section import counted
from cluster.simulate.objects import Inventory, Json, Manifest, dig


def start(inventory: Inventory) -> None:
    everything = inventory.all("CronJob")
    if stored := sum(cron.stored for cron in everything):
        inventory.note(f"no new run is simulated for the cluster's {counted(stored, 'CronJob')}")
    written = [cron for cron in everything if not cron.stored]
    _end_runs(
        inventory, [c for c in written if c.spec.get("concurrencyPolicy", "Allow") != "Allow"]
    )
    for cron in written:
        if cron.spec.get("suspend"):
            inventory.note(f"{cron.origin}: is suspended, and is simulated as resumed")
        metadata = {"name": f"{cron.name}-run", "namespace": cron.namespace}
        while f"{cron.namespace}/{metadata['name']}" in inventory["Job"]:
            metadata["name"] += "-x"
        labels = dig(cron.spec, "jobTemplate", "metadata", "labels") or {}
        body = {"metadata": metadata | {"labels": labels}, "spec": cron.spec["jobTemplate"]["spec"]}
        inventory.put(Manifest("Job", body, replace(cron.origin, prefix=("spec", "jobTemplate"))))


def is_finished(job_status: Json) -> bool:
    return any(
        condition.get("type") in ("Complete", "Failed") and condition.get("status") == "True"
        for condition in job_status.get("conditions", ())
    )


def _end_runs(inventory: Inventory, cron_jobs: list[Manifest]) -> None:
    """Remove the Jobs of these, whose runs never overlap, and the Jobs' pods."""
    owners = {(cron.namespace, ("CronJob", cron.name)) for cron in cron_jobs}
    for kind in ("Job", "Pod"):
        for owned in inventory.all(kind):
            if (owned.namespace, owned.controller) in owners:
                inventory.remove(owned)
                owners.add((owned.namespace, (kind, owned.name)))
