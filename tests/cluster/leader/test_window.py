"""The window's arithmetic, on a real commit log that is never written."""

import uuid

from cluster.coordination.commit_log import CommitLog, Intent
from cluster.coordination.queues import History
from cluster.lab.sandbox import objects
from cluster.leader.binding.window import Window
from workers.model import parse


def new_window(size=256):
    log = CommitLog(store=None, pods=None, fences=None, token="", sleep=None)
    return log, Window(log, size)


def fill(window, namespace, name="p", node="n"):
    """Make the namespace slow, and open all the intents that it may have."""
    intents = []
    while window.free_for(namespace) > 0:
        uid = str(uuid.uuid4())
        intents.append(Intent(namespace, name, uid, 1, node))
        window.open(intents[-1])
        window.mark_overdue(intents[-1])
    return intents


def test_a_slow_namespace_leaves_the_window_until_its_binds_are_over():
    _, window = new_window()
    intents = fill(window, "slow")
    assert (len(intents), window.free, window.overdue) == (384, 256, 384)
    for intent in intents:
        window.closed(intent)
    assert (window.free, window.free_for("slow"), window.slow_namespaces) == (256, 256, [])


def test_slow_namespaces_leave_room_in_the_lease_even_with_the_longest_names():
    log, window = new_window()
    counts = [len(fill(window, f"{n:063}", "p" * 253, "n" * 253)) for n in range(10)]
    assert counts == [187] + [8] * 9  # 120,000 bytes at 645 each, then the least allowance
    assert not log.full


def test_deferred_pods_resume_in_queue_order_as_the_allowance_frees():
    _, window = new_window(size=2)
    intents = fill(window, "slow")
    history = History(enqueued=0, since=0)
    for name, priority in {"low": 1, "high": 3, "deleted": 9, "medium": 2}.items():
        pod = parse("Pod", objects.pod(name, namespace="slow", priority=priority))
        assert window.defer(pod, history)
    assert not window.defer(parse("Pod", objects.pod("elsewhere")), history)
    del window.deferred["slow/deleted"]
    assert window.resume(limit=10) == []
    window.closed(intents[0])
    window.closed(intents[1])
    assert [uid for uid, _ in window.resume(limit=10)] == ["slow/high", "slow/medium"]
