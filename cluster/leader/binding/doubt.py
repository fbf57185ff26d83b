"""What binds, extenders' binds and writes to claims share: a write that may still land.

Its intent holds room or devices until the watch shows the object changed. So the leader fences
the object, again and again if need be. Only for an object that cannot be fenced does time count.
"""

import asyncio
import time
from collections.abc import AsyncIterator

from cluster.kube.writes import SERVER_TIMEOUT

# Any write that had reached the API server when this wait began is over by its end, so what
# remains is a write that was held up on its way there.
WAIT_FOR_LATE_WRITES = SERVER_TIMEOUT + 1.0
FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0


def may_still_land(sent_at: float | None, longer_by: float = 0.0) -> bool:
    """`sent_at` is when a write last went without a clear refusal, if one ever did."""
    return sent_at is not None and time.monotonic() - sent_at <= WAIT_FOR_LATE_WRITES + longer_by


async def tries() -> AsyncIterator[None]:
    """One at once, and then ever more seldom."""
    pause = FIRST_PAUSE
    while True:
        yield
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
