"""Seeded stories in which gangs, quotas, queues, moves and failures meet. `judge` has the checks.

`python -m tests.world` plays many more.
"""

import pytest

from tests.world.fault import Fault
from tests.world.safeguards import SAFEGUARDS
from tests.world.stories import Story


@pytest.mark.parametrize("seed", range(20))
def test_a_story_breaks_no_rule(seed):
    Story(seed).play()


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_a_story_breaks_a_rule_only_without_the_safeguard(name):
    safeguard = SAFEGUARDS[name]
    safeguard.play()
    with safeguard.removed(), pytest.raises(Fault) as raised:
        safeguard.play()
    assert raised.value.kind == safeguard.fault


def test_a_seed_always_gives_the_same_story():
    first, second = Story(7), Story(7)
    first.play()
    second.play()
    assert first.world.story == second.world.story != []
