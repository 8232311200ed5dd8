"""How busy a run keeps the cores and the GPU, and so what limits its speed.

Stages are timed in CPU seconds. On the wall clock a stage would also count the time that its thread waits
for a core, and each stage of a busy run would look slow.
"""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from uctk.core.parallel import Timer, cores
from uctk.inference.model import Model

HOST_STAGES = ("open", "decode", "measure", "write")
_SATURATED = 0.8
_SHORTEST_JUDGED_SECONDS = 1


def _in_host_stages(seconds: Mapping[str, float]) -> float:
    return sum(seconds.get(stage, 0) for stage in HOST_STAGES)


@contextmanager
def measure_utilisation(model: Model, timer: Timer) -> Iterator[None]:
    """Around the work on frames. All that it adds to `timer` is in seconds, so that Ray's workers add up."""
    usage = model.start().usage
    before = dataclasses.replace(usage)
    staged_before = _in_host_stages(timer.seconds)
    started = time.perf_counter()
    cpu_started = time.process_time()
    yield
    elapsed = time.perf_counter() - started
    cpu = time.process_time() - cpu_started
    timer.add("frames", elapsed)
    timer.add("cores_available", elapsed * (model.config.threads or cores()))
    timer.add("cores_busy", cpu)
    if model.runtime.device == "cpu":  # A backend computes on threads of its own, which no stage sees.
        timer.add("inference", max(cpu - (_in_host_stages(timer.seconds) - staged_before), 0))
    elif slots := usage.slots - before.slots:
        busy = usage.busy_seconds - before.busy_seconds
        timer.add("gpu_busy", busy)
        timer.add("gpu_filled", busy * (usage.images - before.images) / slots)


def describe_utilisation(seconds: Mapping[str, float]) -> list[str]:
    """Lines for the closing summary."""
    stages = {stage: seconds[stage] for stage in (*HOST_STAGES, "inference") if stage in seconds}
    if not stages:
        return []
    lines = ["CPU seconds: " + ", ".join(f"{stage} {spent:.1f}" for stage, spent in stages.items())]
    if seconds.get("frames", 0) < _SHORTEST_JUDGED_SECONDS:
        return lines
    cores_share = min(seconds["cores_busy"] / seconds["cores_available"], 1)
    gpu_share = seconds.get("gpu_busy", 0) / seconds["frames"]
    shares = f"The cores were {cores_share:.0%} busy"
    if gpu_share:
        fill = seconds["gpu_filled"] / seconds["gpu_busy"]
        shares += f" and the GPU at most {gpu_share:.0%}, with batches {fill:.0%} full"
    # The GPU's share counts a batch until its thread has a core again, so busy cores are judged first.
    if cores_share >= _SATURATED:
        limit = f"the cores, most of all by {max(stages, key=stages.__getitem__)}"
    elif gpu_share >= _SATURATED:
        limit = "the GPU"
    else:
        limit = "something else, such as the disk, other programs or one slow file"
    return [*lines, f"{shares}. Limited by {limit}."]
