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


def start_pair(sandbox, routes, *flags):
    for name, route in routes.items():
        kubeconfig = sandbox.write_kubeconfig(name, server=route.url)
        sandbox.start_replica(name, f"--lock-ttl={LOCK_TTL}", *flags, kubeconfig=kubeconfig)
    sandbox.start_worker("worker")
    sandbox.wait_workers(1)
    return sandbox


@pytest.fixture(scope="module")
def installation(module_sandbox, routes):
    return start_pair(module_sandbox, routes)


@pytest.fixture
def pair(scene, routes):
    replicas = scene.sandbox.replicas.values()
    for replica in replicas:
        if not replica.alive:
            replica.restart()
        replica.wait_ready()
    leader = scene.sandbox.wait_leader()
    [standby] = [replica for replica in replicas if replica is not leader]
    for route in routes.values():
        route.heal()  # a test without this fixture has left its requests there
    yield Pair(leader, standby, routes[leader.id], routes[standby.id])
    for replica in replicas:
        routes[replica.id].heal()
        replica.thaw()
