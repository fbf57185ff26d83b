"""When things happened: binds, leaders, and what each fault did to them."""

from bisect import bisect_right
from collections.abc import Collection
from itertools import pairwise

from cluster.lab.audit.history import History
from cluster.lab.audit.result import Bind, Fault, Gap, Term


def binds(history: History, schedulers: Collection[str]) -> list[Bind]:
    found = []
    for versions in history.pods.versions.values():
        first = versions[0]
        if first.value.node or first.value.scheduler not in schedulers:
            continue
        if bound := next((version for version in versions if version.value.node), None):
            pod, created = bound.value, first.at if first.watched else None
            found.append(Bind(bound.at, pod.key, pod.node, pod.epoch, created))
    return sorted(found, key=lambda bind: bind.at)


def leaders(history: History) -> list[Term]:
    terms: list[Term] = []
    for write in history.lease.all_versions():
        log = write.value
        if log.holder and (
            not terms or (terms[-1].holder, terms[-1].epoch) != (log.holder, log.epoch)
        ):
            terms.append(Term(write.at, log.holder, log.epoch))
    return terms


def gaps(history: History) -> list[Gap]:
    found = [
        Gap(blind.at, kind, blind.start, blind.end, blind.changed)
        for kind, log in history.logs.items()
        for blind in log.blind[1:]
    ]
    return sorted(found, key=lambda gap: gap.at)


def faults(marks: list[Fault], binds: list[Bind], terms: list[Term], ended: float) -> list[Fault]:
    """The marks, each with its effects up to the next."""
    times = [bind.at for bind in binds]
    measured = []
    for mark, until in zip(marks, [*(mark.at for mark in marks[1:]), ended], strict=False):
        after = binds[bisect_right(times, mark.at) : bisect_right(times, until)]
        began = {term.epoch for term in terms if mark.at < term.at <= until}
        takeover = next((bind.at - mark.at for bind in after if bind.epoch in began), None)
        waits = (later - earlier for earlier, later in pairwise([mark.at, *(b.at for b in after)]))
        measured.append(Fault(mark.at, mark.kind, mark.detail, takeover, max(waits, default=None)))
    return measured
