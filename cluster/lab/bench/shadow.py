"""Whether `berth shadow` keeps up. It watches Berth, which binds faster than kube-scheduler."""

import json
import os
from collections.abc import Iterator

from cluster.lab.bench import meters, turns, workloads
from cluster.lab.bench.images import Images, audited_sandbox
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.bench.timed_run import TimedRun
from cluster.lab.sandbox import Sandbox, terminal
from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.processes import Process

_WORKLOADS = ("identical", "distinct", "deployments")


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    for number in settings.run_numbers(default=1):
        for name in settings.workloads or _WORKLOADS:
            workload = workloads.build(name, settings)
            row: Row = {"workload": name, "run": number}
            with (
                meters.void_on_failure(row),
                audited_sandbox(images.prepare(workload)) as (sandbox, audit),
            ):
                run = TimedRun(sandbox, audit, Contender.BERTH, workload, settings)
                shadow = _start(run.sandbox)
                listed = meters.cpu_seconds([shadow])
                run.start()
                with terminal.progress_bar(name) as advance:
                    timed = run.audited(turns.alone(run.follow(advance)))
                row |= {key: timed[key] for key in ("nodes", "pods_per_second", "void", "audit")}
                row |= _finish(shadow, listed)
            yield row


def _start(sandbox: Sandbox) -> Process:
    report = sandbox.kubeconfig.with_name("shadow.html")
    flags = [f"--kubeconfig={sandbox.kubeconfig}", f"--report={report}", "--json"]
    shadow = sandbox.spawn("shadow", [*BERTH, "shadow", *flags])
    shadow.wait_for(lambda: "Watching" in shadow.log())
    return shadow


def _finish(shadow: Process, cpu_before: float) -> Row:
    """It judges what is left before it exits, so its CPU is read from the reaped child."""
    reaped = _cpu_of_children()
    shadow.terminate()
    if shadow.wait(timeout=600):
        shadow.check_alive()  # which raises, with its log
    cpu, log = _cpu_of_children() - reaped - cpu_before, shadow.log()
    findings, _ = json.JSONDecoder().raw_decode(log, log.index("{\n"))
    return {
        "observed": findings["observed"],
        "agreed": findings["agreed"],
        "differed": len(findings["differed"]),
        "behind_seconds": float(findings["behind_seconds"]),
        "shadow_cpu_ms_per_pod": 1000 * cpu / max(1, findings["observed"]),
    }


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
