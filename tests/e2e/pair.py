"""Fixtures for two replicas, each behind a fault proxy. A test module imports all three."""

from collections import namedtuple

import pytest

from cluster.lab.chaos.proxy import Network
from tests.e2e.route import Route

LOCK_TTL = 2
Pair = namedtuple("Pair", "leader standby route standby_route")


@pytest.fixture(scope="module")
def routes(module_sandbox):
    with Network() as network:
        yield {name: Route(network, module_sandbox) for name in ("a", "b")}
        module_sandbox.stop_schedulers()


@pytest.fixture(scope="module")
def installation(module_sandbox, routes):
    for name, route in routes.items():
        kubeconfig = module_sandbox.write_kubeconfig(name, server=route.url)
        module_sandbox.start_replica(name, f"--lock-ttl={LOCK_TTL}", kubeconfig=kubeconfig)
    module_sandbox.start_worker("worker")
    module_sandbox.wait_workers(1)
    return module_sandbox


@pytest.fixture
def pair(scene, routes):
    replicas = scene.sandbox.replicas.values()
    for replica in replicas:
        if not replica.alive:
            replica.restart()
        replica.wait_ready()
    leader = scene.sandbox.wait_leader()
    [standby] = [replica for replica in replicas if replica is not leader]
    yield Pair(leader, standby, routes[leader.id], routes[standby.id])
    for replica in replicas:
        routes[replica.id].heal()
        replica.thaw()
