from berth_new_pool import PLUGIN

from workers.plugins.testing import node, pod, schedule

NODES = (
    node("old-1", cpu=64, labels={"pool": "old"}, created="2025-01-01T00:00:00Z"),
    node("old-2", cpu=64, labels={"pool": "old"}, created="2025-01-10T06:00:00Z"),
    node("new-1", cpu=2, labels={"pool": "new"}, created="2025-01-10T00:00:00Z"),
)


def test_a_new_pool_is_preferred_even_to_a_newer_node_of_an_old_one():
    outcome = schedule(PLUGIN, *NODES, pod("web", cpu=1, created="2025-01-10T12:00:00Z"))
    assert outcome.scores["web"] == {"old-1": 0, "old-2": 0, "new-1": 100}
    assert outcome.nodes == {"web": "new-1"}


def test_it_is_new_only_for_a_while():
    late = pod("web", cpu=1, created="2025-01-12T00:00:00Z")
    assert schedule(PLUGIN, *NODES, late).nodes["web"].startswith("old")
    assert schedule(PLUGIN, *NODES, late, args={"newForHours": 72}).nodes == {"web": "new-1"}
