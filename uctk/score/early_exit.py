"""Whether a run takes the short cut of `--adaptive`, tried on its own inputs if the model has no record."""

import contextlib
from collections.abc import Sequence

import msgspec

from uctk.core.errors import UctkError
from uctk.core.files import STATE_FOLDER, write_bytes
from uctk.core.spec import EarlyExit
from uctk.data.datasets.item import Item
from uctk.data.datasets.sample import sample_frames
from uctk.data.readers.scans import format_of
from uctk.inference.early_exit import CALIBRATION_FRAMES, decide, measure_early_exit
from uctk.score.job import Job


def choose_early_exit(job: Job, items: Sequence[Item]) -> EarlyExit | None:
    spec = job.file.spec

    def calibrate() -> EarlyExit | None:
        """A resumed run keeps the first verdict, though its inputs may have changed."""
        path, key = job.layout.root / STATE_FOLDER / "pilot.json", f"{job.file.hash} {job.runtime.passes}"
        with contextlib.suppress(FileNotFoundError, KeyError):
            return msgspec.json.decode(path.read_bytes(), type=dict[str, EarlyExit | None])[key]
        found = None
        with contextlib.suppress(UctkError):  # The run reports unreadable inputs, each in its row.
            model_inputs = sample_frames(items, CALIBRATION_FRAMES, spec.channels, spec.size, spec.spacing)
            found = measure_early_exit(job.file, job.runtime.passes or spec.passes, model_inputs)
        write_bytes(path, msgspec.json.encode({key: found}))
        return found

    obstacle = ""
    if job.review.review_share is not None:
        obstacle = "with --review-share, no image's status is known before the end"
    elif job.runtime.adaptive and any(format_of(item.name) == "nifti" for item in items):
        obstacle = "a volume's status rests on all its slices together"
    return decide(job.file, job.runtime, calibrate, obstacle)
