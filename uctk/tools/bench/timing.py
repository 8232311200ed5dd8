"""Times several methods in turn, round after round, so that drift in the machine hits all alike."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uctk.core.errors import first_line
from uctk.core.parallel import Progress

_WARM_UP_CALLS = 3


@dataclass
class Entry:
    """A method at one setting."""

    name: str
    batch: int
    passes: int
    call: Callable[[int], object] | None = None
    """Returns only when its results are on the host.

    It takes a counter, by which it picks its input. A cache must not see one image twice running.
    """
    seconds: list[float] = field(default_factory=list)
    failure: str = ""
    gpu_memory_mb: int | None = None
    sm_clock_mhz: int | None = None

    @property
    def title(self) -> str:
        return f"{self.name}, batch {self.batch}, {self.passes} passes"

    def run(self, count: int) -> float | None:
        """The seconds that a call takes. None once one has failed, which leaves the other entries alone."""
        if self.call is None:
            return None
        started = time.perf_counter()
        try:
            self.call(count)
        except Exception as error:  # Each library reports a full GPU in its own way.
            self.failure = first_line(error)
            self.call = None
            return None
        return time.perf_counter() - started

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
            "sm_clock_mhz": self.sm_clock_mhz,
        }


def _take_turn(entry: Entry, seconds: float) -> None:
    spent = 0.0
    while (call_seconds := entry.run(len(entry.seconds))) is not None:
        entry.seconds.append(call_seconds)
        spent += call_seconds
        if spent >= seconds:
            break


def interleave(
    entries: Sequence[Entry],
    seconds_each: float,
    progress: Progress,
    rounds: int = 5,
    warm_up_calls: int = _WARM_UP_CALLS,
) -> None:
    """Each entry runs for about `seconds_each` in all, and at least once a round."""
    for entry in entries:
        for count in range(-warm_up_calls, 0):
            entry.run(count)
    gc.collect()
    turns = [entry for _ in range(rounds) for entry in entries]
    for done, entry in enumerate(turns, start=1):
        _take_turn(entry, seconds_each / rounds)
        progress("timing", done, len(turns))
