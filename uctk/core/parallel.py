"""Bounded parallel work, and the one timer."""

import os
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Takes the name of a step, the work done and the work in all."""


def silent(step: str, done: int, total: int) -> None:
    """The default Progress: the library never prints."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """`map` on threads. Unlike Executor.map it reads only a few items ahead."""
    threads = threads or cores()
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def live_map(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`ordered_map` for a source that may keep it waiting: each result comes as soon as it is ready."""
    pending: queue.SimpleQueue[Future[R] | BaseException | None] = queue.SimpleQueue()
    room = threading.Semaphore(2 * threads)
    pool = ThreadPoolExecutor(threads)

    def pull() -> None:
        try:
            for item in items:
                pending.put(pool.submit(work, item))  # It raises once the pool is shut down.
                room.acquire()
            pending.put(None)
        except BaseException as error:
            pending.put(error)

    threading.Thread(target=pull, daemon=True).start()
    try:
        while (future := pending.get()) is not None:
            if isinstance(future, BaseException):
                raise future
            yield future.result()
            room.release()
    finally:
        pool.shutdown(cancel_futures=True)
        room.release()


class Timer:
    """Seconds spent in each stage, summed over threads."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self._lock = threading.Lock()

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self.seconds[stage] += seconds

    @contextmanager
    def __call__(self, stage: str, clock: Callable[[], float] | None = None) -> Iterator[None]:
        clock = clock or self._clock
        start = clock()
        try:
            yield
        finally:
            self.add(stage, clock() - start)
