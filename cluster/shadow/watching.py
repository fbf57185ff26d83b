"""Runs a shadow on a cluster. It has no Writer, so it can only read."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from datetime import UTC, datetime

from cluster.kube.client import ApiClient
from cluster.kube.reflector import ABSENT, Reflector
from cluster.shadow.findings import Findings
from cluster.shadow.referee import Referee
from cluster.shadow.timeline import WINDOW, Timeline
from workers.engine import SchedulerConfig
from workers.model import Kind, ServerVersion
from workers.runtime.outage import Outage

_LOOK_EVERY = 0.02
_LOOK_FOR_KINDS_EVERY = 0.2
_TURN = 0.01


async def watch(
    client: ApiClient,
    config: SchedulerConfig,
    seconds: float | None,
    stop: asyncio.Event,
    on_progress: Callable[[Findings], None],
) -> Findings:
    """`seconds` count from when the cluster has been listed, which `on_progress` first marks."""
    kinds = config.kinds.values()
    for kind in kinds:  # a reflector would wait for a missing right for ever
        if not kind.optional:
            await client.request("GET", f"{kind.path}?limit=1")
    timeline, outage = Timeline(), Outage(f"the API server at {client.host}")
    referee = Referee(config, timeline)
    version = await client.request("GET", "/version")
    referee.engine.apply(ServerVersion.of(int(version["minor"].rstrip("+"))))
    referee.engine.set_time(time.time())
    referee.findings.server = client.host
    referee.findings.started = datetime.now(UTC).replace(microsecond=0)

    async def follow(kind: Kind) -> None:
        while not _is_needed(kind, timeline):  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_FOR_KINDS_EVERY)
        await Reflector(client, kind, timeline, outage).run()

    def is_listed() -> bool:
        return all(k.name in timeline.listed_kinds for k in kinds if _is_needed(k, timeline))

    reflectors = asyncio.gather(*map(follow, kinds))
    try:
        while not (is_listed() or stop.is_set() or reflectors.done()):  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_EVERY)
        for name, listed in timeline.listed_kinds.items():
            referee.engine.set_served(name, served=listed != ABSENT)
        began = time.monotonic()
        until = began + seconds if seconds else float("inf")
        while time.monotonic() < until + WINDOW and not reflectors.done():
            until = min(until, time.monotonic()) if stop.is_set() else until
            await _catch_up(timeline, referee, until)
            on_progress(referee.findings)
            await asyncio.sleep(_LOOK_EVERY)
    finally:
        reflectors.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await reflectors
    while timeline.ahead:
        event = timeline.ahead.popleft()
        referee.take(event, judged=event.at <= until)
    referee.findings.seconds = round(until - began, 1)
    return referee.finish(time.monotonic())


def _is_needed(kind: Kind, timeline: Timeline) -> bool:
    return not kind.only_with or any(map(timeline.has_listed, kind.only_with))


async def _catch_up(timeline: Timeline, referee: Referee, until: float) -> None:
    """One turn's worth, so that events go on being timed as they arrive."""
    findings, turn_ends = referee.findings, time.monotonic() + _TURN
    while event := timeline.due():
        referee.take(event, judged=event.at <= until)
        if (now := time.monotonic()) > turn_ends:
            if event.pending_since:
                behind = round(now - event.at - WINDOW, 2)
                findings.behind_seconds = max(findings.behind_seconds, behind)
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + _TURN
