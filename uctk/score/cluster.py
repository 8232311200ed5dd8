"""Scores on a Ray cluster, with the same function as a local run. INPUT and OUT must be shared."""

import logging
import pickle
from collections.abc import Generator, Sequence
from typing import Any

from uctk.core.errors import UctkError, first_line, require
from uctk.core.ownership import scratch_folder
from uctk.core.privacy import RAY_SWITCHES, environment
from uctk.data.datasets.item import Item
from uctk.inference.frames import Predictor
from uctk.score.job import Job
from uctk.score.journal import Result
from uctk.score.scorer import RunStats, score_items

_MOST_PER_TASK = 64


class Worker:
    """One actor: a model on one CPU core, or on one GPU."""

    def __init__(self, job: Any, threads: int | None) -> None:
        self._job: Job = require("ray", "ray", "--ray").get(job[0])
        self._predictor = self._job.predictor(True, threads)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        outcomes: list[object] = []
        for packed in batch["items"]:
            items = pickle.loads(packed)
            stats = RunStats()
            try:
                if not (items[0].root.is_dir() and scratch_folder(self._job.output).is_dir()):
                    raise UctkError(
                        "A Ray worker cannot see INPUT or OUT. Every node needs them at the same paths."
                    )
                results = list(score_items(self._job, self._predictor, items, stats))
                outcomes.append((results, stats.runtimes[0], dict(stats.timer.seconds)))
            except (UctkError, OSError) as error:
                outcomes.append(error)
        return {"outcome": [pickle.dumps(outcome) for outcome in outcomes]}


def score_on_ray(
    address: str, job: Job, predictor: Predictor, items: Sequence[Item], stats: RunStats
) -> Generator[Result, None, None]:
    if address == "local":  # A new head node asks cloud metadata addresses, whatever its settings.
        raise UctkError("--ray joins a cluster that is already running. Leave it out to use this computer.")
    ray = require("ray", "ray", "--ray")
    data = require("ray.data", "ray", "--ray")
    joined = not ray.is_initialized()
    try:
        if joined:
            with environment(RAY_SWITCHES):
                ray.init(
                    address=address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
                )
    except (ConnectionError, ValueError, OSError) as error:
        raise UctkError(f"No Ray cluster answers at {address}: {first_line(error)}") from error
    try:
        resources = ray.cluster_resources()
        on_cpu = job.runtime.device == "cpu" or job.runtime.backend == "openvino"
        gpus = 0 if on_cpu else int(resources.get("GPU", 0))
        if job.runtime.device == "cuda" and not gpus:
            raise UctkError("CUDA was asked for, but the Ray cluster has no GPU.")
        actors = min(gpus or max(int(resources.get("CPU", 1)), 1), len(items))
        size = min(max(len(items) // (4 * actors), 1), _MOST_PER_TASK)
        tasks = [{"items": pickle.dumps(items[start : start + size])} for start in range(0, len(items), size)]
        context = data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        # Ray restarts an actor that dies and runs its task again. Staging a result twice is harmless.
        scored = data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            Worker,
            fn_constructor_args=([ray.put(job)], None if gpus else 1),
            batch_size=1,
            compute=data.ActorPoolStrategy(min_size=1, max_size=actors, initial_size=actors),
            num_cpus=0 if gpus else 1,
            num_gpus=1 if gpus else 0,
        )
        for batch in scored.iter_batches(batch_size=None):
            for outcome in map(pickle.loads, batch["outcome"]):
                if isinstance(outcome, Exception):
                    raise outcome
                results, runtime, seconds = outcome
                stats.add_runtime(runtime)
                for stage, spent in seconds.items():
                    stats.timer.add(stage, spent)
                yield from results
    finally:
        if joined:
            ray.shutdown()
