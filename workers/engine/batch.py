"""Planning a batch: its pods in order, with their classes and groups."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from msgspec import structs

from workers.engine.classes import Classifier, PodClass
from workers.engine.state import EngineState
from workers.framework.calls import PluginError, Step
from workers.framework.groups import MAX_GROUP_SIZE, Group, PodGroup
from workers.model import Pod


@dataclass(eq=False)
class PlannedGroup:
    step: Step[Group]
    group: PodGroup
    """With only the members that are ours to place now."""
    error: str = ""
    """Set by the caller, to fail the members untried."""


@dataclass(eq=False)
class Batch:
    pods: list[Pod] = field(default_factory=list)
    """A group's members follow each other, whether or not they were asked for."""
    class_of: list[PodClass] = field(default_factory=list)
    """For each pod, in order."""
    groups: dict[int, PlannedGroup] = field(default_factory=dict)
    """By the position of the first member."""
    classes: list[PodClass] = field(default_factory=list)
    rejected_winners: list[str] = field(default_factory=list)
    """Nodes that a worker's answer led to, and that the leader's own table refused."""


def plan(state: EngineState, pods: Iterable[Pod], keep_going: Callable[[], bool]) -> Batch:
    batch, classifier = Batch(), state.classifier()
    grouped: set[str] = set()
    for pod in pods:
        if batch.pods and not keep_going():
            break
        if pod.uid in grouped:
            continue
        try:
            if _add_group(state, batch, classifier, pod, grouped):
                continue
            cls = classifier.class_of(pod)
        except PluginError as error:
            cls = replace(classifier.class_of(pod))
            cls.fail(error)
        batch.pods.append(pod)
        batch.class_of.append(cls)
    batch.classes = list(classifier.classes.values())
    return batch


def _add_group(
    state: EngineState, batch: Batch, classifier: Classifier, pod: Pod, grouped: set[str]
) -> bool:
    for step in state.pipelines[pod.scheduler_name].groups:
        with state.limit:
            group = step.call(step.extension.group_of, pod, state.cluster)
            if group is None:
                continue
            name, listed = step.returning(PodGroup, group).name, group.members
            step.returning(int, group.minimum)
            uids = step.call(_uids, listed, pod)
            if (size := step.call(len, listed)) > MAX_GROUP_SIZE:
                problem = f"{name} has {size} pods, over Berth's limit of {MAX_GROUP_SIZE}"
                raise PluginError(step.says(problem))
            members = [
                state.pods.pending[uid]
                for uid in uids
                if uid not in grouped and state.awaits_a_node(uid)
            ]
            if (priority := group.priority) is not None:
                members = [_at_priority(member, priority) for member in members]
            classes = [classifier.class_of(member) for member in members]
        if pod.uid not in (member.uid for member in members):
            return False  # its own turn will say what is wrong with it
        batch.groups[len(batch.pods)] = PlannedGroup(step, group._replace(members=members))
        batch.pods += members
        batch.class_of += classes
        grouped.update(member.uid for member in members)
        return True
    return False


def _uids(members: Iterable[Pod], pod: Pod) -> list[str]:
    return list(dict.fromkeys(member.uid for member in (*members, pod)))


def _at_priority(pod: Pod, priority: int) -> Pod:
    return pod if pod.priority == priority else structs.replace(pod, priority=priority)
