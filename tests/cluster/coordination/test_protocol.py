"""The election, commit and takeover code under thousands of seeded schedules."""

import pytest
from msgspec.structs import replace

from cluster.coordination.commit_log import CommitLog
from tests.cluster.coordination.simulation import FAULTS_END, LONGEST_DELAY, Overcommit, World

SEEDS = range(3000)


def test_no_schedule_overcommits_or_stalls():
    takeovers = 0
    for seed in SEEDS:
        world = World(seed)
        assert world.run(), f"seed {seed} stalled"
        takeovers += world.takeovers
    assert takeovers > 2 * len(SEEDS)


def test_nor_does_a_burst_of_pods_that_a_lagging_watch_has_yet_to_show():
    for seed in SEEDS[:500]:
        assert World(seed, burst=True).run(), f"seed {seed} stalled"


FROZEN = ("p0", "p1", "p2")


def test_pods_that_cannot_be_fenced_are_safe_if_the_wait_outlasts_every_late_bind():
    unfenced = 0
    for seed in SEEDS[:300]:
        world = World(seed, frozen=FROZEN, wait=FAULTS_END + 2 * LONGEST_DELAY)
        assert world.run(), f"seed {seed} stalled"
        unfenced += world.unfenced
    assert unfenced > 100


def forgetting(**blank):
    """A commit log whose successor does not read one of the log's fields."""

    class Forgetful(CommitLog):
        async def catch_up(self):
            self._stored = self._stored._replace(log=replace(self._stored.log, **blank))
            return await super().catch_up()

    return Forgetful


class IgnoresTheToken(CommitLog):
    async def verify(self):
        return await self._store.read() or await super().verify()


class TrustsItsWatch(CommitLog):
    def _has_seen(self, version):
        return True


@pytest.mark.parametrize(
    "weakened",
    [
        pytest.param({"log_class": forgetting(watermark=0)}, id="watermark"),
        pytest.param({"log_class": forgetting(intents=())}, id="intents"),
        pytest.param({"log_class": forgetting(recovering=False)}, id="recovering mark"),
        pytest.param(
            {"log_class": TrustsItsWatch, "burst": True}, id="wait for the watch after a lost log"
        ),
        pytest.param({"log_class": IgnoresTheToken}, id="token"),
        pytest.param({"preconditions": False}, id="bind precondition"),
        pytest.param({"frozen": FROZEN, "wait": 0}, id="wait for pods that cannot be fenced"),
    ],
)
def test_some_schedule_overcommits_without_the(weakened):
    with pytest.raises(Overcommit):
        for seed in SEEDS:
            World(seed, **weakened).run()


def test_a_seed_always_gives_the_same_history():
    first, second = World(7), World(7)
    first.run()
    second.run()
    assert first.history == second.history != []
