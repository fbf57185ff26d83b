"""Teams in a tree of Queues, which want more than their few nodes have, under every fault.

Their pods ask for a profile that waits seconds, not minutes, to reclaim, keep room and move.
"""

import contextlib
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from cluster.lab.audit import read_profiles
from cluster.lab.chaos.rig import Rig, Settings
from cluster.lab.sandbox import objects, queues
from cluster.lab.sandbox.api import ApiError, Object
from cluster.lab.sandbox.waiting import repeating
from workers.config import documents

IMPATIENT = "berth-impatient"
_ARGS = {
    "FairShare": {"minRunSeconds": 2},
    "Coscheduling": {"keepRoomAfterSeconds": 2, "keepRoomForSeconds": 20},
    "Defragmentation": {"afterSeconds": 1, "minRunSeconds": 1, "maxMovesPerHour": 100_000},
}
_NAME, _GPU = "departments", "example.com/shared"
_NODES, _GPUS_EACH = 4, 8
_SERVICES = {"vision": (1, 2, 2), "speech": (1, 1, 2), "ads": (1, 2, 2)}  # the GPUs of each
_JOBS_AT_ONCE, _JOB_SIZES = 6, (1, 2, 4, 4, 8)
_TICK = 0.5


@contextlib.contextmanager
def with_impatient_profile(settings: Settings) -> Iterator[Settings]:
    config: Object = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
    }
    if settings.config:
        config = documents.parse(documents.read_file(settings.config), "--config")[0].value
    profiles = config.get("profiles") or [{}]
    profiles[0]["schedulerName"] = profiles[0].get("schedulerName") or "berth"
    impatient = {
        "schedulerName": IMPATIENT,
        "pluginConfig": [{"name": name, "args": args} for name, args in _ARGS.items()],
    }
    config["profiles"] = [*profiles, impatient]
    with TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        yield replace(settings, config=path, profiles=read_profiles(config, "berth"))


def _installation() -> list[Object]:
    gpus, taints = {_GPU: _GPUS_EACH}, [objects.taint(_NAME)]
    return [
        *(objects.node(f"{_NAME}-{n}", resources=gpus, taints=taints) for n in range(_NODES)),
        *(queues.team(team, movable=True) for team in _SERVICES),
        queues.queue("research", capability={_GPU: 24}, namespaces=["vision", "speech"]),
        queues.queue("vision", {_GPU: 10}, parent="research"),
        queues.queue("speech", {_GPU: 10}, parent="research", weight=2),
        queues.queue("ads", {_GPU: 12}, guarantee={_GPU: 6}),
    ]


@dataclass
class _Controller:
    """Of one pod. A service is restarted now and then, and a job ends after its seconds."""

    name: str
    team: str
    gpus: int
    seconds: int = 0
    pod: str = ""
    created: bool = False


class Departments:
    def __init__(self, rig: Rig) -> None:
        self.jobs_done = 0
        self._rig, self._api = rig, rig.api
        self._random = random.Random(rig.settings.seed)
        self._numbers = itertools.count()
        self._services = [
            _Controller(f"{team}-service{number}", team, gpus)
            for team, sizes in _SERVICES.items()
            for number, gpus in enumerate(sizes)
        ]
        self._jobs: list[_Controller] = []
        self._submitting = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Every job must start in the end. Their pods then go, since they excuse kept room."""
        rig = self._rig
        self._api.create_many(_installation())
        with repeating(self._tick, _TICK):
            yield
            self._submitting, rig.fault = False, ""
            rig.wait(lambda: not self._jobs, "the queues' last jobs to start")
            rig.wait(lambda: not (rig.sandbox.commit_log() or {}).get("moves"), "the moves to end")
        for team in _SERVICES:
            self._api.delete_all("Pod", team)

    def _tick(self) -> None:
        # The API server is one of the victims. What fails is tried again at the next tick.
        with contextlib.suppress(ApiError, ConnectionError):
            listed = self._api.list("Pod", labelSelector=_NAME)
            pods = {pod["metadata"]["name"]: pod for pod in listed}
            for job in list(self._jobs):
                phase = pods[job.pod]["status"]["phase"] if job.pod in pods else ""
                if phase == "Succeeded" or (phase == "Running" and not self._submitting):
                    self._api.delete("Pod", job.pod, job.team)
                    self._jobs.remove(job)
                    self.jobs_done += 1
            while self._submitting and len(self._jobs) < _JOBS_AT_ONCE:
                self._jobs.append(self._new_job())
            for controller in (*self._services, *self._jobs):
                self._keep_running(controller, pods.get(controller.pod))
            if self._random.random() < 0.3:
                restarted = self._random.choice(self._services)
                self._api.delete("Pod", restarted.pod, restarted.team, grace=None)

    def _new_job(self) -> _Controller:
        team, gpus = self._random.choice(list(_SERVICES)), self._random.choice(_JOB_SIZES)
        name = f"{team}-job{next(self._numbers)}"
        return _Controller(name, team, gpus, seconds=self._random.randint(3, 12))

    def _keep_running(self, controller: _Controller, pod: Object | None) -> None:
        lost = "deletionTimestamp" in pod["metadata"] if pod else controller.created
        if lost or not controller.pod:
            controller.pod = f"{controller.name}-{next(self._numbers)}"
            controller.created = False
        if not controller.created:
            self._api.create_missing([_pod(controller)])
            controller.created = True


def _pod(controller: _Controller) -> Object:
    pod = objects.pod(
        controller.pod,
        None,
        namespace=controller.team,
        labels={_NAME: "true"},
        resources={_GPU: controller.gpus},
        scheduler=IMPATIENT,
        tolerations=[{"key": _NAME, "operator": "Exists"}],
        terminationGracePeriodSeconds=1,
    )
    if not controller.seconds:
        return objects.owned(pod, "ReplicaSet", controller.name, "apps/v1")
    queues.annotated(pod, {queues.RUN_SECONDS: str(controller.seconds)})
    return objects.owned(pod, "Job", controller.name)
