"""Gathers what is known about one pod: from the API server, and from Redis if it answers.

A pending pod is judged afresh, here, against a list of the cluster and under the leader's
configuration. That asks nothing of the leader, and works when there is none.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from urllib.parse import quote

import redis
from msgspec.structs import replace

from cluster.coordination.commit_log import CannotLead, Unconfirmed
from cluster.coordination.view import View
from cluster.explain.answer import Answer, Queue, State, trace_url
from cluster.kube.client import ApiClient, Object
from cluster.kube.lease import LeaseStore
from cluster.kube.resources import list_all, record_of
from cluster.observe.pod_trace import trace_id
from workers import config as configuration
from workers.engine import Engine, Explanation, SchedulerConfig, default_config
from workers.keys import Keys
from workers.model import Pod, parse
from workers.outage import describe
from workers.redis_address import RedisAddress

_REDIS_TIMEOUT = 2.0


@dataclass(frozen=True)
class Inquiry:
    client: ApiClient
    redis: RedisAddress | None
    scheduler_name: str
    lease_namespace: str
    config: SchedulerConfig | None = None  # this and `jaeger_url` override the replicas'
    jaeger_url: str = ""

    async def about(self, namespace: str, name: str) -> Answer:
        """Raises ApiError if the pod, or the cluster around it, cannot be read."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"
        obj = await self.client.request("GET", path)
        pod = parse("Pod", obj)
        assert isinstance(pod, Pod)
        answer = _from_pod(pod, obj)

        config_text, jaeger_url = await self._ask_redis(pod, answer)
        if answer.redis_error:
            answer.last_leader = await self._last_leader()
        config = self.config or self._replicas_config(config_text, answer)
        answer.profiles = list(config.profiles)
        answer.is_ours = pod.scheduler_name in config.profiles or bool(
            answer.queue or answer.decision or answer.trace_id
        )
        if answer.is_ours:
            answer.trace_id = answer.trace_id or trace_id(pod.uid)
            answer.trace_url = trace_url(self.jaeger_url or jaeger_url, answer.trace_id)
        if answer.state == "pending":
            answer.explanation = await self._judge(pod, config)
        return answer

    async def _ask_redis(self, pod: Pod, answer: Answer) -> tuple[str, str]:
        """Fills in `answer`, and returns the replicas' configuration and Jaeger address."""
        if self.redis is None:
            answer.redis_error = "no --redis was given"
            return "", ""
        try:
            async with (
                asyncio.timeout(3 * _REDIS_TIMEOUT),
                self.redis.async_client(_REDIS_TIMEOUT) as client,
            ):
                view = View(client, Keys(self.scheduler_name))
                leader = await view.leader()
                replica = leader or next(iter(await view.replicas()), None)
                answer.leader = leader.id if leader else None
                if pod.node_name:
                    decision = await view.decision(pod.uid)
                    answer.decision = (
                        decision if decision and decision.node == pod.node_name else None
                    )
                elif position := await view.position(pod):
                    answer.queue = Queue(
                        position.queue,
                        position.history.attempts,
                        position.ahead,
                        position.backoff_left,
                    )
        except (redis.RedisError, TimeoutError) as error:
            answer.redis_error = f"cannot use Redis at {self.redis}: {describe(error)}"
            return "", ""
        return (replica.configuration, replica.jaeger_url) if replica else ("", "")

    async def _last_leader(self) -> str | None:
        lease = LeaseStore(self.client, self.lease_namespace, self.scheduler_name, "", timeout=3)
        with contextlib.suppress(Unconfirmed, CannotLead):
            if stored := await lease.read():
                return stored.holder or None
        return None

    def _replicas_config(self, text: str, answer: Answer) -> SchedulerConfig:
        if text:
            try:
                source = "the replicas' configuration"
                return configuration.loads(text, self.scheduler_name, source=source).config
            except configuration.ConfigError as error:
                answer.notes.append(f"Judged by the default profile. {error}")
        elif answer.leader is None and answer.state == "pending":
            answer.notes.append("Judged by the default profile; --config names another.")
        return default_config(self.scheduler_name)

    async def _judge(self, pod: Pod, config: SchedulerConfig) -> Explanation:
        engine = Engine(config)
        async for kind, obj in list_all(self.client):
            if record := record_of(kind, obj):
                engine.apply(record)
        if pod.scheduler_name not in config.profiles:
            pod = replace(pod, scheduler_name=next(iter(config.profiles)))
        engine.apply(pod)  # as it was asked about, even if it has been bound since
        return engine.explain(pod)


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
        gates=[gate["name"] for gate in obj["spec"].get("schedulingGates", ())],
        trace_id=obj["metadata"].get("annotations", {}).get("berth/trace-id"),
    )
