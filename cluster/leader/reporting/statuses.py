"""Writes what plugins want in other objects' status, such as a quota's usage.

Level-triggered: the plugins are asked again and again, so a write that is lost is made anew.
"""

import asyncio
import logging
from functools import partial

from cluster.kube.client import ApiError
from cluster.kube.writes import plugin_patch
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from workers.framework.points import Write

_log = logging.getLogger("berth")
_ASK_EVERY = 0.5
_PAUSE_AFTER_REFUSAL = 30.0


class Statuses:
    def __init__(self, services: Services, scope: Scope) -> None:
        self._services = services
        self._kinds = services.settings.config.kinds
        self._queue = WriteQueue(scope, slots=4, per_namespace=4)
        self._under_way: set[tuple[str, str]] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_ASK_EVERY)
            for write in self._services.cache.engine.status_writes():
                if (key := (write.target.kind, write.target.key)) not in self._under_way:
                    self._under_way.add(key)
                    self._queue.submit(write.target.namespace, partial(self._write, write, key))

    async def _write(self, write: Write, key: tuple[str, str]) -> None:
        pause = _ASK_EVERY  # for the watch to show it
        try:
            await self._services.writer.patch(plugin_patch(write, self._kinds))
        except Exception as error:  # the write is a plugin's
            if not (isinstance(error, ApiError) and (error.moved_on or error.transient)):
                _log.warning("Cannot update the status of %s %s: %s", key[0], key[1], error)
                pause = _PAUSE_AFTER_REFUSAL
        asyncio.get_running_loop().call_later(pause, self._under_way.discard, key)
