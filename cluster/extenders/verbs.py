"""The four verbs. Requests are spelt as kube-scheduler spells them, with unused fields null."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from cluster.coordination.commit_log import Intent
from cluster.extenders.client import ExtenderClient, ExtenderError, Fields, decode, quoted
from cluster.extenders.objects import WholeObjects
from cluster.kube.client import ApiError, Object
from cluster.observe.metrics import Metrics
from workers.engine import ErrorReply, NodesReply, Question, Refusal, Reply, VictimsReply
from workers.framework.extenders import Extender
from workers.framework.points import NodeVictims
from workers.runtime.outage import Outage

_SCORE_SCALE = 10  # extenders score up to 10, and plugins up to 100
_SCORE_LIMIT = 2**24  # upstream checks no range; this only keeps the totals within 64 bits


class Extenders:
    """All of a term's calls."""

    def __init__(
        self, extenders: Sequence[Extender], objects: WholeObjects, metrics: Metrics
    ) -> None:
        self.objects = objects
        self._metrics = metrics
        self._clients = {extender: ExtenderClient(extender) for extender in extenders}
        # kube-scheduler decides for one pod at a time, and extenders are written for that.
        self._turns = {extender: asyncio.Lock() for extender in extenders}
        self._outages = {each: Outage(f"the extender at {each.url_prefix}") for each in extenders}

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    async def answer(self, question: Question) -> Reply:
        try:
            if (pod := await self.objects.pod(question.pod)) is None:
                return ErrorReply("the pod has been deleted")
            if question.candidates:
                return await self._about_victims(question, pod)
            return await self._about_nodes(question, pod)
        except ExtenderError as error:
            return ErrorReply(str(error))
        except ApiError as error:
            return ErrorReply(f"reading the pod to send to an extender: {error}")

    async def bind(self, extender: Extender, intent: Intent) -> None:
        arguments = {
            "PodName": intent.name,
            "PodNamespace": intent.namespace,
            "PodUID": intent.uid,
            "Node": intent.node,
        }
        with self._calling(extender, "bind"):
            _check(Fields(await self._clients[extender].post(extender.bind_verb, arguments)))

    # Filter and prioritize

    async def _about_nodes(self, question: Question, pod: Object) -> NodesReply:
        nodes: Sequence[str] = question.nodes
        refused: dict[str, Refusal] = {}
        for extender in question.extenders:
            if extender.filter_verb and nodes:
                with _skipped_on_error(extender.ignorable):
                    refused |= await self._filter(extender, pod, nodes)
                    nodes = [node for node in nodes if node not in refused]
        scorers = [each for each in question.extenders if each.prioritize_verb and len(nodes) > 1]
        scores = await asyncio.gather(*(self._prioritize(each, pod, nodes) for each in scorers))
        return NodesReply(frozenset(nodes), refused, dict(zip(scorers, scores, strict=True)))

    async def _filter(
        self, extender: Extender, pod: Object, nodes: Sequence[str]
    ) -> dict[str, Refusal]:
        """The nodes that do not survive."""
        arguments = await self._arguments(extender, pod, nodes)
        with self._calling(extender, "filter"):
            reply = Fields(await self._post_in_turn(extender, extender.filter_verb, arguments))
            _check(reply)
            kept = set(_returned_nodes(extender, reply))
            if unknown := kept.difference(nodes):
                raise ExtenderError(
                    f'extender "{extender.url_prefix}" claims a filtered node'
                    f' "{quoted(min(unknown))}" which is not found in the input node list'
                )
            said: dict[str, Refusal] = {}
            for field, resolvable in (("FailedNodes", True), ("FailedAndUnresolvableNodes", False)):
                for node, reason in (reply.get(field, dict[str, str | None]) or {}).items():
                    said[node] = Refusal(quoted(reason or "node(s) failed an extender"), resolvable)
        left_out = Refusal(f"node(s) were left out by {extender.url_prefix}", resolvable=False)
        return {node: said.get(node, left_out) for node in nodes if node not in kept}

    async def _prioritize(
        self, extender: Extender, pod: Object, nodes: Sequence[str]
    ) -> dict[str, int]:
        with contextlib.suppress(ExtenderError):
            arguments = await self._arguments(extender, pod, nodes)
            with self._calling(extender, "prioritize"):
                reply = await self._post_in_turn(extender, extender.prioritize_verb, arguments)
                totals = dict.fromkeys(nodes, 0)
                for entry in map(Fields, decode(reply, list[msgspec.Raw] | None) or ()):
                    if (host := entry.get("Host", str)) in totals:
                        totals[host] += (entry.get("Score", int) or 0) * _SCORE_SCALE
            return {n: max(-_SCORE_LIMIT, min(total, _SCORE_LIMIT)) for n, total in totals.items()}
        return {}  # as upstream, scores are never worth failing a pod for

    async def _arguments(self, extender: Extender, pod: Object, nodes: Sequence[str]) -> Object:
        if extender.node_cache_capable:
            return {"Pod": pod, "Nodes": None, "NodeNames": nodes}
        with self._reading_for(extender):
            listed = {"metadata": {}, "items": await self.objects.nodes(nodes)}
        return {"Pod": pod, "Nodes": listed, "NodeNames": None}

    # Preempt

    async def _about_victims(self, question: Question, pod: Object) -> VictimsReply:
        candidates = question.candidates
        for extender in question.extenders:
            if extender.preempt_verb and candidates:
                with _skipped_on_error(extender.ignorable):
                    candidates = await self._preempt(extender, question, pod, candidates)
        return VictimsReply(candidates)

    async def _preempt(
        self,
        extender: Extender,
        question: Question,
        pod: Object,
        candidates: Mapping[str, NodeVictims],
    ) -> dict[str, NodeVictims]:
        described = await asyncio.gather(
            *(self._describe(extender, v) for v in candidates.values())
        )
        field = "NodeNameToMetaVictims" if extender.node_cache_capable else "NodeNameToVictims"
        arguments: Object = {"Pod": pod, "NodeNameToVictims": None, "NodeNameToMetaVictims": None}
        arguments[field] = dict(zip(candidates, described, strict=True))
        with self._calling(extender, "preempt"):
            reply = Fields(await self._post_in_turn(extender, extender.preempt_verb, arguments))
            return dict(_returned_victims(extender, question, reply))

    async def _describe(self, extender: Extender, victims: NodeVictims) -> Object:
        if extender.node_cache_capable:
            pods: list[Object] = [{"UID": victim.uid} for victim in victims.pods]
        else:
            with self._reading_for(extender):
                pods = await self.objects.pods(victims.pods)
        return {"Pods": pods, "NumPDBViolations": victims.budget_violations}

    # Calls

    async def _post_in_turn(self, extender: Extender, verb: str, arguments: Object) -> bytes:
        async with self._turns[extender]:
            return await self._clients[extender].post(verb, arguments)

    @contextlib.contextmanager
    def _reading_for(self, extender: Extender) -> Iterator[None]:
        """An extender that cannot be sent what it needs has failed, so it may be ignored."""
        try:
            yield
        except ApiError as error:
            failure = ExtenderError(f"reading the objects to send to an extender: {error}")
            self._outages[extender].failed(failure)
            raise failure from error

    @contextlib.contextmanager
    def _calling(self, extender: Extender, verb: str) -> Iterator[None]:
        """Measures a call, and logs failures, which for an ignorable extender nothing else does."""
        started, result = time.monotonic(), "error"
        try:
            yield
            result = "success"
            self._outages[extender].recovered()
        except ExtenderError as error:
            self._outages[extender].failed(error)
            raise
        finally:
            seconds = self._metrics.extender_seconds.labels(extender.url_prefix, verb, result)
            seconds.observe(time.monotonic() - started)


def _skipped_on_error(ignorable: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.suppress(ExtenderError) if ignorable else contextlib.nullcontext()


def _check(reply: Fields) -> None:
    if error := reply.get("Error", str):
        raise ExtenderError(quoted(error))


def _returned_nodes(extender: Extender, reply: Fields) -> list[str]:
    names: list[str] | None = reply.get("NodeNames", list[str])
    if extender.node_cache_capable and names is not None:
        return names
    nodes = reply.object("Nodes").objects("items")
    return [node.object("metadata").get("name", str) or "" for node in nodes]


def _returned_victims(
    extender: Extender, question: Question, reply: Fields
) -> Iterator[tuple[str, NodeVictims]]:
    for node, raw in (reply.get("NodeNameToMetaVictims", dict[str, msgspec.Raw]) or {}).items():
        listed, residents = Fields(raw), question.residents.get(node, {})
        uids = dict.fromkeys(victim.get("UID", str) or "" for victim in listed.objects("Pods"))
        if unknown := uids.keys() - residents.keys():
            raise ExtenderError(
                f'extender "{extender.url_prefix}" names a victim "{quoted(min(unknown))}"'
                f' that is not on a candidate node "{quoted(node)}"'
            )
        offered = question.candidates.get(node)
        if uids or (offered and not offered.pods):  # a later extender may know of victims there
            pods = tuple(residents[uid] for uid in uids)
            yield node, NodeVictims(pods, listed.get("NumPDBViolations", int) or 0)
        elif not extender.ignorable:
            raise ExtenderError(f'expected at least one victim pod on node "{quoted(node)}"')
