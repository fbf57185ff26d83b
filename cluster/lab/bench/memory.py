"""Kubernetes' own limit, 5,000 nodes with 150,000 pods: start, memory, and a lost Lease."""

import base64
import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files

import msgspec
import urllib3
import yaml

from cluster.lab.bench import meters, workloads
from cluster.lab.bench.images import Images, fresh_sandbox
from cluster.lab.bench.latency import one_at_a_time
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.bench.workloads import Workload
from cluster.lab.sandbox import Sandbox, objects, terminal
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.objects import Object
from cluster.lab.sandbox.processes import Process
from cluster.lab.sandbox.waiting import repeating, wait_until

_SIZES = (30_000, 150_000)
_APP_SIZE = 50
_TRANSACTION = 128  # etcd's limit
_LONE_PODS = 20
_PATIENCE = 1800
_UID = "u" * 36


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    """One cluster grows from size to size. At each, the schedulers take turns to start on it."""
    nodes = workloads.fleet(settings.nodes or workloads.NODES)
    sizes = (settings.pods,) if settings.pods else _SIZES
    starts = itertools.count()
    with fresh_sandbox(images.prepare(Workload(nodes))) as sandbox:
        if Contender.BERTH in settings.contenders:
            empty = {"run": 1, "nodes": len(nodes), "pods": 0}
            yield empty | _observe_berth(sandbox, settings, next(starts))
        for stored, pods in itertools.pairwise((0, *sizes)):
            pod_bytes = _populate(sandbox, nodes, range(stored, pods))
            for run in settings.run_numbers(default=3):
                full = {"run": run, "nodes": len(nodes), "pods": pods, "pod_bytes": pod_bytes}
                if Contender.BERTH in settings.contenders:
                    yield full | _observe_berth(sandbox, settings, next(starts))
                if Contender.KUBE_SCHEDULER in settings.contenders:
                    yield full | _observe_kube_scheduler(sandbox, settings, next(starts))


def _observe_berth(sandbox: Sandbox, settings: Settings, number: int) -> Row:
    row: Row = {"contender": Contender.BERTH}
    flags, env = settings.berth_flags, settings.berth_env

    def start() -> list[Process]:
        for n in range(settings.replicas):
            sandbox.start_replica(f"replica-{n}", *flags, env=env)
        for n in range(settings.workers):
            sandbox.start_worker(f"worker-{n}", env=env)
        return [*sandbox.replicas.values(), *sandbox.workers.values()]

    def record_peaks() -> None:
        _record_peak(row, "replica_peak_mib", sandbox.replicas.values())
        _record_peak(row, "worker_peak_mib", sandbox.workers.values())

    with repeating(record_peaks, period=0.1):
        began = time.monotonic()
        row |= _first_bind(sandbox, f"first-{number}", start)
        for replica in sandbox.replicas.values():
            replica.wait_ready(timeout=_PATIENCE)
        leader = sandbox.wait_leader(timeout=_PATIENCE)
        row["start_s"] = time.monotonic() - began
        if settings.workers:
            sandbox.wait_workers(settings.workers, _PATIENCE)
        lone_pods = range(number * _LONE_PODS, (number + 1) * _LONE_PODS)
        row |= one_at_a_time(sandbox, leader, sandbox.api.create, lone_pods)
        row["replica_mib"] = meters.mebibytes(leader.pid)
        row |= _lose_the_lease(sandbox, f"after-loss-{number}")
    sandbox.stop_schedulers()
    sandbox.restart_redis()  # or the next start would wait for the killed leader's lock
    return row


def _observe_kube_scheduler(sandbox: Sandbox, settings: Settings, number: int) -> Row:
    """As many replicas as Berth has, since its standbys list the cluster too."""
    row: Row = {"contender": Contender.KUBE_SCHEDULER}
    config = {"profiles": [{"schedulerName": sandbox.scheduler_name}]}
    replicas: list[Process] = []

    def start() -> list[Process]:
        for n in range(settings.replicas):
            replicas.append(sandbox.start_kube_scheduler(config, name=f"kube-scheduler-{n}"))
        return replicas

    with repeating(lambda: _record_peak(row, "replica_peak_mib", replicas), period=0.1):
        row |= _first_bind(sandbox, f"first-{number}", start)
        _record_peak(row, "replica_peak_mib", replicas)
    sandbox.stop_schedulers()
    return row


def _first_bind(sandbox: Sandbox, probe: str, start: Callable[[], list[Process]]) -> Row:
    """From a scheduler's start until it has bound a pod that was waiting."""
    servers = [sandbox.control_plane.apiserver, sandbox.control_plane.etcd]
    sandbox.api.create(objects.pod(probe))
    began, servers_before = time.monotonic(), meters.cpu_seconds(servers)
    started = start()
    sandbox.wait_bound(probe, timeout=_PATIENCE)
    return {
        "first_bind_s": time.monotonic() - began,
        "own_cpu_s": meters.cpu_seconds(started),
        "servers_cpu_s": meters.cpu_seconds(servers) - servers_before,
    }


def _lose_the_lease(sandbox: Sandbox, probe: str) -> Row:
    """`relist_s` is the time for which nothing is bound, whether or not the next term lists."""

    def terms() -> float:
        replicas = sandbox.replicas.values()
        return sum(each.metrics().value("berth_leadership_changes_total") for each in replicas)

    before, began = terms(), time.monotonic()
    sandbox.api.delete("Lease", sandbox.scheduler_name, "kube-system")
    sandbox.api.create(objects.pod(probe))
    sandbox.wait_bound(probe, timeout=_PATIENCE)
    # The deletion itself ends one term.
    return {"relist_s": time.monotonic() - began, "terms_lost_to_relist": terms() - before - 1}


def _record_peak(row: Row, column: str, processes: Iterable[Process]) -> None:
    """The largest resident size so far of any one of them."""
    sizes = [meters.mebibytes(each.pid) for each in list(processes) if each.alive]
    row[column] = max([row.get(column, 0), *sizes])


def _populate(sandbox: Sandbox, nodes: list[Object], wanted: range) -> int:
    """Put the running pods with these numbers on the nodes, and return the size of one as JSON.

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
        for first in wanted[::_TRANSACTION]:
            numbers = range(first, min(wanted.stop, first + _TRANSACTION))
            puts = [_put(template, number, names[number % len(names)]) for number in numbers]
            _call(etcd, "txn", {"success": puts})
            advance(numbers.stop, wanted.stop)
    last = _name(wanted[-1])
    # With this version, the API server answers from its cache, which takes the pods in order.
    wait_until(
        lambda: api.request("GET", f"/api/v1/namespaces/default/pods/{last}", resourceVersion="0"),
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


def _name(number: int) -> str:
    return f"app-{number // _APP_SIZE:04}-7d9c5b6f4-{number:06}"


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
    return {"requestPut": {"key": _key(_name(number)), "value": template}}
