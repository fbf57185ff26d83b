"""Scenarios in which nothing breaks, but Berth is leaned on: denied binds, and no CPU to spare."""

import os
import sys
import time

import psutil

from cluster.lab.chaos.churn import tight_cluster
from cluster.lab.chaos.mix import NODES
from cluster.lab.chaos.rig import Report, Rig, Row, Settings
from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.api import ApiError, Object
from cluster.lab.sandbox.errors import LabError

DENIED = 1000
_OTHERS = 200
_POLICY = "deny-binds"
_BURN = "import sys, time\nend = time.time() + float(sys.argv[1])\nwhile time.time() < end: pass"


def deny_binds(settings: Settings) -> Report:
    """An admission policy denies the binds of 1,000 urgent pods. Others must still be bound."""
    count = settings.pods or DENIED
    cluster = [
        *objects.fleet(settings.nodes or NODES, cpu=2000, pods=count + _OTHERS),
        objects.priority_class("urgent", 1000),
        *_policy(),
    ]
    denied = [objects.pod(f"denied-{i}", "10m", priorityClassName="urgent") for i in range(count)]
    with Rig(settings, cluster, Sandbox()) as rig:
        with rig.recording_failure():
            rig.wait(lambda: _denies(rig), "the policy to take effect", interval=0.1)
            rig.audit.mark("deny-binds", f"{count} pods")
            rig.api.create_many(denied)
            started = time.monotonic()
            rig.api.create_many(objects.pod(f"other-{i}", "10m") for i in range(_OTHERS))
            rig.wait(lambda: len(rig.pods.bound) >= _OTHERS, "the other pods to be bound")
            settings.on_progress(_OTHERS, _OTHERS + count)
            rig.tables["Denied binds"] = [
                {
                    "pods denied": count,
                    "denials": sum(routes.api.bind_statuses[422] for routes in rig.routes.values()),
                    "other pods": _OTHERS,
                    "seconds to create and bind them": round(time.monotonic() - started, 2),
                }
            ]
            if any(name.startswith("denied-") for name in rig.pods.snapshot()[0]):
                raise LabError("the policy let a denied pod through")
        rig.audit.mark("allow-binds")
        rig.api.delete("ValidatingAdmissionPolicyBinding", _POLICY)
        report = rig.report()
        settings.on_progress(report.audit.pods.bound, _OTHERS + count)
        return report


def _policy() -> list[Object]:
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods/binding"],
    }
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": "!object.metadata.name.startsWith('denied-')"}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": _POLICY, "validationActions": ["Deny"]},
    }
    return [{"kind": k, "metadata": {"name": _POLICY}, "spec": spec} for k, spec in specs.items()]


def _denies(rig: Rig) -> bool:
    try:
        rig.api.bind("denied-probe", "no-node")  # admission comes before the pod is looked up
    except ApiError as error:
        return error.status == 422
    return False


def saturation(settings: Settings) -> Report:
    """Keep every core busy for ten minutes while pods come and go. The leader must stay."""
    nodes, burners = settings.nodes or NODES, 2 * (os.cpu_count() or 1)
    with Rig(settings, tight_cluster(nodes), Sandbox(kubelets=True)) as rig:
        with rig.recording_failure(), rig.churn(nodes):
            first = rig.epoch()
            rig.audit.mark("saturate", f"{burners} busy loops")
            for number in range(burners):
                command = [sys.executable, "-c", _BURN, str(settings.duration)]
                rig.sandbox.spawn(f"burner-{number}", command)
            psutil.cpu_percent()  # the next call gives the mean since this one
            started = time.monotonic()
            while (elapsed := time.monotonic() - started) < settings.duration:
                settings.on_progress(int(elapsed), int(settings.duration))
                time.sleep(min(1, settings.duration - elapsed))
            busy, changes = psutil.cpu_percent(), rig.epoch() - first
            settings.on_progress(int(settings.duration), int(settings.duration))
            row: Row = {
                "seconds": settings.duration,
                "busy loops": burners,
                "CPU busy, %": busy,
                "changes of leader": changes,
            }
            rig.tables["Saturation"] = [row]
            if changes:
                rig.failures.append(f"the leader changed {changes} times with no fault")
        report = rig.report()
    for each in report.tables.get("Saturation", ()):
        each["binds"] = len(report.audit.binds)
    return report
