"""Thread count and parallel mapping. Results are independent of the thread count."""

import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar


def get_default_thread_count() -> int:
    """Return the minimum of the SLURM allocation, OMP_NUM_THREADS and the CPU affinity."""
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [int(text) for text in (slurm, openmp) if text.strip().isdecimal()]
    return min(limit for limit in (*limits, cpu_count or 1) if limit > 0)


_INITIAL_THREAD_COUNT = get_default_thread_count()
THREADS: ContextVar[int] = ContextVar("threads", default=_INITIAL_THREAD_COUNT)


def split_batches(count: int, size: int) -> list[slice]:
    """Return slices of `size` covering `count` rows; at least one, so results concatenate."""
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Return `function` of each item, in order. Nested calls divide the available threads."""
    from concurrent.futures import ThreadPoolExecutor

    items = list(items)
    worker_count = min(THREADS.get(), len(items))
    if worker_count <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(
        worker_count, initializer=THREADS.set, initargs=(THREADS.get() // worker_count,)
    )
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # a signal must not wait for a worker
