"""Puts the engine's explanation of a pending pod into words."""

from collections.abc import Iterator

from cluster.explain import scattered
from cluster.explain.section import Section, counted, some
from workers.engine import Explanation


def obstacles(found: Explanation, said: str = "") -> Iterator[Section]:
    """`said` is the pod's last message, if that is printed above. It is not repeated."""
    if found.preemption and found.only_waits:
        yield Section("Room is being made", [_sentence(found.preemption.detail)])
        return
    if found.error:
        yield Section("Berth cannot schedule it", [found.message])
    if found.gate and found.gate not in said:
        yield Section("It is held back", [_sentence(found.gate)])
    if found.group_refusal not in said:
        title = "Its gang goes on without it" if found.is_spare else "Its gang cannot start"
        yield Section(title, [found.group_refusal])
    if found.feasible and not found.gate:
        where = f"{found.feasible:,} of {counted(found.nodes, 'node')}"
        yield Section("As things stand", [f"{where} can take it: it {found.message}."])
    if found.fragmentation:
        yield scattered.section(found.fragmentation)
    if found.details:
        yield Section("Also", list(found.details))
    if found.rules:
        rows = [
            (
                f"{rule.count:,} of {found.nodes:,}",
                rule.reason.removeprefix("node(s) "),
                some(rule.nodes, rule.count),
            )
            for rule in found.rules
        ]
        yield Section("Every rule that fails", columns=("nodes", "reason", "which"), rows=rows)
    if found.nearest:
        misses = [f"{miss.node} {'; '.join(miss.obstacles)}" for miss in found.nearest]
        yield Section("Nearest misses", misses)
    if found.smallest_change:
        yield Section(
            "Smallest change", [_sentence(found.smallest_change), *map(_note, found.notes)]
        )
    if found.preemption:
        verdict = "Helps" if found.preemption.helps else "Does not help"
        verdict = "Under way" if found.preemption.under_way else verdict
        yield Section("Preemption", [f"{verdict}: {found.preemption.detail}."])


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _note(text: str) -> str:
    """A note may begin with a name, whose case must stay."""
    return f"Note: {text}."
