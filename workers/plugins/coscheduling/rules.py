"""What a gang means outside its own placement: at the queue's door, as a victim, and in status."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC, datetime

from workers.model.membership import (
    KUBERNETES,
    POD_GROUPS,
    VOLCANO,
    Membership,
    gang_size_fault,
    unhonoured_wish,
)
from workers.plugins import (
    SCHEDULER_ERROR,
    Cluster,
    Held,
    Patch,
    Pod,
    PreEnqueue,
    StatusWriter,
    VictimRule,
    Write,
)
from workers.plugins.coscheduling.gang import Gang, title
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.coscheduling.members import task_of
from workers.plugins.toolkit import WholeGroup

WAITING_FOR_GANG = "WaitingForGang"
_INITIALLY_SCHEDULED = "PodGroupInitiallyScheduled"


class EnoughMembers(PreEnqueue):
    def wake_token(self, cluster: Cluster) -> Hashable:
        return cluster.index(Gangs).version, frozenset(cluster.served.intersection(POD_GROUPS))

    def pre_enqueue(self, pod: Pod, cluster: Cluster) -> Held | None:
        """The messages give no count, or each new member would rewrite every other's status."""
        if (membership := pod.membership) is None:
            fault = gang_size_fault(pod.annotations, pod.controller)
            return Held(SCHEDULER_ERROR, fault) if fault else None
        if not _is_read(membership, cluster):
            return None
        if (gang := cluster.index(Gangs).of(pod)) is None:
            if membership.size:  # all its pods have scheduling gates
                return _too_few(membership, membership.size)
            return Held(WAITING_FOR_GANG, f"waiting for {title(membership)} to exist")
        spec, members = gang.group.spec, gang.members
        if problem := spec.problem or gang.standing.problem:
            return Held(SCHEDULER_ERROR, f"{gang.title}: {problem}")
        if members.started + len(members.pending) < spec.min_member:
            return _too_few(membership, spec.min_member)
        if spec.min_by_task:
            short = gang.short_by_task(members.bound, members.pending)
            if task := next(iter(short), None):
                return Held(
                    WAITING_FOR_GANG, f"waiting for {gang.title} to have all of task {task}"
                )
        return None

    def warning(self, pod: Pod, cluster: Cluster) -> str:
        if pod.membership is None or _is_read(pod.membership, cluster):
            return unhonoured_wish(pod.labels, pod.annotations, pod.membership)
        return (
            f"The pod is scheduled alone, and not with {title(pod.membership)}: that API is not"
            " served, or Berth may not read it"
        )

    def explain_pod(self, pod: Pod, cluster: Cluster) -> Iterator[str]:
        if warning := self.warning(pod, cluster):
            yield f"{warning}."
        if (gang := cluster.index(Gangs).of(pod)) is None:
            return
        members, minimum = gang.members, gang.group.spec.min_member
        succeeded = members.started - len(members.bound)
        yield (
            f"{gang.title} needs {minimum} members: {len(members.bound)} are bound,"
            f" {succeeded} have succeeded and {len(members.pending)} are pending."
        )
        if (absent := minimum - members.started - len(members.pending)) > 0:
            yield f"It is short of {absent} pods that do not exist, or have scheduling gates."


def _is_read(membership: Membership, cluster: Cluster) -> bool:
    return bool(membership.size) or membership.kind in cluster.served


def _too_few(membership: Membership, minimum: int) -> Held:
    message = f"waiting for {title(membership)} to have {minimum} members"
    if membership.kind == "StatefulSet gang":  # by default it makes a pod once the last one runs
        message += ", which takes podManagementPolicy: Parallel"
    return Held(WAITING_FOR_GANG, message)


class WholeGangs(VictimRule):
    """Members above the minimum go singly, and first. Below it, the gang goes whole."""

    woken_by = ()

    def is_active(self, cluster: Cluster) -> bool:
        return any(map(cluster.records, POD_GROUPS)) or cluster.index(Gangs).any_is_implied()

    def concerns(self, victim: Pod, cluster: Cluster) -> bool:
        return victim.membership is not None

    def is_spare(self, victim: Pod, cluster: Cluster) -> bool:
        gang = cluster.index(Gangs).of(victim)
        return bool(gang and gang.have > gang.group.spec.min_member and not _breaks(gang, [victim]))

    def together(self, victims: Sequence[Pod], cluster: Cluster) -> Iterator[Sequence[Pod]]:
        by_gang: dict[tuple[str, str], list[Pod]] = {}
        for victim in victims:
            if membership := victim.membership:
                by_gang.setdefault((membership.kind, membership.key), []).append(victim)
        for key, pods in by_gang.items():
            if gang := cluster.index(Gangs).find(key):
                placed = gang.members.placed
                if (lost := [pod for pod in pods if pod.uid in placed]) and _breaks(gang, lost):
                    whole = WholeGroup(cluster.pods.by_uid[uid].pod for uid in placed)
                    whole.needs = gang.group.spec.min_member - (gang.have - len(whole))
                    yield whole


def _breaks(gang: Gang, lost: Sequence[Pod]) -> bool:
    spec = gang.group.spec
    if spec.evicted_singly or spec.evicted_whole:
        return spec.evicted_whole
    if gang.have - len(lost) < spec.min_member:
        return True
    have = gang.members.placed.by_task + gang.members.finished
    left = have - Counter(map(task_of, lost)) if spec.min_by_task else have
    return any(left[task] < least for task, least in spec.min_by_task)


class ReportPhase(StatusWriter):
    def writes(self, cluster: Cluster) -> Iterator[Write]:
        # Volcano's jobs make no pods until their group is past Pending. Without a profile of that
        # name, the groups are the real Volcano's to admit.
        for key in cluster.records(VOLCANO) if "volcano" in cluster.scheduler_names else ():
            gang = cluster.index(Gangs).find((VOLCANO, key))
            if gang and gang.group.phase in ("", "Pending", "Inqueue"):
                phase = "Running" if _is_whole(gang) else "Inqueue"
                if phase != gang.group.phase:
                    yield Patch(gang.group, {"status": {"phase": phase}})
        for key in cluster.records(KUBERNETES):
            gang = cluster.index(Gangs).find((KUBERNETES, key))
            if gang and _is_whole(gang) and _is_ours(gang, cluster):
                yield from _mark_scheduled(gang, cluster.now)


def _is_whole(gang: Gang) -> bool:
    return gang.members.started >= max(gang.group.spec.min_member, 1)


def _is_ours(gang: Gang, cluster: Cluster) -> bool:
    return any(pod.scheduler_name in cluster.scheduler_names for pod in gang.members.bound.values())


def _mark_scheduled(gang: Gang, now: float) -> Iterator[Write]:
    conditions = {condition.get("type"): condition for condition in gang.group.conditions}
    if conditions.get(_INITIALLY_SCHEDULED, {}).get("status") != "True":
        conditions[_INITIALLY_SCHEDULED] = {
            "type": _INITIALLY_SCHEDULED,
            "status": "True",
            "reason": "Scheduled",
            "message": "",
            "lastTransitionTime": datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        patch = {"status": {"conditions": list(conditions.values())}}
        yield Patch(gang.group, patch, subresource="status")
