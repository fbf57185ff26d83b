import asyncio

from cluster.kube.client import ApiClient
from cluster.kube.credentials import Credentials
from cluster.lab.sandbox import objects
from cluster.leader.cache import Cache
from workers.engine import default_config
from workers.runtime.outage import Outage


def test_a_large_cluster_is_not_listed_again_unless_etcd_went_back(sandbox, api, monkeypatch):
    monkeypatch.setattr("cluster.leader.cache.QUICK_TO_LIST", 4)
    monkeypatch.setattr("cluster.kube.paging._PAGE_OBJECTS", 2)
    api.create_many(objects.pod(f"p{n}") for n in range(5))

    async def scenario():
        async with ApiClient(Credentials(sandbox.kubeconfig)) as client, asyncio.timeout(60):
            cache = Cache(client, default_config("berth"), Outage("the API server"))
            watching = asyncio.create_task(cache.reflectors["Pod"].run())
            while len(cache.pending) < 5:
                await cache.advance(1)
            listed_at = cache.listed_at
            node = api.create(objects.node("moves-the-version-on"))
            latest = await cache.latest_version()
            assert latest >= int(node["metadata"]["resourceVersion"]) > listed_at
            api.create(objects.pod("takes-the-watch-past-it"))
            while cache.position <= latest:
                await cache.advance(1)
            assert cache.listed_at == listed_at

            cache.position = 10**12
            assert latest < await cache.latest_version() == cache.listed_at < 10**12
            watching.cancel()
            await asyncio.wait([watching])

    asyncio.run(scenario())
