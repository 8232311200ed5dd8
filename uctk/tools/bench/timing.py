"""Times several methods in turn, round after round, so that drift in the machine hits all alike."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uctk.core.parallel import Progress, Timer

_WARM_UP_CALLS = 2


@dataclass
class Entry:
    """A method at one setting. `call` returns only when its results are on the host."""

    name: str
    call: Callable[[int], object]
    """Takes a counter, by which it picks its input. A cache must not see one image twice running."""
    batch: int
    passes: int
    gpu_memory_mb: int | None = None
    seconds: list[float] = field(default_factory=list)

    def time(self) -> float:
        timer = Timer()
        with timer("call"):
            self.call(len(self.seconds))
        self.seconds.append(timer.seconds["call"])
        return self.seconds[-1]

    def result(self) -> dict[str, Any]:
        p50, p95, p99 = (np.percentile(self.seconds, (50, 95, 99)) * 1000).tolist()
        return {
            "name": self.name,
            "batch": self.batch,
            "passes": self.passes,
            "calls": len(self.seconds),
            "p50_ms": p50,
            "p95_ms": p95,
            "p99_ms": p99,
            "images_per_second": 1000 * self.batch / p50,
            "gpu_memory_mb": self.gpu_memory_mb,
        }


def interleave(
    entries: Sequence[Entry], seconds_each: float, progress: Progress, rounds: int = 5, warm_up: bool = True
) -> list[dict[str, Any]]:
    """Each entry runs for about `seconds_each` in all, and at least once a round."""
    for entry in entries:
        for index in range(-_WARM_UP_CALLS * warm_up, 0):
            entry.call(index)
    gc.collect()
    for done in range(rounds * len(entries)):
        entry, spent = entries[done % len(entries)], 0.0
        while spent == 0 or spent < seconds_each / rounds:
            spent += entry.time()
        progress("timing", done + 1, rounds * len(entries))
    return [entry.result() for entry in entries]
