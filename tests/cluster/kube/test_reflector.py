"""Back-pressure and optional kinds, on the real API server."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from cluster.kube.resources import list_all
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.api import ApiError as Refusal
from cluster.lab.sandbox.waiting import wait_until
from tests.cluster.kube.following import Store, following, until
from workers.model import KINDS
from workers.plugins import Kind, Metadata, Shape

PODS = KINDS["Pod"]


class StoreWithLimit(Store):
    def __init__(self):
        super().__init__()
        self.open = asyncio.Event()
        self.waiting = False

    async def room(self):
        if self.records:
            self.waiting = True
            await self.open.wait()


def test_a_full_sink_stops_the_watch_which_loses_nothing_and_is_not_failing(sandbox, api):
    async def follow():
        store = StoreWithLimit()
        async with following(sandbox.kubeconfig, PODS, store) as (client, reflector):
            await until(lambda: store.lists)
            api.create(objects.pod("first"))
            await until(lambda: store.waiting)
            pods = [objects.pod(f"p{number}") for number in range(50)]
            await asyncio.to_thread(api.create_many, pods)
            now = time.monotonic()
            assert list(store.records) == ["default/first"]
            assert reflector.heard_at >= now and client.heard_at >= now
            store.open.set()
            await until(lambda: len(store.records) == 51)
            assert (store.lists, reflector.failing_since) == (1, None)

    asyncio.run(follow())


GROUP = "example.test"
WIDGETS = f"/apis/{GROUP}/v1/widgets"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


class WidgetSpec(Shape):
    size: int


class WidgetShape(Shape):
    metadata: Metadata
    spec: WidgetSpec

    def read(self):
        return SimpleNamespace(**self.metadata.identity(namespaced=False), size=self.spec.size)


OPTIONAL = Kind("Widget", WIDGETS, WidgetShape, optional=True)


@pytest.fixture(autouse=True)
def impatient(monkeypatch, caplog):
    monkeypatch.setattr("cluster.kube.reflector.LOOK_AGAIN_EVERY", 0.1)
    monkeypatch.setattr("cluster.kube.resources.OPTIONAL_WAIT", 0.5)
    caplog.set_level("INFO", "berth")


def install_widgets(api):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": GROUP,
        "scope": "Cluster",
        "names": {"kind": "Widget", "plural": "widgets"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    api.request("POST", DEFINITIONS, {"metadata": {"name": f"widgets.{GROUP}"}, "spec": spec})
    wait_until(lambda: api.request("GET", WIDGETS), "the new kind", ignore=(Refusal,))


def create_widget(api, name, spec):
    widget = {"apiVersion": f"{GROUP}/v1", "kind": "Widget", "metadata": {"name": name}}
    api.request("POST", WIDGETS, widget | {"spec": spec})


async def kinds_listed(client, *resources):
    return [kind.name async for kind, _ in list_all(client, resources)]


def test_an_optional_kind_is_followed_from_when_it_is_installed_until_it_is_removed(
    sandbox, api, caplog
):
    async def follow():
        store = Store()
        async with following(sandbox.kubeconfig, OPTIONAL, store) as (client, reflector):
            await until(lambda: store.lists)
            assert await kinds_listed(client, OPTIONAL) == []
            caplog.clear()
            await asyncio.to_thread(install_widgets, api)
            try:
                await asyncio.to_thread(create_widget, api, "unreadable", {})
                await asyncio.to_thread(create_widget, api, "w", {"size": 3})
                await until(lambda: list(store.records) == ["w"])
                assert store.records["w"].size == 3
                assert "Ignoring Widget unreadable" in caplog.text
                assert await kinds_listed(client, OPTIONAL) == ["Widget", "Widget"]
            finally:
                api.request("DELETE", f"{DEFINITIONS}/widgets.{GROUP}")
            await until(lambda: "Going on without any Widget" in caplog.text)
            assert (store.records, reflector.failing_since) == ({}, None)
        assert "Cannot use" not in caplog.text

    asyncio.run(follow())


def test_an_aggregated_api_without_a_backend_holds_up_nothing(sandbox, api, caplog):
    services = "/apis/apiregistration.k8s.io/v1/apiservices"
    spec = {"group": "broken.test", "version": "v1", "insecureSkipTLSVerify": True}
    spec |= {"groupPriorityMinimum": 1, "versionPriority": 1}
    spec["service"] = {"namespace": "default", "name": "none"}
    broken = Kind("Gadget", "/apis/broken.test/v1/gadgets", WidgetShape, optional=True)
    api.create(objects.pod("p"))
    api.request("POST", services, {"metadata": {"name": "v1.broken.test"}, "spec": spec})

    def unavailable():
        with pytest.raises(Refusal) as refused:
            api.request("GET", broken.path)
        return refused.value.status == 503

    async def follow():
        store = Store()
        async with following(sandbox.kubeconfig, broken, store) as (client, reflector):
            assert await kinds_listed(client, broken, PODS) == ["Pod"]
            await until(lambda: store.lists)
            assert reflector.failing_since is None
        assert caplog.text.count("Cannot follow the optional kind Gadget") == 1

    try:
        wait_until(unavailable, "the aggregator")
        asyncio.run(follow())
    finally:
        api.request("DELETE", f"{services}/v1.broken.test")


def test_an_optional_kind_that_never_answers_holds_up_nothing(sandbox, api):
    # The real server keeps this list waiting: it is a watch on which nothing happens.
    class Silent(Kind):
        query = {"watch": "1", "fieldSelector": "metadata.name=none"}  # noqa: RUF012

    silent = Silent("Node", "/api/v1/nodes", WidgetShape, optional=True)
    api.create(objects.pod("p"))

    async def follow():
        store = Store()
        async with following(sandbox.kubeconfig, silent, store) as (client, reflector):
            assert await kinds_listed(client, silent, PODS) == ["Pod"]
            await until(lambda: store.lists)
            assert reflector.failing_since is None

    asyncio.run(follow())
