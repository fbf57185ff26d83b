"""The window's arithmetic, on a real commit log that is never written."""

import uuid

from cluster.coordination.commit_log import CommitLog, Intent
from cluster.leader.binding.window import Window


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
    assert (window.free, window.free_for("slow")) == (256, 256)
    assert not window.holding_up({"binds/slow"})


def test_slow_namespaces_leave_room_in_the_lease_even_with_the_longest_names():
    log, window = new_window()
    counts = [len(fill(window, f"{n:063}", "p" * 253, "n" * 253)) for n in range(10)]
    assert counts == [187] + [8] * 9  # 120,000 bytes at 645 each, then the least allowance
    assert not log.full


def test_a_slow_namespaces_lane_opens_as_its_allowance_frees_and_leaves_others_half_a_batch():
    _, window = new_window(size=8)
    intents = fill(window, "slow")
    assert window.allowance("extenders/0", {"extenders/0": 1}, 8) is None
    assert window.holding_up({"binds/slow"}) == "slow"
    assert window.allowance("binds/slow", {"binds/slow": 100}, 8) == 0
    for intent in intents[:6]:
        window.closed(intent)
    assert window.allowance("binds/slow", {"binds/slow": 100, "": 100}, 8) == 4


def test_one_overdue_bind_does_not_halve_the_batches_of_a_backlog():
    _, window = new_window(size=8)
    for intent in fill(window, "slow"):
        window.closed(intent)
    assert window.allowance("binds/slow", {"binds/slow": 100}, 8) == 8
    assert window.allowance("binds/slow", {"binds/slow": 100, "": 1}, 8) == 7
