"""Runs `berth simulate` in this process."""

import json

import yaml
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.sandbox import objects as o


def run(*args, input=None):
    return CliRunner().invoke(app, ["simulate", *map(str, args)], input, catch_exceptions=False)


def stream(objects):
    """Objects or pieces of YAML, as one stream."""
    return "\n---\n".join(o if isinstance(o, str) else yaml.safe_dump(o) for o in objects)


def simulate(*objects, args=()):
    result = run("-", "--json", *args, input=stream(objects))
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def placements(*objects, args=()):
    return {pod["name"]: pod["node"] for pod in simulate(*objects, args=args)["pods"]}


def refusal(*objects, args=()):
    result = run("-", *args, input=stream(objects))
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    return line


def running(name, node, cpu=1, owner=None, **fields):
    """A pod as a dump has it."""
    pod = stored(o.pod(name, cpu, nodeName=node, **fields))
    if owner:
        kind, owner_name = owner.split("/")
        pod["metadata"]["ownerReferences"] = [
            {"kind": kind, "name": owner_name, "controller": True}
        ]
    return pod


def stored(obj):
    marks = {"uid": f"uid-{obj['metadata']['name']}", "resourceVersion": "7"}
    return obj | {"metadata": obj["metadata"] | marks}


def workload(kind, pod, **spec):
    template = o.deployment(pod, 1)
    del template["spec"]["replicas"]
    return template | {"kind": kind, "spec": template["spec"] | spec}


def cron_job(pod, parallelism=1, **spec):
    job = {
        "parallelism": parallelism,
        "template": {"spec": pod["spec"] | {"restartPolicy": "Never"}},
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {key: pod["metadata"][key] for key in ("name", "namespace")},
        "spec": {"schedule": "0 1 29 2 *", "jobTemplate": {"spec": job}, **spec},
    }


def essence(record):
    """All that scheduling reads of a pod. The order of tolerations means nothing."""
    fields = {name: getattr(record.spec, name) for name in record.spec.__struct_fields__}
    fields["tolerations"] = frozenset(fields["tolerations"])
    return (record.priority, *fields.items())
