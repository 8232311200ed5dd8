"""Whether a run exits early under `--adaptive`, calibrated on its own inputs if the model has no record."""

import contextlib
from collections.abc import Sequence

import msgspec

from uctk.core.errors import UctkError
from uctk.core.spec import EarlyExit
from uctk.data.datasets.item import Item
from uctk.data.datasets.sample import sample_frames
from uctk.data.readers.scans import format_of
from uctk.inference.early_exit import CALIBRATION_FRAMES, decide, measure_early_exit
from uctk.score.job import Job
from uctk.score.journal import Journal


def choose_early_exit(job: Job, items: Sequence[Item], journal: Journal) -> EarlyExit | None:
    spec = job.file.spec

    def calibrate() -> EarlyExit | None:
        """A resumed run keeps the first verdict, though its inputs may have changed."""
        key = f"{job.file.hash} {job.runtime.passes}"
        verdicts = journal.note("early exit") or {}
        if key in verdicts:
            return msgspec.convert(verdicts[key], EarlyExit | None)
        early_exit = None
        with contextlib.suppress(UctkError):  # The run reports unreadable inputs, each in its row.
            model_inputs = sample_frames(items, CALIBRATION_FRAMES, spec.channels, spec.size, spec.spacing)
            early_exit = measure_early_exit(job.file, job.runtime.passes or spec.passes, model_inputs)
        journal.set_note("early exit", {key: msgspec.to_builtins(early_exit)})
        return early_exit

    obstacle = ""
    if job.review.review_share is not None:
        obstacle = "with --review-share, no image's status is known before the end"
    elif job.runtime.adaptive and any(format_of(item.name) == "nifti" for item in items):
        obstacle = "a volume's status rests on all its slices together"
    return decide(job.file, job.runtime, calibrate, obstacle)
