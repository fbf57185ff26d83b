"""What the names in a file written for kubernetes-sigs/scheduler-plugins mean here."""

from workers.engine import registry

COSCHEDULING, CAPACITY = "Coscheduling", "CapacityScheduling"

# The points at which its files enable the two plugins that Berth has too, beyond Berth's own.
POINTS = {
    COSCHEDULING: ("queueSort", "preFilter", "postFilter", "reserve", "postBind"),
    CAPACITY: ("preFilter", "reserve"),
}
IDLE_STEP = {
    COSCHEDULING: "Berth queues and decides a gang as one, and needs no such step",
    CAPACITY: "Berth counts a quota's use from the pods that hold room",
}
_BACKOFF = "a gang backs off like a pod; see podInitialBackoffSeconds"
IDLE_ARGUMENTS = {
    COSCHEDULING: {
        "podGroupBackoffSeconds": _BACKOFF,
        "deniedPGExpirationTimeSeconds": _BACKOFF,
        "podGroupRejectPercentage": "a gang that does not fit whole holds no room",
    }
}
# Each of these orders by priority first, so PrioritySort can take its place.
SORTERS = (COSCHEDULING, "QOSSort", "TopologicalSort")

_NO_SCORE = "nodes are ranked by the other scores"
_PASSED_OVER = {
    **dict.fromkeys(
        (
            "LoadVariationRiskBalancing",
            "LowRiskOverCommitment",
            "NodeMetadata",
            "NodeResourcesAllocatable",
            "Peaks",
            "PodState",
            "SySched",
            "TargetLoadPacking",
        ),
        _NO_SCORE,
    ),
    **dict.fromkeys(("QOSSort", "TopologicalSort"), "pods are ordered by priority, then by age"),
    # Its Helm chart enables this one for everybody, though few clusters publish their NUMA zones.
    "NodeResourceTopologyMatch": "a kubelet with a strict topology policy may reject a pod",
}
# To go on without these would break a rule that their users rely on.
_REFUSED = {
    "NetworkOverhead": "pods would be placed beyond their maxNetworkCost",
    "PreemptionToleration": "the pods that it protects would be evicted",
}


def passed_over(name: str) -> str | None:
    """Why a profile runs without this plugin, unless one of the same name is installed."""
    if name in _PASSED_OVER and name not in registry():
        return f"Berth lacks scheduler-plugins' {name}, so {_PASSED_OVER[name]}"
    return None


def is_lacking(name: str) -> bool:
    return bool(passed_over(name) or refusal(name))


def refusal(name: str) -> str | None:
    if name in _REFUSED and name not in registry():
        return (
            f"Berth lacks scheduler-plugins' {name}; remove it if you accept that {_REFUSED[name]}"
        )
    return None
