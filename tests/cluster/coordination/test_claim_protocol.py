"""No device is given out twice, and no bound pod loses its device, under any order of messages."""

import pytest
from msgspec.structs import replace

from cluster.coordination.commit_log import CommitLog
from tests.cluster.coordination.claim_simulation import ClaimWorld
from tests.cluster.coordination.simulation import Overcommit
from tests.cluster.coordination.test_protocol import forgetting

SEEDS = range(500)


def test_no_schedule_loses_a_device_or_stalls():
    takeovers = removals = 0
    for seed in SEEDS:
        world = ClaimWorld(seed)
        assert world.run(), f"seed {seed} stalled"
        takeovers += world.takeovers
        removals += world.removals
    assert takeovers > 2 * len(SEEDS)
    assert removals > len(SEEDS) / 10


class TrustsItsOwnView(CommitLog):
    def _inherit_claims(self):
        log = self._stored.log
        if log.claim_watermark:
            self._stored = self._stored._replace(log=replace(log, claim_watermark=1))
        super()._inherit_claims()


WEAKENED = {
    "inherited intents": {"log_class": forgetting(claims=())},
    "claims' watermark": {"log_class": TrustsItsOwnView},
} | {
    safeguard: {"without": safeguard}
    for safeguard in (
        "precondition",
        "end at a conflict",
        "finalizer first",
        "hold after the pod has gone",
        "fences after a lost log",
        "intent for a removal",
        "removal's wait for a bind",
        "bind's wait for a removal",
    )
}


@pytest.mark.parametrize("safeguard", WEAKENED)
def test_some_schedule_loses_a_device_without_the(safeguard):
    with pytest.raises(Overcommit):
        for seed in SEEDS:
            ClaimWorld(seed, **WEAKENED[safeguard]).run()
