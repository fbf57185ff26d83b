"""Operators' kinds, jobs that Kueue holds, and gangs of one annotation."""

import json

import pytest

from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.gangs import pod_group
from tests.support.simulate import placements, refusal, run, running, simulate, stored, workload
from tests.workers.engine.scene import edit

KUEUE = {"kueue.x-k8s.io/queue-name": "team"}
RACK = {"kueue.x-k8s.io/podset-required-topology": "rack"}
TRAINER = "trainer.kubeflow.org/v1alpha1"


def nodes(count, per_rack=1):
    """Each has room for one pod of the templates here."""
    return [o.node(f"n{i}", 4, labels={"rack": f"r{i // per_rack}"}) for i in range(count)]


def template(cpu=3, metadata=None, **spec):
    container = {"name": "node", "resources": {"requests": {"cpu": cpu}}}
    return {"metadata": metadata or {}, "spec": {"containers": [container], **spec}}


def custom(api_version, kind, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "x"}, "spec": spec}


def roles(**counts):
    return {role: {"replicas": count, "template": template()} for role, count in counts.items()}


def pytorch(workers=2, **spec):
    specs = roles(Master=1, Worker=workers)
    return custom("kubeflow.org/v1", "PyTorchJob", pytorchReplicaSpecs=specs, **spec)


def mpi(**spec):
    specs = roles(Launcher=1, Worker=2)
    return custom("kubeflow.org/v2beta1", "MPIJob", mpiReplicaSpecs=specs, **spec)


def jobs(replicas, size, name="w", metadata=None, **fields):
    job = {"parallelism": size, "completions": size, "template": template(**fields)}
    return {"name": name, "replicas": replicas, "template": {"metadata": metadata, "spec": job}}


def job_set(*replicated):
    return custom("jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=list(replicated))


def ray(spec=None, **group):
    workers = {"groupName": "g", "replicas": 2, "template": template()} | group
    return {
        "headGroupSpec": {"template": template()},
        "workerGroupSpecs": [workers],
        **(spec or {}),
    }


def lws(replicas=1, size=3, **more):
    written = {"size": size, "workerTemplate": template(), **more}
    api = "leaderworkerset.x-k8s.io/v1"
    return custom(api, "LeaderWorkerSet", replicas=replicas, leaderWorkerTemplate=written)


def volcano(*tasks, **spec):
    tasks = tasks or [{"name": "w", "replicas": 3, "template": template()}]
    return custom("batch.volcano.sh/v1alpha1", "Job", tasks=list(tasks), **spec)


def train_job(**spec):
    step = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    runtime = custom(
        TRAINER,
        "ClusterTrainingRuntime",
        mlPolicy={"numNodes": 1},
        podGroupPolicy={"coscheduling": {}},
        template={"spec": {"replicatedJobs": [jobs(1, 1, "node", step, cpu=1)]}},
    )
    trainer = {"numNodes": 3, "resourcesPerNode": {"requests": {"cpu": 3}}}
    return [custom(TRAINER, "TrainJob", runtimeRef={"name": "x"}, trainer=trainer, **spec), runtime]


def placed(*objects):
    return sorted(name for name, node in placements(*objects).items() if node)


def notes(*objects):
    return " ".join(simulate(*objects)["notes"])


def kubeflow(kind, field, **counts):
    return [custom("kubeflow.org/v1", kind, **{field: roles(**counts)})]


RAY_PODS = "x-g-worker-0 x-g-worker-1 x-head-0"
GANGS_OF_THREE = [
    ([pytorch()], "x-master-0 x-worker-0 x-worker-1"),
    (kubeflow("TFJob", "tfReplicaSpecs", PS=1, worker=2), "x-ps-0 x-worker-0 x-worker-1"),
    (
        kubeflow("XGBoostJob", "xgbReplicaSpecs", Master=1, Worker=2),
        "x-master-0 x-worker-0 x-worker-1",
    ),
    (kubeflow("PaddleJob", "paddleReplicaSpecs", Worker=3), "x-worker-0 x-worker-1 x-worker-2"),
    (kubeflow("JAXJob", "jaxReplicaSpecs", Worker=3), "x-worker-0 x-worker-1 x-worker-2"),
    ([mpi()], "x-launcher-0 x-worker-0 x-worker-1"),
    (train_job(), "x-node-0-0 x-node-0-1 x-node-0-2"),
    ([custom("ray.io/v1", "RayCluster", **ray())], RAY_PODS),
    ([custom("ray.io/v1", "RayJob", rayClusterSpec=ray(), submissionMode="HTTPMode")], RAY_PODS),
    ([custom("ray.io/v1", "RayService", rayClusterConfig=ray())], RAY_PODS),
    ([lws()], "x-0 x-0-1 x-0-2"),
    ([volcano()], "x-w-0 x-w-1 x-w-2"),
]


@pytest.mark.parametrize(("objects", "names"), GANGS_OF_THREE)
def test_each_kind_makes_its_pods_which_start_together(objects, names):
    assert placed(*nodes(3), *objects) == names.split()
    assert placements(*nodes(2), *objects) == dict.fromkeys(names.split())


def test_a_job_set_is_no_gang_unless_its_template_says_so():
    assert len(placed(*nodes(3), job_set(jobs(2, 2)))) == 3
    sized = jobs(2, 2)
    sized["template"]["spec"]["template"]["metadata"] = {"annotations": {"berth/gang-size": "2"}}
    assert placed(*nodes(3), job_set(sized)) == ["x-w-0-0", "x-w-0-1"]


def test_each_group_of_a_leader_worker_set_is_a_gang():
    assert placed(*nodes(3), lws(2, 2)) == ["x-0", "x-0-1"]


def test_a_stated_minimum_holds():
    policy = {"schedulingPolicy": {"minAvailable": 2}}
    assert len(placed(*nodes(2), pytorch(runPolicy=policy))) == 2
    assert len(placed(*nodes(2), volcano(minAvailable=2))) == 2


def test_a_template_that_names_a_group_keeps_it():
    job = pytorch()
    for role in job["spec"]["pytorchReplicaSpecs"].values():
        role["template"]["metadata"] = {"labels": {"scheduling.x-k8s.io/pod-group": "mine"}}
    assert len(placed(*nodes(2), job, pod_group("mine", 2))) == 2


@pytest.mark.parametrize(
    ("obj", "label", "pod"),
    [
        (pytorch(), {"training.kubeflow.org/job-role": "master"}, "x-master-0"),
        (mpi(), {"training.kubeflow.org/replica-index": "1"}, "x-worker-1"),
        (
            job_set(jobs(1, 1, "a"), jobs(2, 1)),
            {"jobset.sigs.k8s.io/job-global-index": "2"},
            "x-w-1-0",
        ),
        (custom("ray.io/v1", "RayCluster", **ray()), {"ray.io/node-type": "head"}, "x-head-0"),
        (lws(), {"leaderworkerset.sigs.k8s.io/worker-index": "2"}, "x-0-2"),
        (volcano(), {"volcano.sh/task-index": "1"}, "x-w-1"),
    ],
)
def test_other_pods_can_select_them_by_their_operators_labels(obj, label, pod):
    found = placements(*nodes(3), obj, o.pod("beside", affinity=o.pod_affinity(label, o.HOSTNAME)))
    assert found["beside"] == found[pod] is not None


@pytest.mark.parametrize(
    ("obj", "annotation"),
    [
        (job_set(jobs(2, 2, cpu=1)), "alpha.jobset.sigs.k8s.io/exclusive-topology"),
        (lws(2, 2, workerTemplate=template(1)), "leaderworkerset.sigs.k8s.io/exclusive-topology"),
    ],
)
def test_exclusive_placement_takes_a_domain_for_each_group(obj, annotation):
    exclusive = edit(obj, metadata={"annotations": {annotation: "rack"}})
    assert len(placed(*nodes(2, per_rack=2), obj)) == 4
    assert len(placed(*nodes(2, per_rack=2), exclusive)) == 2
    assert len(placed(*nodes(2), exclusive)) == 4


@pytest.mark.parametrize(
    ("group", "workers"),
    [
        ({"numOfHosts": 2}, 4),
        ({"minReplicas": 3}, 3),
        ({"maxReplicas": 1}, 1),
        ({"replicas": None}, 0),
        ({"suspend": True}, 0),
    ],
)
def test_how_many_workers_a_ray_group_has(group, workers):
    assert (
        len(placements(*nodes(1), custom("ray.io/v1", "RayCluster", **ray(**group)))) == 1 + workers
    )


def test_what_kuberay_adds_takes_room():
    spec = ray({"enableInTreeAutoscaling": True}, replicas=0)
    result = simulate(*nodes(1), custom("ray.io/v1", "RayJob", rayClusterSpec=spec))
    assert [pod["name"] for pod in result["pods"]] == ["x-head-0", "x-submitter"]
    tight = placements(o.node("n", "3999m"), custom("ray.io/v1", "RayJob", rayClusterSpec=spec))
    assert tight == {"x-head-0": "n", "x-submitter": None}  # 3 CPUs, and half a one for each


def test_a_gang_that_counts_pods_which_wait_for_it_never_starts():
    first = {"name": "a", "replicas": 1, "template": template()}
    job = volcano(first, first | {"name": "b", "dependsOn": {"name": ["a"]}})
    assert placements(*nodes(2), job) == {"x-a-0": None}
    assert "waits for ever" in notes(*nodes(2), job)
    assert placed(*nodes(2), edit(job, spec={"minAvailable": 1})) == ["x-a-0", "x-b-0"]
    assert "waits for ever" in notes(*nodes(3), mpi(launcherCreationPolicy="WaitForWorkersReady"))


def test_what_is_left_out_is_unchecked():
    [job, runtime], patched = train_job(), train_job(runtimePatches=[{"manager": "m"}])[0]
    for objects, reason in (
        ([job], "add the ClusterTrainingRuntime x"),
        ([patched, runtime], "runtimePatches"),
    ):
        [unchecked] = simulate(*nodes(3), *objects)["unchecked"]
        assert (
            unchecked["what"] == "TrainJob.trainer.kubeflow.org" and reason in unchecked["reason"]
        )


def test_an_object_of_a_dump_has_its_pods_and_a_written_one_replaces_them():
    labels = {"training.kubeflow.org/job-name": "x"}
    old = running("x-master-0", "n0", 3, "PyTorchJob/x", labels=labels)
    assert placements(*nodes(3), stored(pytorch()), old) == {}
    assert len(placed(*nodes(3), stored(pytorch()), old, pytorch())) == 3
    assert len(placed(*nodes(4), stored(pytorch()), old, stored(pytorch(3)))) == 4
    assert len(placed(*nodes(3), stored(pytorch()))) == 3
    ended = {"status": {"conditions": [{"type": "Succeeded", "status": "True"}]}}
    assert placements(*nodes(3), stored(pytorch()) | ended) == {}


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        (pytorch(-1), "spec.pytorchReplicaSpecs.Worker.replicas: must be at least 0"),
        (pytorch(2_000_000_000), "past the limit of 150,000"),
        (job_set(jobs(2_000_000_000, 2_000_000_000)), "past the limit of 150,000"),
        (pytorch() | {"kind": "PytorchJob"}, 'did you mean "PyTorchJob"'),
        (lws(size=0), "size: must be at least 1"),
        (custom("ray.io/v1", "RayCluster"), "spec.headGroupSpec: is required"),
        (custom("ray.io/v1", "RayJob"), "spec.rayClusterSpec: is required"),
        (custom("ray.io/v1", "RayCluster", **ray(minReplica=1)), 'did you mean "minReplicas"'),
        (lws(leaderTemplate=template(nodeSelecter={})), 'did you mean "nodeSelector"'),
        (
            job_set(jobs(1, 1, priorityClassName="none")),
            "spec.replicatedJobs[0].template.spec.template.spec.priorityClassName: there is no",
        ),
    ],
)
def test_a_mistake_is_named(obj, message):
    assert message in refusal(*nodes(1), obj)


def job(size, annotations=None, labels=None, kind="Job", **spec):
    written = workload(kind, o.pod("j", 3), **spec)
    written["spec"]["template"]["metadata"]["annotations"] = annotations or {}
    written["spec"]["parallelism" if kind == "Job" else "replicas"] = size
    written["apiVersion"] = "batch/v1" if kind == "Job" else "apps/v1"
    return edit(written, metadata={"labels": labels or {}})


@pytest.mark.parametrize(
    "obj",
    [
        job(3, labels=KUEUE),
        stored(job(3, labels=KUEUE, suspend=True)),
        stored(edit(pytorch(runPolicy={"suspend": True}), metadata={"labels": KUEUE})),
    ],
)
def test_what_kueue_suspends_is_simulated_as_admitted(obj):
    result = simulate(*nodes(3), obj)
    assert (sum(bool(pod["node"]) for pod in result["pods"]), result["unchecked"]) == (3, [])
    assert "simulated as admitted" in result["notes"][0]


def test_kueue_admits_a_job_only_within_its_topology():
    assert placed(*nodes(4, per_rack=2), job(3, RACK, KUEUE)) == []
    assert len(placed(*nodes(4, per_rack=3), job(3, RACK, KUEUE))) == 3


def test_an_annotation_that_has_no_effect_is_a_note():
    [note] = simulate(*nodes(3), job(3, RACK))["notes"]
    assert "podset-required-topology is ignored: the pod is in no PodGroup" in note


def test_one_annotation_makes_a_gang():
    size = {"berth/gang-size": "3"}
    assert placed(*nodes(2), job(3, size)) == []
    assert (
        len(placed(*nodes(3), job(3, size, kind="StatefulSet", podManagementPolicy="Parallel")))
        == 3
    )
    [pod] = simulate(*nodes(3), job(3, size, kind="StatefulSet"))["pods"]
    assert "podManagementPolicy: Parallel" in pod["message"]
    [pod] = simulate(*nodes(3), job(1, {"berth/gang-size": "all"}))["pods"]
    assert "must be a number of pods" in pod["message"]


def test_kais_pod_group_is_read():
    group = pod_group("g", 3, queue="q") | {"apiVersion": "scheduling.run.ai/v2alpha2"}
    assert placed(*nodes(2), group, job(3, {"pod-group-name": "g"})) == []


def test_the_configuration_may_be_chart_values(tmp_path):
    values = tmp_path / "values.yaml"
    profile = {"plugins": {"multiPoint": {"disabled": [{"name": "Coscheduling"}]}}}
    values.write_text(json.dumps({"replicas": 3, "config": {"profiles": [profile]}}))
    found = placements(*nodes(2), pytorch(), args=["--config", values])
    assert sum(map(bool, found.values())) == 2
    values.write_text("replicas: 3\nconfig:\n  profile: []\n")
    assert "values.yaml:3: profile: unknown field" in run("-", "--config", values).stderr
