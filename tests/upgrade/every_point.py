"""With `every_name.py` and the example of licenses, this uses all of release 0.2's plugin API."""

import numpy as np

from workers.plugins import (
    ClusterScore,
    FailedAttempt,
    Group,
    GroupProgress,
    GroupRefusal,
    GroupTrial,
    Held,
    Plugin,
    PodGroup,
    PostFilter,
    PostFilterResult,
    PreEnqueue,
    Rank,
    ScoreState,
    StatusWriter,
    VictimRule,
)


def crew(name, cluster):
    return [pod for pod in cluster.records("Pod").values() if pod.labels.get("crew") == name]


class Crews(Group, PreEnqueue, StatusWriter):
    """The pods with one value of the label `crew` start together."""

    def pre_enqueue(self, pod, cluster):
        return Held("OnLeave", "the pod is on leave") if "leave" in pod.labels else None

    def group_of(self, pod, cluster):
        if name := pod.labels.get("crew"):
            pending = self.progress(name, cluster).pending
            return PodGroup(name, pending, len(pending))
        return None

    def place(self, group, trial: GroupTrial):
        if all(trial.place(member) for member in group.members):
            return None
        return GroupRefusal(f"crew {group.name} stays ashore. {trial.why_not()}")

    def rank(self, pod, cluster):
        return Rank(0, 0, pod.labels["crew"]) if "crew" in pod.labels else None

    def progress(self, name, cluster):
        pending = [pod for pod in crew(name, cluster) if not pod.node_name]
        bound = [pod for pod in crew(name, cluster) if pod.node_name]
        return GroupProgress(len(pending), bound, pending)

    def writes(self, cluster):
        return ()


class Captains(VictimRule):
    def protects(self, victim, preemptor, cluster):
        return "captain" in victim.labels


class Stowaways(PostFilter):
    """They make way for a pod of any priority."""

    def post_filter(self, attempt: FailedAttempt):
        for row in attempt.resolvable.tolist():
            pods = (placement.pod for placement in attempt.cluster.pods.on(row))
            victims = tuple(pod for pod in pods if "stowaway" in pod.labels)
            with attempt.dry_run(row) as dry_run:
                for victim in victims:
                    dry_run.remove(victim)
                if victims and not dry_run.verdict():
                    return PostFilterResult(attempt.cluster.table.infos[row].node.name, victims)
        return PostFilterResult(node="")


class FlagshipScores(ScoreState):
    def __init__(self, cluster):
        self._infos = cluster.table.infos

    def scores(self, rows):
        return np.array([100 * (self._infos[row].node.name == "flagship") for row in rows])


class Flagship(ClusterScore[bool]):
    def prepare(self, pod, cluster):
        return True

    def start(self, input, cluster):
        return FlagshipScores(cluster)


PLUGIN = Plugin(
    "Crews",
    score=Flagship,
    pre_enqueue=Crews,
    group=Crews,
    status=Crews,
    victims=Captains,
    post_filter=Stowaways,
)
