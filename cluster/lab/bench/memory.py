"""Kubernetes' own limit, 5,000 nodes with 150,000 pods: memory, a relist, and a cycle's cost."""

import base64
import time
import uuid
from collections.abc import Iterator
from importlib.resources import files

import msgspec
import urllib3
import yaml

from cluster.lab.bench import meters, workloads
from cluster.lab.bench.images import Images, fresh_sandbox
from cluster.lab.bench.latency import one_at_a_time
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Settings
from cluster.lab.bench.timed_run import start_on_backlog
from cluster.lab.bench.workloads import Workload
from cluster.lab.sandbox import Sandbox, objects, terminal
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.objects import Object
from cluster.lab.sandbox.waiting import repeating, wait_until

_APP_SIZE = 50
_TRANSACTION = 128  # etcd's limit
_LONE_PODS = 20
_PATIENCE = 1800
_UID = "u" * 36


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    nodes, pods = workloads.fleet(settings.nodes or workloads.NODES), settings.pods or 150_000
    image = images.prepare(Workload(nodes))
    for run in settings.run_numbers(default=1):
        with fresh_sandbox(image) as sandbox:
            common = {"run": run, "nodes": len(nodes)}
            yield common | {"pods": 0} | _observe(sandbox, settings, range(_LONE_PODS))
            size = _populate(sandbox, nodes, pods)
            row = _observe(sandbox, settings, range(_LONE_PODS, 2 * _LONE_PODS))
            yield common | {"pods": pods} | row | {"pod_bytes": size}


def _observe(sandbox: Sandbox, settings: Settings, numbers: range) -> Row:
    began = time.monotonic()
    peaks: Row = {}
    with repeating(lambda: _record_peaks(sandbox, peaks), period=0.1):
        start_on_backlog(sandbox, settings)
        leader = sandbox.wait_leader(timeout=_PATIENCE)
        row: Row = {"start_s": time.monotonic() - began}
        if settings.workers:
            sandbox.wait_workers(settings.workers, _PATIENCE)
        row |= one_at_a_time(sandbox, leader, sandbox.api.create, numbers)
        row["replica_mib"] = meters.mebibytes(leader.pid)
        row |= _relist(sandbox, f"after-relist-{numbers.stop}")
    sandbox.stop_schedulers()
    return row | peaks


def _relist(sandbox: Sandbox, probe: str) -> Row:
    """Without its Lease, the next term must list every pod again while it holds the lock."""

    def terms() -> float:
        replicas = sandbox.replicas.values()
        return sum(each.metrics().value("berth_leadership_changes_total") for each in replicas)

    before, began = terms(), time.monotonic()
    sandbox.api.delete("Lease", sandbox.scheduler_name, "kube-system")
    sandbox.api.create(objects.pod(probe))
    sandbox.wait_bound(probe, timeout=_PATIENCE)
    # The deletion itself ends one term.
    return {"relist_s": time.monotonic() - began, "terms_lost_to_relist": terms() - before - 1}


def _record_peaks(sandbox: Sandbox, peaks: Row) -> None:
    """The largest resident size so far of any replica, and of any worker."""
    for role, members in (("replica", sandbox.replicas), ("worker", sandbox.workers)):
        sizes = [meters.mebibytes(each.pid) for each in list(members.values()) if each.alive]
        column = f"{role}_peak_mib"
        peaks[column] = max([peaks.get(column, 0), *sizes])


def _populate(sandbox: Sandbox, nodes: list[Object], count: int) -> int:
    """Fill the nodes with running pods, and return the size of one as JSON.

    The API server stores one pod. Its copies go straight into etcd, which is several times faster.
    """
    api = sandbox.api
    pod = yaml.safe_load(files(__package__).joinpath("running_pod.yaml").read_text())
    name = api.create(pod)["metadata"]["name"]
    pod = api.patch("Pod", name, {"status": pod["status"]}, subresource="status")
    names = [node["metadata"]["name"] for node in nodes[:10_000]]  # all of one length
    with (
        urllib3.connection_from_url(sandbox.control_plane.etcd_url, timeout=120) as etcd,
        terminal.progress_bar("Pods stored") as advance,
    ):
        stored = _call(etcd, "range", {"key": _key(name)})["kvs"][0]["value"]
        template = base64.b64decode(stored).replace(pod["metadata"]["uid"].encode(), _UID.encode())
        api.delete("Pod", name)
        for first in range(0, count, _TRANSACTION):
            numbers = range(first, min(count, first + _TRANSACTION))
            puts = [_put(template, number, names[number % len(names)]) for number in numbers]
            _call(etcd, "txn", {"success": puts})
            advance(numbers.stop, count)
    # A consistent list is answered only once the API server's cache has taken them all in.
    wait_until(
        lambda: api.request("GET", api.path("Pod"), limit=1),
        "the API server to read the pods",
        _PATIENCE,
        interval=1,
        ignore=(LabError, ConnectionError),
    )
    return len(msgspec.json.encode(pod))


def _call(etcd: urllib3.HTTPConnectionPool, verb: str, body: Object) -> Object:
    """msgspec writes bytes as base64, which is what etcd's JSON gateway wants."""
    answer = etcd.request("POST", f"/v3/kv/{verb}", body=msgspec.json.encode(body))
    if answer.status != 200:
        raise LabError(f"etcd refused a {verb}: {answer.data[:200]!r}")
    return msgspec.json.decode(answer.data, type=Object)


def _key(pod_name: str) -> bytes:
    return f"/registry/pods/default/{pod_name}".encode()


def _put(template: bytes, number: int, node: str) -> Object:
    """The template is protobuf, so each value must be as long as its placeholder."""
    app = number // _APP_SIZE
    values = {
        "app-xxxx": f"app-{app:04}",
        "yyyyyy": f"{number:06}",
        "node-zzzz": node,
        "111m": f"{100 + app % 40 * 10}m",
        _UID: str(uuid.UUID(int=number)),
    }
    for placeholder, value in values.items():
        template = template.replace(placeholder.encode(), value.encode())
    return {"requestPut": {"key": _key(f"app-{app:04}-7d9c5b6f4-{number:06}"), "value": template}}
