"""Seeded stories in which gangs, quotas, priorities and failures meet. See `judge` for the checks.

`python -m tests.world` plays many more.
"""

import pytest

from tests.world.judge import Fault
from tests.world.safeguards import SAFEGUARDS
from tests.world.stories import Story


@pytest.mark.parametrize("seed", range(40))
def test_a_story_breaks_no_rule(seed):
    Story(seed).play()


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_a_story_breaks_a_rule_only_without_the_safeguard(name):
    safeguard = SAFEGUARDS[name]
    Story(safeguard.seed, safeguard.features).play()
    with safeguard.removed(), pytest.raises(Fault) as raised:
        Story(safeguard.seed, safeguard.features).play()
    assert raised.value.kind == safeguard.fault


def test_a_seed_always_gives_the_same_story():
    first, second = Story(7), Story(7)
    first.play()
    second.play()
    assert first.world.story == second.world.story != []
