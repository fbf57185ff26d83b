"""The plugins that a profile can name."""

from collections.abc import Mapping
from dataclasses import dataclass

from workers.plugins import args as a


@dataclass(frozen=True)
class Plugin:
    name: str
    filter: object = None
    score: object = None
    args: type[a.Args] = a.Args


def registry() -> Mapping[str, Plugin]:
    return {
        p.name: p
        for p in (
            Plugin("NodeUnschedulable", True),
            Plugin("NodeName", True),
            Plugin("TaintToleration", True, True),
            Plugin("NodeAffinity", True, True, a.NodeAffinityArgs),
            Plugin("NodePorts", True),
            Plugin("NodeResourcesFit", True, True, a.NodeResourcesFitArgs),
            Plugin("VolumeRestrictions", True),
            Plugin("NodeVolumeLimits", True),
            Plugin("VolumeBinding", True, None, a.VolumeBindingArgs),
            Plugin("VolumeZone", True),
            Plugin("PodTopologySpread", True, True, a.PodTopologySpreadArgs),
            Plugin("InterPodAffinity", True, True, a.InterPodAffinityArgs),
            Plugin("DefaultPreemption", None, None, a.DefaultPreemptionArgs),
            Plugin(
                "NodeResourcesBalancedAllocation", None, True, a.NodeResourcesBalancedAllocationArgs
            ),
            Plugin("ImageLocality", None, True),
            Plugin("NodePreferAvoidPods", None, True),
        )
    }


def installed_plugins() -> Mapping[str, str]:
    return {}
