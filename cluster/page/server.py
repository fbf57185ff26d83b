"""The status page's files and the JSON behind them.

The page has no login. It relies on listening on loopback, so there it answers only to a loopback
name: a web site cannot read it by pointing its own name at 127.0.0.1.
"""

import asyncio
import ipaddress
import time
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any, Protocol

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from cluster.coordination.view import RecentEviction
from cluster.explain import line, report
from cluster.explain.answer import web_address
from cluster.explain.section import Section
from cluster.observe.names import workload_of
from cluster.page import queues
from cluster.page.budget import Budget, Busy
from cluster.page.listing import listing
from cluster.page.story import Stories
from cluster.page.waits import Waits
from workers.engine import Engine, HeldRoom, InLine, Statement
from workers.model import Pod

_STATUS_LIFETIME = 0.5

_FILES = {
    "index.html": "text/html",
    "page.css": "text/css",
    "page.js": "text/javascript",
    "dom.js": "text/javascript",
    "pods.js": "text/javascript",
    "queues.js": "text/javascript",
    "story.js": "text/javascript",
    "plot.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Source(Protocol):
    """What the page needs from its replica. Everything is called on the replica's event loop."""

    async def status(self) -> dict[str, Any]:
        """What `berth status --json` prints, plus `binds`, `jaeger_url` and `redis_error`."""

    def pending(self) -> Iterable[Pod]: ...

    @property
    def engine(self) -> Engine: ...

    @property
    def has_listed(self) -> bool:
        """Until then it knows too little of the cluster to say anything."""

    def leaders_holds(self) -> list[HeldRoom] | None:
        """Those that only the leader knows. None if no leader tells."""

    def evictions(self) -> list[RecentEviction]:
        """The latest first."""


def application(source: Source, waits: Waits, stories: Stories) -> web.Application:
    api = _Api(source, waits)
    app = web.Application(middlewares=[_guard])
    app.on_response_prepare.append(_add_headers)
    app.router.add_get("/api/status", api.status)
    app.router.add_get("/api/pending", api.pending)
    app.router.add_get("/api/explain", api.explain)
    app.router.add_get("/api/queues", api.queues)
    app.router.add_get("/api/story", stories.tell)
    for name, content_type in _FILES.items():
        app.router.add_get("/" + name.removesuffix("index.html"), _file(name, content_type))
    return app


def _file(name: str, content_type: str) -> Handler:
    body = (resources.files("cluster.page") / "static" / name).read_bytes()

    async def serve(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return serve


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    local = request.get_extra_info("sockname")
    if local and _is_loopback(local[0]) and not _is_loopback(_host_name(request.host)):
        raise web.HTTPForbidden(text="On loopback, this page answers only to localhost.")
    try:
        return await handler(request)
    except Busy:
        raise web.HTTPTooManyRequests(
            text="This replica is busy with other viewers.", headers={"Retry-After": "2"}
        ) from None


def _host_name(header: str) -> str:
    name, colon, port = header.rpartition(":")
    return (name if colon and port.isdigit() else header).strip("[]").lower()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


class _Api:
    def __init__(self, source: Source, waits: Waits) -> None:
        self._waits = waits
        self._source = source
        # One each, since a long explanation is followed by a rest that is many times as long.
        self._pending_budget = Budget(share=0.05, max_waiting=16)
        self._explain_budget = Budget(share=0.05, max_waiting=16)
        self._queues_budget = Budget(share=0.03, max_waiting=16)
        self._line = queues.Line(source.engine)
        self._asking = asyncio.Lock()
        self._status: dict[str, Any] = {}

    async def status(self, request: web.Request) -> web.Response:
        return _json(await self._recent_status())

    async def pending(self, request: web.Request) -> web.Response:
        self._must_have_listed()
        search = request.query.get("search", "")
        await self._waits.refresh(self._source.pending)
        steps = listing(self._source.pending, self._waits, search)
        return _json(await self._pending_budget.run_in_steps(steps))

    async def explain(self, request: web.Request) -> web.Response:
        self._must_have_listed()
        key = request.query.get("pod", "")
        await self._waits.refresh(self._source.pending)
        waiting = await self._line.recent(self._source.leaders_holds())
        return _json(await self._explain_budget.run(lambda: self._explain(key, waiting)))

    async def queues(self, request: web.Request) -> web.Response:
        self._must_have_listed()
        source, budget = self._source, self._queues_budget
        statements, told = await budget.run(self._statements), source.leaders_holds()
        waiting = await self._line.recent(told) if statements else []
        steps = queues.view(source.engine, statements, waiting, told)
        found = await budget.run_in_steps(steps)
        return _json(found | {"evictions": source.evictions(), "now": time.time()})

    def _statements(self) -> list[Statement]:
        census = self._source.engine.census
        with census.assuming(self._source.leaders_holds() or ()):
            return census.statements()

    def _must_have_listed(self) -> None:
        if not self._source.has_listed:
            raise web.HTTPServiceUnavailable(
                text="This replica is still listing the cluster, so it cannot tell yet."
            )

    async def _recent_status(self) -> dict[str, Any]:
        """However many viewers there are, Redis is asked at most twice a second."""
        async with self._asking:
            if not self._status or time.monotonic() - self._status["sampled_at"] > _STATUS_LIFETIME:
                status = await self._source.status()
                self._status = status | {
                    "jaeger_url": web_address(status.get("jaeger_url")),
                    "sampled_at": time.monotonic(),
                }
            return self._status

    def _explain(self, key: str, waiting: Sequence[InLine]) -> dict[str, Any]:
        engine, told = self._source.engine, self._source.leaders_holds()
        pending = list(self._source.pending())
        pod = next((pod for pod in pending if pod.key == key), None)
        if pod is None:
            raise web.HTTPNotFound(text=_why_not_pending(key, engine))
        with engine.census.assuming(told or ()):
            explanation = engine.explain(pod)
        best = explanation.ranking or explanation.nearest
        reserved = self._waits.holding_room_on(best[0].node, pending) if best else {}
        held = line.held_room(engine, told)
        in_the_way = [] if explanation.feasible else line.in_the_way(engine, pod, held)
        sections = report.pending(pod, explanation, self._waits.of(pod), reserved)
        sections[1:1] = line.sections(line.place_of(pod, waiting, held), in_the_way)
        if explanation.feasible and (caveats := list(line.caveats(told))):
            sections.append(Section(lines=caveats))
        return {"sections": sections, "workload": workload_of(pod)}


def _why_not_pending(key: str, engine: Engine) -> str:
    pod = engine.get(Pod.kind, key)
    if not isinstance(pod, Pod):
        return "No pod of this name is pending or running. If there was one, it has ended."
    if pod.terminating:
        return "This pod is being deleted."
    if pod.node_name:
        return f"This pod is bound to {pod.node_name}."
    ours = " or ".join(engine.config.profiles)
    return f"This pod waits for the scheduler {pod.scheduler_name}, not for {ours}."
