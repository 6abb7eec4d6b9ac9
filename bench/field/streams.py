"""The workloads of streams. Each stream counts up from a number of its own.

In `generators` the server runs a generator for each stream, and in `steps` it advances a batch of
streams at a time. The client has an asyncio task for each stream.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from bench.functions import MAX_BATCH, STREAM_ITEMS

COUNT = MAX_BATCH
# For servers that add no call to a running batch. All of a batch's calls arrive well within it.
BATCH_WAIT = 1.0


def seconds_per_item(
    stream: Callable[[int], AsyncIterator[int]], loop: asyncio.AbstractEventLoop, budget: float
) -> float:
    expected = [list(range(first, first + STREAM_ITEMS)) for first in range(COUNT)]

    async def read(first: int) -> list[int]:
        return [item async for item in stream(first)]

    async def read_all() -> None:
        assert await asyncio.gather(*map(read, range(COUNT))) == expected

    # A pass takes a rival seconds, so after the one that warms up it may have only one more.
    loop.run_until_complete(read_all())
    start, passes = time.perf_counter(), 0
    while not passes or time.perf_counter() < start + budget:
        loop.run_until_complete(read_all())
        passes += 1
    return (time.perf_counter() - start) / (passes * COUNT * STREAM_ITEMS)
