"""Whether a run exits early under `--adaptive`, calibrated on its own inputs if the model has no record."""

import contextlib
from collections.abc import Sequence

import msgspec

from uctk.core.errors import UctkError
from uctk.core.model_file import ModelFile
from uctk.core.spec import EarlyExit
from uctk.data.datasets.item import Item
from uctk.data.datasets.sample import sample_inputs
from uctk.data.readers.scans import is_volume
from uctk.inference.early_exit import CALIBRATION_FRAMES, decide, measure_early_exit
from uctk.score.job import Job
from uctk.score.journal import Journal


def choose_early_exit(job: Job, items: Sequence[Item], journal: Journal) -> EarlyExit | None:
    file = job.source
    if not isinstance(file, ModelFile):
        return None
    spec = file.spec

    def calibrate() -> EarlyExit | None:
        """A resumed run keeps the first verdict, though its inputs may have changed."""
        key = f"{file.hash} {job.runtime.passes}"
        verdicts = journal.note("early exit") or {}
        if key in verdicts:
            return msgspec.convert(verdicts[key], EarlyExit | None)
        early_exit = None
        with contextlib.suppress(UctkError):  # The run reports unreadable inputs, each in its row.
            model_inputs = sample_inputs(items, CALIBRATION_FRAMES, spec)
            early_exit = measure_early_exit(file, spec.draws_for(job.runtime.passes), model_inputs)
        journal.set_note("early exit", {key: msgspec.to_builtins(early_exit)})
        return early_exit

    obstacle = ""
    if job.review.score != "segment_entropy":
        obstacle = f"one pass does not tell an image's {job.review.score}"
    elif job.review.share is not None:
        obstacle = "with --review-share, no image's status is known before the end"
    elif job.runtime.adaptive and any(map(is_volume, items)):
        obstacle = "a volume's status rests on all its slices together"
    return decide(file, job.runtime, calibrate, obstacle)
