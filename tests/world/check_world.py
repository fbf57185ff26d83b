"""Seeded stories in which gangs, quotas, priorities and failures meet. See `judge` for the checks.

`python -m tests.world --seeds 5000` plays many more.
"""

import pytest

from tests.world.stories import Story


@pytest.mark.parametrize("seed", range(150))
def test_a_story_breaks_no_rule(seed):
    Story(seed).play()
