"""Whole nodes fail, while every bind is audited. Pauses are printed, since machines differ."""

import os
import time

import pytest

from tests.kubelets import pulse

CLUSTER = {"count": 3}
ROUNDS = int(os.environ.get("ROUNDS", "1"))
# A fault, and its end.
FAULTS = {
    "power cut": (lambda node: node.power_off(), lambda node: node.power_on()),
    "partition": (lambda node: node.set_link("down"), lambda node: node.set_link("up")),
}


def worst_node_to_lose(release):
    """That of the Redis master, once leaders have stepped down until one is there too."""

    def shared_node():
        node, leader = release.node_of(release.redis_master()), release.leader()
        if release.node_of(leader) is node:
            return node
        release.exec(leader, "berth", "step-down")
        release.leader(other_than=leader)
        return None

    release.wait_whole()
    node = release.cluster.wait(shared_node, "a leader beside the master", (AssertionError,))
    release.wait_workers_synced(2)
    return node


@pytest.mark.parametrize("_round", range(ROUNDS))
@pytest.mark.parametrize("fault", FAULTS)
def test_losing_the_node_of_the_leader_and_the_redis_master(release, capsys, fault, _round):
    cluster, (begin, end) = release.cluster, FAULTS[fault]
    node = worst_node_to_lose(release)
    with pulse.running(cluster) as binds:
        leader, began = release.leader(), time.time()
        begin(node)
        try:
            release.leader(other_than=leader)
            binds.wait(100)
            with capsys.disabled():
                print(f"\n{fault}: the longest pause was {binds.longest_pause(began):.1f} s.")
        finally:
            end(node)
        release.redis_master()
        binds.wait()
    cluster.wait_nodes_ready()
    release.wait_whole()
    release.wait_workers_synced(2)
    cluster.run_a_pod(nodeSelector={"kubernetes.io/hostname": node.name})
