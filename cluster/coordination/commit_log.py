"""The commit log: why a stale leader cannot overcommit a node.

Redis says who should lead; this protocol, kept in one Lease, says who may write.

1. A leader sends a bind only after its intent is in the Lease, by compare-and-swap.
2. The bind names the pod's version, so it can succeed only while the pod is unchanged.
3. An intent holds its room until the watch shows the pod changed or gone. It then leaves the
   log together with a watermark that covers that change.
4. A successor swaps in its token, reaches the watermark and inherits the open intents. So each
   of the old leader's binds is either seen, or reserved, or never sent.

The protocol has one exception, for a pod that the API server will not let anyone fence: see
`abandon` and `_recover`. And rule 2 does not hold for a bind that an extender makes. Its intent is
marked as delegated, and holds its room until the pod is bound or gone, however often it changes.

There is no I/O and no clock here. Both come in through `Store`, `Pods` and `Fences`, which lets
the tests run this very code under any order of messages.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from cluster.coordination.claim_log import NO_CLAIMS, ClaimIntent, ClaimLog, ClaimSource
from cluster.coordination.notice import Notice
from cluster.coordination.plan_log import OpenPlan
from cluster.coordination.turn_log import OpenTurn
from workers.state.moves import PlanRecord

FORMAT = 2
"""The newest that this code reads. It writes format 1 whenever that can hold the log."""

# An object's annotations may total 256 KiB; the rest is slack for one more batch entry.
_MAX_BYTES = 240_000
# These leave 56,000 for intents, which is a default window of pods with long names.
_CLAIMS_SHARE, PLANS_SHARE, GROUPS_SHARE = 80_000, 72_000, 32_000
MOVES_SHARE = 20_000  # for the one plan of moves. Were all shares full, the window would shrink.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_RELIST_AFTER = 1.0
_CHECK_FENCES_EVERY = 0.25


class Intent(NamedTuple):
    namespace: str
    name: str
    uid: str
    resource_version: int
    node: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def size(self) -> int:
        return len(self.namespace) + len(self.name) + len(self.uid) + len(self.node) + 40


class OpenGroup(NamedTuple):
    """A group of pods that is being bound, and that a successor must finish."""

    plugin: str
    name: str
    since: float  # wall-clock times. Safety does not rest on them.
    deadline: float
    roll_back: bool

    @property
    def size(self) -> int:
        return len(self.plugin) + len(self.name) + 60


class Log(msgspec.Struct, frozen=True):
    format: int = 1
    epoch: int = 0
    token: str = ""
    watermark: int = 0
    recovering: bool = False
    intents: tuple[Intent, ...] = ()
    # The UID of the Lease that this was written to. A copy restored from a backup is out of date.
    lease: str = ""
    # See `ClaimLog.watermark`. A Berth that knows no claims drops it, which is safe.
    claim_watermark: int | None = None
    plans: tuple[OpenPlan, ...] = ()
    moves: PlanRecord | None = None
    turns: tuple[OpenTurn, ...] = ()
    # Format 2
    claims: tuple[ClaimIntent, ...] = ()
    groups: tuple[OpenGroup, ...] = ()
    delegated: tuple[str, ...] = ()  # the pod UIDs of the intents that an extender binds


class Stored(NamedTuple):
    uid: str
    resource_version: str
    log: Log
    holder: str
    notice: Notice | None = None
    step_down: str = ""  # the token of a term that has been asked to end


class Unconfirmed(Exception):
    """A request was refused or went unanswered. A swap may have happened, or happen yet."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # the seconds for which the server asked to be left alone


class Outraced(Unconfirmed):
    """A swap was refused because the Lease had changed, which is no fault of the server's."""


class CannotLead(Exception):
    """This term is over, or must not begin."""


class Store(Protocol):
    async def read(self) -> Stored | None: ...

    async def swap(self, current: Stored | None, log: Log) -> Stored:
        """Replace exactly `current`; None creates."""


class Pods(Protocol):
    """This replica's view of the pods."""

    @property
    def position(self) -> int:
        """Every change up to this version has been applied."""

    @property
    def watermark(self) -> int:
        """The highest version of a pod object applied. An idle watch may never reach `position`."""

    def unchanged(self, intent: Intent) -> bool: ...

    def bindable(self, intent: Intent) -> bool:
        """The pod, at whatever version, has no node and is not being deleted."""

    def unbound(self) -> Iterable[Intent]:
        """Each pod that a leader could have an intent for."""

    async def advance(self, timeout: float) -> bool:
        """Apply what the watch brings; False if nothing came in time."""

    async def latest_version(self) -> int:
        """The API server's version at some moment after this call began."""

    async def relist(self) -> None:
        """Apply a consistent list that begins after this call."""


class Fences(Protocol):
    """Changes the pending pods after the log was lost."""

    def fence_all(self, intents: Sequence[Intent], *, first_start: bool) -> None:
        """Begin to change each pod, and keep trying."""

    def waited_enough(self) -> bool:
        """The pods that are still unchanged must not hold the others up any longer."""

    def go_on_without(self, intents: Sequence[Intent]) -> None:
        """The recovery is over, and these pods, if any, are unchanged."""


def _mark_size(uid: str) -> int:
    return len(uid) + len('"",')


def size_of(moves: PlanRecord | None) -> int:
    return len(msgspec.json.encode(moves)) if moves else 0


class CommitLog:
    """One term's hold on the log. The owner abandons its calls when it loses the lock."""

    def __init__(
        self,
        store: Store,
        pods: Pods,
        fences: Fences,
        token: str,
        sleep: Callable[[float], Awaitable[None]],
        on_trouble: Callable[[Unconfirmed], None] = lambda error: None,
        claims: ClaimSource = NO_CLAIMS,
    ) -> None:
        self.open: dict[str, Intent] = {}  # by pod UID, in order of decision
        self.groups: dict[str, OpenGroup] = {}  # by name
        self.plans: dict[OpenPlan, None] = {}  # oldest first
        self.moves: PlanRecord | None = None
        self.turns: tuple[OpenTurn, ...] = ()
        self.delegated: set[str] = set()  # a subset of the keys of `open`
        self.claims = ClaimLog(claims, self.open)
        self._store = store
        self._pods = pods
        self._fences = fences
        self._token = token
        self._sleep = sleep
        self._on_trouble = on_trouble
        self._bytes = 0
        self._pause = _FIRST_PAUSE
        self._stored: Stored

    @property
    def epoch(self) -> int:
        return self._stored.log.epoch

    @property
    def recovering(self) -> bool:
        return self._stored.log.recovering

    @property
    def full(self) -> bool:
        return self._bytes + self.claims.bytes > _MAX_BYTES

    @property
    def half_full(self) -> bool:
        return self._bytes > _MAX_BYTES // 2

    def has_room(self, size: int) -> bool:
        return self._bytes + self.claims.bytes + size <= _MAX_BYTES

    def has_room_for(self, intent: ClaimIntent) -> bool:
        """Claims get a third of the Lease, or else one intent at a time."""
        within_share = self.claims.bytes + intent.size <= _CLAIMS_SHARE or not self.claims.open
        return within_share and self.has_room(intent.size)

    @property
    def outdated(self) -> bool:
        """The Lease lists records that have been closed since: of intents, all of them."""
        stored = self._stored.log
        if (stored.claims and not self.claims.open) or len(stored.plans) > len(self.plans):
            return True
        return (not self.open and bool(stored.intents)) or len(stored.groups) > len(self.groups)

    async def claim(self, last_epoch: int = 0, only_version: str | None = None) -> None:
        """Swap in this term's token. From here on, no earlier leader can commit.

        With `only_version`, give up if anyone has written the Lease since. "" means no Lease.
        """
        while True:
            try:
                current = await self._store.read()
                if current and current.log.token == self._token:
                    self._stored = current  # an unanswered swap of ours went through
                    return
                if only_version not in (None, current.resource_version if current else ""):
                    raise CannotLead("another replica wrote the Lease first")
                old = current.log if current else Log()
                claimed = replace(
                    old,
                    token=self._token,
                    epoch=max(old.epoch, last_epoch) + 1,
                    recovering=old.recovering or current is None or old.lease != current.uid,
                )
                self._stored = await self._store.swap(current, claimed)
                return
            except Unconfirmed as error:
                await self._back_off(error)

    async def catch_up(self) -> list[Intent]:
        """See all that earlier leaders did. Returns their intents that may still be bound."""
        for group in self._stored.log.groups:
            self.open_group(group)
        self._inherit_claims()
        if self.recovering:
            await self._recover()
            return []
        while self._pods.position < self._stored.log.watermark:
            if not await self._pods.advance(_RELIST_AFTER):
                # A consistent list is the whole truth, even if etcd was restored and the
                # watermark now lies in the future.
                await self._pods.relist()
                break
        for plan in self._stored.log.plans:
            self.open_plan(plan)
        self.set_moves(self._stored.log.moves)
        self.set_turns(self._stored.log.turns)
        delegated = set(self._stored.log.delegated)
        for intent in self._stored.log.intents:
            self.add(intent, delegated=intent.uid in delegated)
            self.settle(intent.uid)
        return list(self.open.values())

    def _inherit_claims(self) -> None:
        if self.recovering:
            self.claims.inherit((), watermark=None)
        else:
            self.claims.inherit(self._stored.log.claims, self._stored.log.claim_watermark)

    def add(self, intent: Intent, *, delegated: bool = False) -> None:
        self.open[intent.uid] = intent
        self._bytes += intent.size
        if delegated:
            self.delegated.add(intent.uid)
            self._bytes += _mark_size(intent.uid)

    def open_group(self, group: OpenGroup) -> None:
        self.groups[group.name] = group
        self._bytes += group.size

    def close_group(self, name: str) -> None:
        self._bytes -= self.groups.pop(name).size

    def open_plan(self, plan: OpenPlan) -> None:
        self.plans[plan] = None
        self._bytes += plan.size

    def close_plan(self, plan: OpenPlan) -> None:
        del self.plans[plan]
        self._bytes -= plan.size

    def set_moves(self, moves: PlanRecord | None) -> None:
        if moves is not self.moves:
            self._bytes += size_of(moves) - size_of(self.moves)
            self.moves = moves

    def set_turns(self, turns: tuple[OpenTurn, ...]) -> bool:
        """False if nothing changed. A gang's turn can exceed the slack, so it waits for room."""
        if turns == self.turns:
            return False
        growth = sum(each.size for each in turns) - sum(each.size for each in self.turns)
        if growth > 0 and not self.has_room(growth):
            return False
        self._bytes += growth
        self.turns = turns
        return True

    def settle(self, uid: str) -> Intent | None:
        """Close the pod's intent if the watch has shown it changed or gone."""
        intent = self.open.get(uid)
        may_land = self._pods.bindable if uid in self.delegated else self._pods.unchanged
        if intent is None or may_land(intent):
            return None
        return self._close(uid)

    def abandon(self, uid: str) -> None:
        """Close the intent of a pod that cannot be fenced. Safe only if no bind is on its way."""
        self._close(uid)

    def _close(self, uid: str) -> Intent:
        intent = self.open.pop(uid)
        self._bytes -= intent.size
        if uid in self.delegated:
            self.delegated.remove(uid)
            self._bytes -= _mark_size(uid)
        return intent

    async def commit(self) -> None:
        """Write the open intents. Their binds may be sent once this returns."""
        log = replace(
            self._stored.log,
            format=2 if self.claims.open or self.groups or self.delegated else 1,
            delegated=tuple(sorted(self.delegated)),
            groups=tuple(self.groups.values()),
            plans=tuple(self.plans),
            moves=self.moves,
            turns=self.turns,
            claims=tuple(self.claims.open.values()),
            claim_watermark=self.claims.watermark,
            intents=tuple(self.open.values()),
            watermark=self._pods.watermark,
            recovering=False,
            lease=self._stored.uid,
        )
        self._pause = _FIRST_PAUSE
        while True:
            try:
                self._stored = await self._store.swap(self._stored, log)
                return
            except Unconfirmed as error:
                await self._back_off(error)
            try:
                self._stored = await self.verify()
                if self._stored.log == log:
                    return
            except Unconfirmed as error:
                await self._back_off(error)

    async def renew(self) -> None:
        """Write the Lease as it is, as a sign of life. One attempt, which may overlap a commit."""
        before = self._stored
        try:
            after = await self._store.swap(before, before.log)
        except Outraced:
            after = await self.verify()
        if self._stored is before:
            self._stored = after

    async def verify(self) -> Stored:
        """Read the Lease, and raise CannotLead unless it is still this term's."""
        current = await self._store.read()
        if current is None or current.uid != self._stored.uid:
            raise CannotLead("the Lease was deleted")
        if current.log.token != self._token:
            raise CannotLead(f"{current.holder} claimed the Lease for epoch {current.log.epoch}")
        return current

    async def _recover(self) -> None:
        """The log was lost, so any pending pod may have a bind on its way: outdate them all.

        Intents name no version after the claim. So it is enough to see every change up to then,
        and to fence the pods that have not changed since. A fence also moves an idle watch on.
        """
        claimed_by = await self._pods.latest_version()
        fenced: set[Intent] = set()
        while True:
            old = [pod for pod in self._pods.unbound() if pod.resource_version <= claimed_by]
            if suspects := [pod for pod in old if pod not in fenced]:
                fenced.update(suspects)
                if not await self._fence(suspects):
                    await self._pods.relist()  # so that every bind which has landed is counted
                    claimed_by = min(claimed_by, self._pods.position)  # etcd may have been restored
            elif self._has_seen(claimed_by):
                break
            else:
                await self._pods.advance(_CHECK_FENCES_EVERY)  # no pod is waiting meanwhile
        self._fences.go_on_without([pod for pod in old if self._pods.unchanged(pod)])
        await self.commit()

    def _has_seen(self, version: int) -> bool:
        return self._pods.position >= version

    async def _fence(self, suspects: list[Intent]) -> bool:
        """False if some have not been seen to change, and can be waited for no longer."""
        self._fences.fence_all(tuple(suspects), first_start=self.epoch == 1)
        while suspects and not self._fences.waited_enough():
            await self._pods.advance(_CHECK_FENCES_EVERY)
            while suspects and not self._pods.unchanged(suspects[-1]):
                suspects.pop()
        return not suspects

    async def _back_off(self, error: Unconfirmed) -> None:
        if isinstance(error, Outraced):
            await self._sleep(_FIRST_PAUSE)
            return
        self._on_trouble(error)
        await self._sleep(max(self._pause, error.retry_after))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
