"""Sees a group through from its first bind until enough of it is bound.

Binds are neither atomic nor reversible. So a group is written to the commit log with its first
intent, and stays there until the watch shows it whole. Until then its members keep their nodes,
under this leader and the next. One that is still short after its timeout is rolled back.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from cluster.coordination.commit_log import GROUPS_SHARE, CommitLog, OpenGroup
from cluster.coordination.shares import Share
from cluster.kube.client import ApiError
from cluster.kube.resources import record_of
from cluster.leader.binding.evictor import Evictor
from cluster.leader.reporting.evictions import Evictions
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.observe import group_trace
from cluster.observe.evictions import ROLL_BACK
from workers.engine import Batch, GroupRef
from workers.engine.batch import PlannedGroup
from workers.framework.calls import PluginError
from workers.framework.evictions import Grounds
from workers.framework.groups import GroupProgress
from workers.model import Pod

_log = logging.getLogger("berth")
_READ_WITHIN = 0.5
_CHECK_EVERY = 0.05
_REPORT_EVERY = 60.0
_LONGEST_REST = 900.0


class _RollBacks(NamedTuple):
    in_a_row: int = 0
    rests_until: float = 0


class Groups:
    def __init__(self, services: Services, log: CommitLog, evictor: Evictor, scope: Scope) -> None:
        self._services = services
        self._engine = services.cache.engine
        self._kinds = services.settings.config.kinds
        self._log = log
        self._evictor = evictor
        self._scope = scope
        self._share = Share(GROUPS_SHARE)
        self._group_of: dict[str, str] = {}  # by pod UID, for members that have had an intent
        self._members: dict[str, dict[str, Pod]] = {}  # the same, by group
        self._rolling_back: dict[str, asyncio.Task[None]] = {}
        self._rolled_back: LRUCache[str, _RollBacks] = LRUCache(4096)
        self._kept_waiting: TTLCache[str, bool] = TTLCache(maxsize=4096, ttl=_REPORT_EVERY)
        self._checked_at = 0.0

    async def confirm(self, batch: Batch) -> None:
        """Read each group's object again: its pods may have overtaken a change to it."""
        await asyncio.gather(*(self._confirm(planned) for planned in batch.groups.values()))

    async def _confirm(self, planned: PlannedGroup) -> None:
        step, group = planned.step, planned.group
        if group.name in self._rolling_back:
            planned.error = f"{group.name} is being rolled back"
        elif (past := self._rolled_back.get(group.name)) and time.time() < past.rests_until:
            until = time.strftime("%H:%M:%S UTC", time.gmtime(past.rests_until))
            planned.error = (
                f"{group.name} was rolled back {past.in_a_row} times in a row, "
                f"and is not tried again before {until}"
            )
        if planned.error or (source := group.source) is None or source.kind not in self._kinds:
            return
        kind, client = self._kinds[source.kind], self._services.client
        try:
            found = await client.read(kind.path_of(source), _READ_WITHIN)
            read = record_of(kind, found)
            current = read is not None and step.call(step.extension.is_current, source, read)
        except PluginError as error:
            planned.error = str(error)
            return
        except ApiError as error:
            if error.status != 404:
                _log.warning("Deciding for %s as the watch shows it: %s", group.name, error)
                return
            current = False
        if not current:
            planned.error = f"{group.name} has just changed, and the watch has yet to show how"

    def has_room_for(self, pod: Pod, ref: GroupRef | None) -> bool:
        """Whether the pod's group, if it needs a new record in the Lease, can have one."""
        if (record := self._new_record(ref)) is None:
            return True
        if has_room := self._share.has_room(pod.namespace, record.size):
            self._kept_waiting.pop(record.name, None)
        elif record.name not in self._kept_waiting:
            self._kept_waiting[record.name] = True
            note = f"{record.name} waits until earlier groups are bound, or time out."
            _log.info("%s", note)
            self._services.events.waiting(pod, note)
        return has_room

    def _new_record(self, ref: GroupRef | None) -> OpenGroup | None:
        if ref is None or not ref.timeout or ref.name in self._log.groups:
            return None
        now = time.time()
        return OpenGroup(ref.plugin, ref.name, now, now + ref.timeout, ref.roll_back)

    def opening(self, pod: Pod, ref: GroupRef | None) -> None:
        """The pod is about to get an intent."""
        if record := self._new_record(ref):
            self._share.take(record.name, pod.namespace, record.size)
            self._log.open_group(record)
        if ref and ref.name in self._log.groups:
            self._follow(pod, ref.name)

    def inherit(self) -> Iterator[Pod]:
        """The pending members of the groups that an earlier leader had begun to bind."""
        for record in self._log.groups.values():
            progress = self._engine.group_progress(record.plugin, record.name)
            members = (*progress.pending, *progress.bound) if progress else ()
            self._share.take(record.name, members[0].namespace if members else "", record.size)
            self._repeat_roll_back(record)
            for pod in progress.pending if progress else ():
                self._follow(pod, record.name)
                yield pod

    def _repeat_roll_back(self, record: OpenGroup) -> None:
        """Report the members that were deleted after the group's time was up."""
        for pod, left_at in self._services.cache.preempted() if record.roll_back else ():
            is_member = pod.membership and record.name.endswith(f" {pod.membership.key}")
            if is_member and left_at > record.deadline:
                grounds = self._grounds(_shortfall(record, "members"), pod)
                Evictions(self._services).repeat(pod.uid, grounds)

    def _grounds(self, shortfall: str, member: Pod) -> Grounds:
        return Grounds(ROLL_BACK, self._engine.queue_of(member), {"shortfall": shortfall})

    def follows(self, uid: str) -> bool:
        """Whether the pod is a member of a group that is being bound."""
        return uid in self._group_of

    def check(self) -> None:
        """Between cycles."""
        if not self._log.groups or time.monotonic() - self._checked_at < _CHECK_EVERY:
            return
        self._checked_at, now = time.monotonic(), time.time()
        for record in list(self._log.groups.values()):
            progress = self._engine.group_progress(record.plugin, record.name)
            if progress is None:
                self._close(record, "deleted")
            elif progress.missing <= 0 and record.name not in self._rolling_back:
                self._close(record, "whole")
            elif now > record.deadline:
                self._time_out(record, progress)

    def _time_out(self, record: OpenGroup, progress: GroupProgress) -> None:
        name, deleting = record.name, self._rolling_back.get(record.name)
        if not (record.roll_back and progress.bound):
            if not self._has_binds_under_way(progress):
                self._close(record, "rolled_back" if deleting else "short")
        elif not self._has_binds_under_way(progress) and (deleting is None or deleting.done()):
            why = _shortfall(record, f"{progress.missing} members")
            _log.warning("%s. Deleting its %d bound members.", why, len(progress.bound))
            rolling_back = self._evictor.roll_back(progress.bound, partial(self._grounds, why))
            self._rolling_back[name] = self._scope.create_task(rolling_back)

    def _has_binds_under_way(self, progress: GroupProgress) -> bool:
        return any(pod.uid in self._log.open for pod in progress.pending)

    def _follow(self, pod: Pod, name: str) -> None:
        self._group_of[pod.uid] = name
        self._members.setdefault(name, {})[pod.uid] = pod

    def _close(self, record: OpenGroup, result: str) -> None:
        self._log.close_group(record.name)
        self._share.give_back(record.name)
        self._rolling_back.pop(record.name, None)
        members = self._members.pop(record.name, {})
        for uid in members:
            self._group_of.pop(uid, None)
            if uid not in self._log.open:
                self._engine.clear_nomination(uid)
        self._count_roll_back(record, result)
        self._services.metrics.group_results.labels(result).inc()
        group_trace.emit(record.name, record.since, result, members.values())

    def _count_roll_back(self, record: OpenGroup, result: str) -> None:
        """Each try may evict, so a group that keeps failing rests for longer each time."""
        count = self._rolled_back.pop(record.name, _RollBacks()).in_a_row
        if result == "rolled_back":
            rest = (record.deadline - record.since) * (2 ** min(count, 16) - 1)
            until = time.time() + min(rest, _LONGEST_REST)
            self._rolled_back[record.name] = _RollBacks(count + 1, until)


def _shortfall(record: OpenGroup, missing: str) -> str:
    timeout = record.deadline - record.since
    return f"{record.name} was still short of {missing} {timeout:.0f} s after its first bind"
