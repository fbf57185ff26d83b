"""What keeps an answer from being an all-clear, other than a pending pod."""

from collections import defaultdict
from collections.abc import Iterator

from cluster.explain.section import some
from cluster.simulate.objects import Unchecked
from cluster.simulate.simulation import Simulation
from workers.engine import SchedulerConfig
from workers.framework.extenders import binder_for, deciding_for
from workers.model import Pod

DEFAULT_SCHEDULER = "default-scheduler"


def down(simulation: Simulation) -> dict[str, str]:
    """The pods that would not run, though they are not pending, and why."""
    found = dict(_lost(simulation)) | dict(_rejected(simulation)) | simulation.inventory.down
    for key in simulation.pending():
        found.pop(key, None)
    return found


def _lost(simulation: Simulation) -> Iterator[tuple[str, str]]:
    for eviction in simulation.evictions:
        if eviction.victim.key not in simulation.outcomes and not eviction.victim.terminating:
            yield eviction.victim.key, "it is preempted, and no controller brings it back"
    failed = {usage.node.name for usage in simulation.usage() if usage.unreachable}
    for key, outcome in simulation.outcomes.items():
        owner = outcome.pod.controller
        if outcome.node in failed and not (owner and owner.kind == "DaemonSet"):
            yield key, "it is placed on an unreachable node, which it tolerates"


def _rejected(simulation: Simulation) -> Iterator[tuple[str, str]]:
    """A new pod that names its node meets no scheduler, only the kubelet."""
    usage = {each.node.name: each for each in simulation.usage()}
    for manifest in simulation.inventory.all("Pod"):
        if manifest.stored or manifest.terminating or not (name := manifest.spec.get("nodeName")):
            continue
        if (node := usage.get(name)) is None or node.unreachable:
            yield manifest.key, f"it names the node {name}, which is missing or unreachable"
            continue
        asked = ["pods", *(r for r, amount in manifest.record(Pod).held.resources if amount)]
        if short := [r for r in asked if node.requested[r] > node.node.allocatable.get(r, 0)]:
            yield manifest.key, f"it names the node {name}, which lacks {', '.join(short)}"


def unchecked(simulation: Simulation, config: SchedulerConfig) -> list[Unchecked]:
    return [*simulation.inventory.unchecked, *_decided_by_others(simulation, config)]


def _decided_by_others(simulation: Simulation, config: SchedulerConfig) -> Iterator[Unchecked]:
    pods: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, outcome in simulation.outcomes.items():
        if outcome.node is None:
            continue
        # The outcome's pod names the profile that stood in.
        name = simulation.inventory["Pod"][key].spec.get("schedulerName") or DEFAULT_SCHEDULER
        if name not in (DEFAULT_SCHEDULER, *config.profiles):
            pods["schedulers", f"no profile is named {name}, so another stood in"].append(key)
        vetoes = [each for each in deciding_for(outcome.pod, config.extenders) if each.filter_verb]
        for extender in filter(None, {*vetoes, binder_for(outcome.pod, config.extenders)}):
            reason = f"the extender {extender.url_prefix} may refuse, and is not asked"
            pods["extenders", reason].append(key)
    for (what, reason), keys in sorted(pods.items()):
        yield Unchecked(what, some(keys), reason)
