"""The fields of the operators' specs, in the notation of `schema.check`.

Fields that no pod's place depends on are only named, so that a misspelt one can be told from them.
"""

from typing import Any

from cluster.simulate.schema import QUANTITIES, Outline
from workers.config.selectors import Labels
from workers.config.validation import Count, Positive

_TEMPLATE = "V1PodTemplateSpec"
_RESOURCES = "V1ResourceRequirements"


def _named(names: str) -> Outline:
    return dict.fromkeys(names.split(), Any)


JOB_SET: Outline = {
    "replicatedJobs!": [
        {
            "name!": str,
            "template!": "V1JobTemplateSpec",
            "replicas": Count,
            "groupName": str,
            "dependsOn": [Any],
        }
    ],
    "suspend": bool,
    "startupPolicy": {"startupPolicyOrder": str},
    **_named("network successPolicy failurePolicy coordinator managedBy volumeClaimPolicies"),
    **_named("ttlSecondsAfterFinished"),
}

TRAIN_JOB: Outline = {
    "runtimeRef!": {"name!": str, "kind": str, "apiGroup": str},
    "trainer": {
        "numNodes": Count,
        "resourcesPerNode": _RESOURCES,
        **_named("image command args env numProcPerNode"),
    },
    "suspend": bool,
    "labels": Labels,
    "annotations": dict[str, str],
    **_named("initializer runtimePatches podTemplateOverrides podSpecOverrides managedBy"),
    **_named("activeDeadlineSeconds"),
}
TRAINING_RUNTIME: Outline = {
    "template!": {"metadata": "V1ObjectMeta", "spec!": JOB_SET},
    "mlPolicy": {
        "numNodes": Count,
        "mpi": {
            "runLauncherAsNode": bool,
            **_named("numProcPerNode mpiImplementation sshAuthMountPath"),
        },
        **_named("torch jax xgboost flux"),
    },
    "podGroupPolicy": {
        "coscheduling": {"scheduleTimeoutSeconds": Count},
        "volcano": {"networkTopology": dict[str, Any]},
    },
}


def kubeflow(replica_specs: str, roles: str, others: str = "") -> Outline:
    """Training Operator v1 takes a role's name in any case."""
    role = {"template!": _TEMPLATE, "replicas": Count, "restartPolicy": str}
    spellings = [form for name in roles.split() for form in (name, name.lower(), name.upper())]
    return {
        f"{replica_specs}!": dict.fromkeys(spellings, role),
        "runPolicy": {
            "suspend": bool,
            "schedulingPolicy": {
                "minAvailable": Count,
                "minResources": QUANTITIES,
                "queue": str,
                "priorityClass": str,
                "scheduleTimeoutSeconds": Count,
            },
            **_named("cleanPodPolicy ttlSecondsAfterFinished activeDeadlineSeconds backoffLimit"),
            **_named("managedBy"),
        },
        **_named(others),
    }


MPI_JOB: Outline = kubeflow(
    "mpiReplicaSpecs",
    "Launcher Worker",
    "slotsPerWorker sshAuthMountPath mpiImplementation mainContainer cleanPodPolicy",
) | {"runLauncherAsWorker": bool, "launcherCreationPolicy": str}

_RAY_GROUP: Outline = {
    "template!": _TEMPLATE,
    "labels": Labels,
    **_named("rayStartParams resources"),
}
RAY_CLUSTER: Outline = {
    "headGroupSpec!": _RAY_GROUP
    | _named("serviceType headService enableIngress ingressOptions replicas"),
    "workerGroupSpecs": [
        {
            "groupName!": str,
            **_RAY_GROUP,
            **dict.fromkeys(("replicas", "minReplicas", "maxReplicas", "numOfHosts"), Count),
            "suspend": bool,
            **_named("idleTimeoutSeconds priority scaleStrategy"),
        }
    ],
    "suspend": bool,
    "enableInTreeAutoscaling": bool,
    "autoscalerOptions": {
        "resources": _RESOURCES,
        **_named("image imagePullPolicy securityContext idleTimeoutSeconds upscalingMode version"),
        **_named("env envFrom volumeMounts command args"),
    },
    **_named("rayVersion upgradeStrategy authOptions managedBy headServiceAnnotations tlsOptions"),
    **_named("gcsFaultToleranceOptions historyServerOptions networkPolicy"),
}
RAY_JOB: Outline = {
    "rayClusterSpec": RAY_CLUSTER,
    "submitterPodTemplate": _TEMPLATE,
    "submissionMode": str,
    "clusterSelector": dict[str, str],
    "suspend": bool,
    **_named("activeDeadlineSeconds backoffLimit metadata submitterConfig managedBy jobId"),
    **_named("deletionStrategy deletionPolicy entrypoint runtimeEnvYAML entrypointResources"),
    **_named("entrypointNumCpus entrypointNumGpus ttlSecondsAfterFinished"),
    **_named("preRunningDeadlineSeconds shutdownAfterJobFinishes"),
}
RAY_SERVICE: Outline = {
    "rayClusterConfig!": RAY_CLUSTER,
    "suspend": bool,
    **_named("serveConfigV2 serveService upgradeStrategy excludeHeadPodFromServeSvc managedBy"),
    **_named("serviceUnhealthySecondThreshold deploymentUnhealthySecondThreshold"),
    **_named("rayClusterDeletionDelaySeconds"),
}

LEADER_WORKER_SET: Outline = {
    "replicas": Count,
    "leaderWorkerTemplate!": {
        "leaderTemplate": _TEMPLATE,
        "workerTemplate!": _TEMPLATE,
        "size": Positive,
        "subGroupPolicy": {"subGroupSize": Positive, "subGroupPolicyType": str},
        "volumeClaimTemplates": ["V1PersistentVolumeClaim"],
        **_named("restartPolicy persistentVolumeClaimRetentionPolicy"),
    },
    **_named("startupPolicy rolloutStrategy networkConfig"),
}

VOLCANO_JOB: Outline = {
    "tasks!": [
        {
            "name": str,
            "template!": _TEMPLATE,
            "replicas": Count,
            "minAvailable": Count,
            **_named("policies topologyPolicy maxRetry dependsOn partitionPolicy"),
        }
    ],
    "minAvailable": Count,
    **dict.fromkeys(("schedulerName", "queue", "priorityClassName"), str),
    "volumes": [
        {"mountPath": str, "volumeClaimName": str, "volumeClaim": "V1PersistentVolumeClaimSpec"}
    ],
    "networkTopology": dict[str, Any],
    **_named("policies plugins runningEstimate maxRetry ttlSecondsAfterFinished minSuccess"),
}
