"""Gathers what is known about pods: from the API server, and from Redis if it answers.

A pending pod is judged afresh, here, against a list of the cluster and under the leader's
configuration. That asks nothing of the leader, and works when there is none.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Container, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

import redis.asyncio

from cluster.coordination.commit_log import CannotLead, Intent, Unconfirmed
from cluster.coordination.queues import RecordedDecision
from cluster.coordination.view import RedisView, leader_in
from cluster.explain import line, report
from cluster.explain.answer import Answer, Disruption, Overview, Queue, State, web_address
from cluster.explain.groups import Grouping
from cluster.explain.owners import Owners
from cluster.explain.sharing import Sharing
from cluster.explain.snapshot import Snapshot
from cluster.explain.target import POD, Target
from cluster.explain.waiting import volume_ties
from cluster.kube import paging
from cluster.kube.client import ApiClient, ApiError, Object
from cluster.kube.lease import LeaseStore
from cluster.observe.pod_trace import trace_id
from workers import config as configuration
from workers.engine import HeldRoom, SchedulerConfig, default_config
from workers.model import Namespace, Pod, parse_stored
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import describe

_REDIS_TIMEOUT = 2.0
_GROUPS_ADVISED = 50
_EXAMPLES = 3


class NotFound(Exception):
    """No object has the name that was asked about."""


@dataclass
class _Installation:
    """What Redis and the Lease say of the scheduler."""

    config: SchedulerConfig
    jaeger_url: str
    leader: str | None = None
    last_leader: str | None = None
    redis_error: str | None = None
    held: dict[str, RecordedDecision] = field(default_factory=dict)
    intents: Sequence[Intent] = ()
    holds: Sequence[HeldRoom] | None = None
    """Those that only the leader knows. None if it has not told."""
    notes: list[str] = field(default_factory=list)
    """Caveats for a judgement made under this."""


class Inquiry:
    """One question. Its methods raise ApiError if the cluster cannot be read."""

    def __init__(
        self,
        client: ApiClient,
        redis: RedisAddress | None,
        scheduler_name: str,
        lease_namespace: str,
        config: SchedulerConfig | None = None,  # this and `jaeger_url` override the replicas'
        jaeger_url: str = "",
    ) -> None:
        self._client, self._redis, self._name = client, redis, scheduler_name
        self._keys = Keys(scheduler_name)
        self._lease = LeaseStore(client, lease_namespace, scheduler_name, "", timeout=3)
        self._has_config = config is not None
        self._berth = _Installation(config or default_config(scheduler_name), jaeger_url)
        self._snapshot: Snapshot | None = None

    async def about(self, readings: Sequence[Target]) -> Answer | Overview:
        """Answers for the first of the readings that exists."""
        built_in = [target for target in readings if target.kind.is_built_in]
        if not built_in:
            return await self._about_other_kind(readings[-1])
        try:
            target, obj = await self._find(built_in)
        except (NotFound, ApiError) as error:
            is_absent = isinstance(error, NotFound) or error.status == HTTPStatus.FORBIDDEN
            if not is_absent or readings[-1] in built_in:
                raise
            try:
                return await self._about_other_kind(readings[-1])
            except (NotFound, ApiError):  # so the first word most likely named a namespace
                raise error from None
        await self._read_installation()
        if target.kind == POD:
            return await self._about_pod(obj)
        return await self._about_workload(target, obj)

    async def about_all(self, namespace: str | None) -> Overview:
        await self._read_installation()
        snapshot = await self._cluster()
        if namespace and snapshot.engine.get(Namespace.kind, namespace) is None:
            raise NotFound(f"there is no namespace {namespace}")
        pods = [pod for pod in snapshot.pods.values() if namespace in (None, pod.namespace)]
        return self._overview(snapshot, pods, namespace, workload=None)

    async def sharing(self) -> Sharing:
        await self._read_installation()
        berth, snapshot = self._berth, await self._cluster()
        notes = [*berth.notes, *line.caveats(berth.holds)]
        if berth.redis_error:
            notes.append(report.api_alone(berth.redis_error))
        held = line.held_room(snapshot.engine, berth.holds)
        return Sharing(
            queues=snapshot.statements(), waiting=snapshot.line(), held=held, notes=notes
        )

    async def jaeger_url(self) -> str:
        """The one that was given, or else the replicas'."""
        berth = self._berth
        if self._redis and not (berth.jaeger_url or berth.leader or berth.redis_error):
            await self._read_installation()
        return web_address(berth.jaeger_url) or ""

    async def _find(self, readings: Sequence[Target]) -> tuple[Target, Object]:
        for target in readings:
            try:
                return target, await self._client.request("GET", target.path)
            except ApiError as error:
                # Somebody who may read only their own namespace cannot look into "deploy".
                passed_over = error.status == HTTPStatus.FORBIDDEN and target != readings[-1]
                if error.status != HTTPStatus.NOT_FOUND and not passed_over:
                    raise
        raise NotFound(f"there is no {', and no '.join(map(str, reversed(readings)))}")

    async def _about_pod(self, obj: Object) -> Answer:
        pod, berth = parse_stored("Pod", obj), self._berth
        assert isinstance(pod, Pod)
        answer = _from_pod(pod, obj)
        decision = await self._ask_redis_about(pod, answer)
        if decision and decision.node == pod.node_name:
            answer.decision = decision
        answer.leader, answer.redis_error = berth.leader, berth.redis_error
        answer.last_leader = berth.last_leader if berth.redis_error else None
        answer.profiles = list(berth.config.profiles)
        answer.is_ours = pod.scheduler_name in berth.config.profiles or bool(
            answer.queue or answer.decision or answer.trace_id
        )
        if answer.is_ours:
            answer.trace_id = answer.trace_id or trace_id(pod.uid)
        if answer.state == "pending":
            snapshot = await self._cluster()
            answer.waiting = snapshot.waiting(pod, decision)
            answer.explanation = report.unless_waiting(snapshot.explain(pod), answer.waiting)
            answer.notes += berth.notes
            self._add_place(pod, answer, snapshot)
            if not (answer.explanation.feasible or answer.explanation.only_waits):
                answer.scarce = snapshot.scarce(
                    pod, in_a_gang=bool(answer.explanation.group_refusal)
                )
                answer.notes += volume_ties(pod, snapshot.engine.get)
                nearest = {miss.node for miss in answer.explanation.nearest}
                others = {
                    other.key: waiting
                    for other, node in snapshot.held.values()
                    if node in nearest and other.uid != pod.uid
                    if (waiting := snapshot.waiting(other))
                }
                answer.notes += report.held_room(others)
        return answer

    def _add_place(self, pod: Pod, answer: Answer, snapshot: Snapshot) -> None:
        engine, told = snapshot.engine, self._berth.holds
        held = line.held_room(engine, told)
        answer.place = line.place_of(pod, snapshot.line(), held)
        if answer.explanation and answer.explanation.feasible:
            answer.notes += line.caveats(told)
        else:
            answer.held = line.in_the_way(engine, pod, held)

    async def _about_workload(self, target: Target, obj: Object) -> Overview:
        owners = {obj["metadata"]["uid"]}
        if target.kind.owns:
            children = target.kind.owns.path(target.namespace)
            owners = {
                child["metadata"]["uid"]
                async for page in paging.pages(self._client, children, {})
                for child in page["items"] or ()
                if any(ref["uid"] in owners for ref in child["metadata"].get("ownerReferences", ()))
            }
        overview = await self._about_pods_of(owners, target, target.kind.name)
        for condition in obj.get("status", {}).get("conditions", ()):
            if condition.get("type") == "ReplicaFailure" and condition.get("status") == "True":
                overview.notes.append(f"It cannot create pods: {condition.get('message', '')}")
        return overview

    async def _about_other_kind(self, target: Target) -> Overview:
        """Such as an operator's. It is known only through its pods."""
        owners = Owners(self._client, target)
        uids = await owners.of_its_pods()
        unread = f"listing {', '.join(sorted(owners.unread))} is forbidden" if owners.unread else ""
        if not uids:
            raise NotFound(f"no pod belongs to a {target}{unread and f', but {unread}'}")
        await self._read_installation()
        overview = await self._about_pods_of(uids, target, owners.kind)
        if unread:
            overview.notes.append(f"It may have more pods through other objects: {unread}.")
        return overview

    async def _about_pods_of(self, owners: Container[str], target: Target, kind: str) -> Overview:
        snapshot = await self._cluster()
        pods = [p for p in snapshot.pods.values() if p.controller and p.controller.uid in owners]
        overview = self._overview(snapshot, pods, target.namespace, f"{kind}/{target.name}")
        for cause in overview.causes[:_EXAMPLES]:
            example = Target(target.namespace, POD, snapshot.pods[cause.workloads[0].pod].name)
            try:
                overview.examples.append(await self._about_pod((await self._find([example]))[1]))
            except NotFound:
                overview.notes.append(f"The pod {example.name} has just been deleted.")
        return overview

    def _overview(
        self, snapshot: Snapshot, pods: Sequence[Pod], namespace: str | None, workload: str | None
    ) -> Overview:
        berth = self._berth
        grouping = Grouping(berth.config.profiles)
        pending = [pod for pod in pods if not (pod.node_name or pod.terminating)]
        for pod in pending:
            grouping.add(pod, snapshot.waiting(pod))
        causes = grouping.causes()
        shown = [group for cause in causes for group in cause.workloads[: report.WORKLOADS_SHOWN]]
        for group in shown[:_GROUPS_ADVISED]:
            pod = snapshot.pods[group.pod]
            if pod.scheduler_name in berth.config.profiles and not pod.gated:
                group.advice = report.advice(snapshot.explain(pod), snapshot.waiting(pod))
        return Overview(
            namespace=namespace,
            workload=workload,
            pending=len(pending),
            bound=sum(1 for pod in pods if pod.node_name),
            causes=causes,
            leader=berth.leader,
            redis_error=berth.redis_error,
            notes=list(berth.notes) if pending else [],
        )

    async def _cluster(self) -> Snapshot:
        if self._snapshot is None:
            snapshot = self._snapshot = Snapshot(self._berth.config)
            await snapshot.read(self._client)
            snapshot.leaders_holds = self._berth.holds or ()
            snapshot.hold_intents(self._berth.intents)
            snapshot.hold_recorded(self._berth.held)
            if self._berth.redis_error:
                snapshot.hold_inferred()
        return self._snapshot

    async def _read_installation(self) -> None:
        berth = self._berth
        config_text: str | None = None
        if self._redis is None:
            berth.redis_error = "no --redis was given"
        else:
            async with self._connected(self._redis) as client:
                view = RedisView(client, self._keys)
                leader = await view.leader()
                if replica := leader or next(iter(await view.replicas()), None):
                    config_text = replica.configuration
                    berth.jaeger_url = berth.jaeger_url or replica.jaeger_url
                if leader:
                    berth.leader, berth.held = leader.id, await view.holding_room()
                    berth.holds = leader.held
        try:
            if stored := await self._lease.read():
                berth.last_leader, berth.intents = stored.holder or None, stored.log.intents
                if config_text is None and stored.notice:
                    config_text = stored.notice.config_text
                if berth.holds is None and stored.notice and not stored.notice.released:
                    berth.holds = told.held if (told := leader_in(stored)) else None
        except (Unconfirmed, CannotLead) as error:
            if berth.leader is None:  # otherwise Redis has told of the same pods
                berth.notes.append(f"Binds that are under way are not counted: {error}.")
        if not self._has_config:
            self._adopt_config(config_text)

    def _adopt_config(self, text: str | None) -> None:
        """`text` is empty if the replicas have no --config, and None if nobody has told."""
        berth = self._berth
        if text:
            try:
                source = "the replicas' configuration"
                berth.config = configuration.loads(text, self._name, source=source).config
            except configuration.ConfigError as error:
                berth.notes.append(f"Judged by the default profile. {error}")
        elif text is None:
            berth.notes.append("Judged by the default profile; --config names another.")

    async def _ask_redis_about(self, pod: Pod, answer: Answer) -> RecordedDecision | None:
        """Fills in the pod's queue, and returns its last decision."""
        if self._redis and not self._berth.redis_error:
            async with self._connected(self._redis) as client:
                view = RedisView(client, self._keys)
                if not pod.node_name and (position := await view.position(pod)):
                    attempts = position.history.attempts
                    answer.queue = Queue(
                        position.queue,
                        attempts,
                        position.ahead,
                        position.backoff_left,
                        position.stage,
                    )
                return await view.decision(pod.uid)
        return None

    @contextlib.asynccontextmanager
    async def _connected(self, address: RedisAddress) -> AsyncIterator[redis.asyncio.Redis]:
        """A failure ends the block, and becomes part of the answer."""
        try:
            async with (
                asyncio.timeout(3 * _REDIS_TIMEOUT),
                address.async_client(_REDIS_TIMEOUT) as client,
            ):
                yield client
        except (redis.RedisError, TimeoutError) as error:
            self._berth.redis_error = f"cannot use Redis at {address}: {describe(error)}"


def _disruption(obj: Object) -> Disruption | None:
    for each in obj.get("status", {}).get("conditions", ()):
        if (each.get("type"), each.get("status")) == ("DisruptionTarget", "True"):
            return Disruption(each.get("reason", ""), each.get("message", ""))
    return None


def _from_pod(pod: Pod, obj: Object) -> Answer:
    state: State = "pending"
    if pod.node_name:
        state = "bound"
    elif obj.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        state = "finished"
    elif pod.terminating:
        state = "terminating"
    elif pod.gated:
        state = "gated"
    condition = None if pod.node_name else pod.scheduled_condition
    return Answer(
        namespace=pod.namespace,
        name=pod.name,
        uid=pod.uid,
        state=state,
        scheduler_name=pod.scheduler_name,
        node=pod.node_name or None,
        nominated_node=None if pod.node_name else pod.nominated_node or None,
        reason=condition.reason if condition else "",
        message=condition.message if condition else "",
        terminating=pod.terminating,
        disruption=_disruption(obj),
        gates=[gate["name"] for gate in obj["spec"].get("schedulingGates", ())],
        trace_id=obj["metadata"].get("annotations", {}).get("berth/trace-id"),
    )
