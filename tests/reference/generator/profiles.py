"""Random KubeSchedulerConfigurations."""

from tests.reference.attempt import DEFAULT_WEIGHTS
from tests.reference.generator import nodes, pods

RESOURCES = ["cpu", "memory", "ephemeral-storage", nodes.GPU, nodes.HUGE_PAGES]


def fit_args(dice):
    strategy = {"type": dice.pick("LeastAllocated", "MostAllocated", "RequestedToCapacityRatio")}
    if dice.chance(0.6):
        names = dice.some(RESOURCES, 4, least=2)
        strategy["resources"] = [{"name": n, "weight": dice.randint(1, 5)} for n in names]
    if strategy["type"] == "RequestedToCapacityRatio":
        points = sorted(dice.some(range(0, 101, 5), 4, least=2))
        shape = [{"utilization": point, "score": dice.randint(0, 10)} for point in points]
        strategy["requestedToCapacityRatio"] = {"shape": shape}
    return {
        "scoringStrategy": strategy,
        **dice.maybe(0.3, ignoredResources=[nodes.GPU]),
        **dice.maybe(0.3, ignoredResourceGroups=[nodes.FPGA.split("/")[0]]),
    }


def custom_profile(dice, scheduler_name):
    added = nodes.node_affinity(dice, [], dice.chance(0.2), dice.chance(0.8))
    args = {
        "NodeResourcesFit": fit_args(dice),
        "NodeResourcesBalancedAllocation": dice.maybe(
            0.5, resources=[{"name": n, "weight": 1} for n in dice.some(RESOURCES, 5, least=2)]
        ),
        "PodTopologySpread": dice.maybe(
            0.5, defaultingType="List", defaultConstraints=pods.spread_rules(dice)
        ),
        "NodeAffinity": dice.maybe(0.5, addedAffinity=added),
        "InterPodAffinity": dice.maybe(0.6, hardPodAffinityWeight=dice.pick(0, 7, 100))
        | dice.maybe(0.3, ignorePreferredTermsOfExistingPods=True),
    }
    first, second, third = dice.sample(list(DEFAULT_WEIGHTS), 3)
    plugins = {
        "multiPoint": dice.maybe(0.5, enabled=[{"name": first, "weight": dice.randint(1, 9)}])
        | dice.maybe(0.2, disabled=[{"name": dice.pick("NodePorts", "NodeUnschedulable")}]),
        "score": dice.maybe(0.5, enabled=[{"name": second, "weight": dice.randint(1, 9)}])
        | dice.maybe(0.3, disabled=[{"name": third}]),
    }
    return {
        "schedulerName": scheduler_name,
        "plugins": plugins,
        "pluginConfig": [{"name": plugin, "args": each} for plugin, each in args.items() if each],
    }


def configuration(dice):
    """The default profile and two random ones."""
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [
            {"schedulerName": "berth"},
            custom_profile(dice, "second"),
            custom_profile(dice, "third"),
        ],
    }
