"""Collects cyclic garbage by the clock.

Python collects once it has counted enough new containers, and a replica frees nearly all of those
at once. So it would wait for thousands of pods, and for the oldest generation almost for ever. But
a few objects in a cycle can hold much: a refused pod's whole batch, a closed connection's buffers,
or a term that has ended.
"""

import asyncio
import gc
import time

_AT_MOST_EVERY = 2.0
_SHARE_OF_TIME = 0.003


async def keep_collecting() -> None:
    took = 0.0
    while True:
        await asyncio.sleep(max(_AT_MOST_EVERY, took / _SHARE_OF_TIME))
        began = time.thread_time()
        gc.collect()
        took = time.thread_time() - began
