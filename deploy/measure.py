"""Measures the memory and CPU behind the chart's resource requests, in a sandbox.

Usage, on Linux: python deploy/measure.py NODES
"""

import time
from collections.abc import Callable
from pathlib import Path

import psutil
import typer

from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.api import Object, in_parallel
from cluster.lab.sandbox.waiting import wait_until

PODS_PER_NODE = 30
PODS_PER_WORKLOAD = 10
BURST = 2000
IDLE_SECONDS = 20


def pod(index: int, node: str = "") -> Object:
    workload = index // PODS_PER_WORKLOAD
    labels = {"app": f"app-{workload}"}
    return objects.pod(f"pod-{index}", f"{10 + workload % 20}m", labels=labels, nodeName=node)


def cpu_seconds(processes: dict[str, psutil.Process], during: Callable[[], object]) -> list[float]:
    def spent() -> list[float]:
        return [sum(process.cpu_times()[:2]) for process in processes.values()]

    before = spent()
    during()
    return [after - start for start, after in zip(before, spent(), strict=True)]


def peak_mebibytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) >> 10


def main(nodes: int) -> None:
    running = nodes * PODS_PER_NODE
    with Sandbox() as sandbox:
        api = sandbox.api
        api.create_many(objects.node(f"node-{i}", zone=f"zone-{i % 3}") for i in range(nodes))
        in_parallel(lambda i: bool(api.create(pod(i, f"node-{i % nodes}"))), range(running))
        for index in range(2):
            sandbox.start_replica(f"replica-{index}").wait_ready(timeout=600)
            sandbox.start_worker(f"worker-{index}")
        api.create(pod(running + BURST))  # a first term waits for its watch of pods to move
        leader = sandbox.wait_leader()
        sandbox.wait_workers(2, timeout=600)
        members = {
            "leader": leader,
            "standby": next(r for r in sandbox.replicas.values() if r is not leader),
            "worker": sandbox.workers["worker-0"],
            "redis": sandbox.redis_servers.master,
        }
        processes = {role: psutil.Process(member.pid) for role, member in members.items()}

        def burst() -> None:
            api.create_many(pod(running + i) for i in range(BURST))
            wait_until(
                lambda: not api.list("Pod", fieldSelector="spec.nodeName="), "binds", 600, 0.5
            )

        idle = cpu_seconds(processes, lambda: time.sleep(IDLE_SECONDS))
        busy = cpu_seconds(processes, burst)
        print(f"{nodes} nodes, {running} running pods, then {BURST} more to place")
        for (role, process), rest, work in zip(processes.items(), idle, busy, strict=True):
            print(
                f"{role:8} peak {peak_mebibytes(process):5} MiB"
                f"   idle {1000 * rest / IDLE_SECONDS:4.0f} millicores"
                f"   {1000 * work / BURST:5.2f} ms of CPU a pod"
            )


if __name__ == "__main__":
    typer.run(main)
