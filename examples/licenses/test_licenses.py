from berth_licenses import LABEL, PLUGIN

from workers.plugins.testing import node, pod, schedule


def pool(seats, granted=()):
    """A pod that no API server has seen has its namespace and name for a UID."""
    return {
        "kind": "LicensePool",
        "metadata": {"name": "cad"},
        "spec": {"seats": seats},
        "status": {"granted": [f"default/{name}" for name in granted]},
    }


def user(name, **spec):
    return pod(name, labels={LABEL: "cad"}, **spec)


def test_a_pod_waits_for_its_pool():
    outcome = schedule(PLUGIN, node("n"), user("a"), pod("other"))
    assert outcome.pending == {"a": "waiting for LicensePool default/cad to exist"}
    assert outcome.nodes == {"other": "n"}


def test_a_pod_asks_for_a_seat_and_is_bound_once_it_has_one():
    outcome = schedule(PLUGIN, node("n"), pool(1), user("a"))
    assert outcome.pending["a"].startswith("waiting for the license server")
    assert [write.patch for write in outcome.writes] == [
        {"status": {"requested": {"default/a": "n"}}}
    ]
    assert schedule(PLUGIN, node("n"), pool(1, granted=["a"]), user("a")).nodes == {"a": "n"}


def test_no_more_pods_than_seats():
    outcome = schedule(PLUGIN, node("n"), pool(1, granted=["a", "b"]), user("a"), user("b"))
    assert outcome.nodes == {"a": "n"}
    assert "no free license seat" in outcome.pending["b"]


def test_an_urgent_pod_takes_a_seat():
    running, urgent = user("low", nodeName="n"), user("urgent", priority=10)
    outcome = schedule(PLUGIN, node("n"), pool(1, granted=["urgent"]), running, urgent)
    assert (outcome.evicted, outcome.nodes) == (["low"], {"urgent": "n"})
