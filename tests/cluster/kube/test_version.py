"""What asking the real API server for its version leaves behind."""

import psutil
import uvloop
from yarl import URL

from cluster.kube.client import ApiClient
from cluster.kube.credentials import Credentials
from cluster.kube.version import read_version
from cluster.lab.sandbox.objects import pod


def test_the_next_write_needs_no_new_connection(sandbox):
    credentials = Credentials(sandbox.kubeconfig)
    port = URL(credentials.host).port

    def connections():
        own = psutil.Process().net_connections("tcp")
        return {each.laddr.port for each in own if each.raddr and each.raddr.port == port}

    async def scenario():
        async with ApiClient(credentials) as client:
            await read_version(client)
            before = connections()
            await client.send("POST", "/api/v1/namespaces/default/pods", pod("p"))
            return connections() - before

    assert uvloop.run(scenario()) == set()
    assert sandbox.api.get("Pod", "p")
