"""An ordered parallel map on threads. Pillow and OpenCV release the GIL, and memory is shared."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def count_usable_cores() -> int:
    """Return the number of available cores divided by the number of local ranks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int,
    prefetch_count: int,
) -> Generator[Result, None, None]:
    """Like `map`, computing up to `prefetch_count` results early. 0 workers runs serially."""
    if worker_count == 0:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
