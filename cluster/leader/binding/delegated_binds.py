"""Binds that an extender makes, which cannot be fenced.

The extender binds by UID alone, and may change the pod first. So a changed pod does not show that
the bind is dead, and the room stays held until the pod is bound or gone, or until every call has
been refused. While one call is in doubt, the only safe step is to ask for the same node again.
"""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from opentelemetry.trace import SpanKind

from cluster.extenders.client import ExtenderError
from cluster.extenders.verbs import Extenders
from cluster.kube.client import ApiError
from cluster.leader.binding import fencer
from cluster.leader.services import Services
from cluster.observe.pod_spans import Attributes
from workers.framework.extenders import Extender, binder_for
from workers.model import Pod

if TYPE_CHECKING:
    from cluster.leader.binding.binder import Binding

_log = logging.getLogger("berth")
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 10.0


class DelegatedBinds:
    def __init__(self, services: Services, extenders: Extenders) -> None:
        self._services = services
        self._cache = services.cache
        self._extenders = extenders

    async def send(self, binding: "Binding") -> None:
        """One try. It leaves `binding.error` empty if the bind was accepted."""
        if binding.settled or (pod := self._cache.pod(binding.intent.key)) is None:
            return
        started, extender, binding.error = time.time(), self._binder_for(pod), ""
        if extender:
            await self._by_extender(extender, binding)
        if extender is None or (binding.error and extender.ignorable):
            await self._by_berth(binding)
        if binding.attempt:
            node: Attributes = {"k8s.node.name": binding.intent.node}
            binding.attempt.trace.span(
                "bind", started, time.time(), node, error=binding.error, kind=SpanKind.CLIENT
            )

    async def see_through(self, binding: "Binding") -> bool:
        """After the first try, or a takeover. False if the intent must be abandoned."""
        pause = _FIRST_PAUSE
        if binding.in_doubt_at is not None:
            await asyncio.sleep(pause)  # the watch will most likely show the pod bound
        while not binding.settled and (pod := self._cache.pod(binding.intent.key)):
            if await self._is_unbound(pod) and not binding.settled:
                if binding.error and self._no_bind_can_land(binding, pod):
                    return False
                await self._try_again(binding, pod)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return True

    async def _try_again(self, binding: "Binding", pod: Pod) -> None:
        node = binding.intent.node
        if problem := self._cache.engine.recheck(pod.uid):
            binding.error = f"the pod no longer fits {node}: {problem}"
        else:
            _log.info("%s is still unbound. Asking for its bind to %s again.", pod.key, node)
            await self.send(binding)
        if binding.error and not binding.settled:
            note = f"Keeps its room on {node}, since an earlier bind may yet land: {binding.error}"
            _log.warning("%s: %s", pod.key, note)
            self._services.events.waiting(pod, note)

    async def _by_extender(self, extender: Extender, binding: "Binding") -> None:
        try:
            await self._extenders.bind(extender, binding.intent)
        except ExtenderError as error:
            binding.error = f"binding rejected: {error}"
            self._note(binding, "unknown" if error.in_doubt else "refused")
        else:
            self._note(binding, "bound")

    async def _by_berth(self, binding: "Binding") -> None:
        """For any version of the pod: the intent covers them all."""
        intent, binding.error = binding.intent._replace(resource_version=0), ""
        try:
            await self._services.writer.bind(intent, {}, "")
        except ApiError as error:
            binding.error = f'running Bind plugin "DefaultBinder": {error}'
            self._note(binding, "unknown" if error.transient else "refused")
        else:
            self._note(binding, "bound")

    def _note(self, binding: "Binding", result: str) -> None:
        self._services.metrics.binds.labels(result).inc()
        if result != "refused":  # an extender that says yes may still bind later
            binding.in_doubt_at = time.monotonic()

    async def _is_unbound(self, pod: Pod) -> bool:
        """By the API server's own word, since the watch may lag behind a bind."""
        try:
            found = await self._extenders.objects.pod(pod)
        except ApiError as error:
            _log.warning("Cannot tell whether %s is bound: %s", pod.key, error)
            return False
        return found is not None and not found["spec"].get("nodeName")

    def _no_bind_can_land(self, binding: "Binding", pod: Pod) -> bool:
        """Every call was refused outright, or the last that was not has had its time."""
        if binding.in_doubt_at is None:
            return True
        extender = self._binder_for(pod)
        wait = fencer.WAIT_FOR_LATE_BINDS + (extender.timeout if extender else 0)
        return time.monotonic() - binding.in_doubt_at > wait

    def _binder_for(self, pod: Pod) -> Extender | None:
        """None if the intent is from a leader with another configuration."""
        return binder_for(pod, self._services.settings.config.extenders)
