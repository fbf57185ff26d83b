"""The pods that the leader has given a node and has not yet bound, as Redis records them."""

import logging
from collections.abc import Sequence
from typing import Any

import msgspec
import redis.asyncio

from cluster.coordination.queues import RecordedDecision, uid_of
from workers.redis.keys import Keys

_log = logging.getLogger("berth")
_PER_REQUEST = 250
"""Few enough that reading a reply does not hold up a replica's event loop."""


async def held_pods(client: redis.asyncio.Redis, keys: Keys) -> dict[str, RecordedDecision]:
    """By UID. Raises redis.RedisError when Redis does not answer."""
    tickets = client.sscan_iter(keys.inflight, count=_PER_REQUEST)
    uids = [uid_of(ticket.decode(errors="replace")) async for ticket in tickets]
    held: dict[str, RecordedDecision] = {}
    for start in range(0, len(uids), _PER_REQUEST):
        some = uids[start : start + _PER_REQUEST]
        stored: Sequence[Any] = await client.hmget(keys.decisions, some)
        for uid, raw in zip(some, stored, strict=True):
            if raw is None:
                continue  # popped, and not decided yet
            try:
                held[uid] = msgspec.json.decode(raw, type=RecordedDecision)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                _log.debug("Ignoring the recorded decision for %s: %s", uid, error)
    return held
