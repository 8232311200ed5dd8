"""Whether a run takes the short cut of `--adaptive`, tried on its own inputs if the model has no record."""

import contextlib
from collections.abc import Sequence

import msgspec

from uctk.adaptive import PILOT_FRAMES, decide, measure_shortcut
from uctk.errors import UctkError
from uctk.io.files import STATE_FOLDER, write_bytes
from uctk.io.sample import sample_frames
from uctk.io.scans import format_of
from uctk.records import Item
from uctk.score.job import Job
from uctk.spec import Shortcut


def choose_shortcut(job: Job, items: Sequence[Item]) -> Shortcut | None:
    spec = job.file.spec

    def pilot() -> Shortcut | None:
        """A resumed run keeps the first verdict, though its inputs may have changed."""
        path, key = job.layout.root / STATE_FOLDER / "pilot.json", f"{job.file.hash} {job.runtime.passes}"
        with contextlib.suppress(FileNotFoundError, KeyError):
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Shortcut | None])[key]
        found = None
        with contextlib.suppress(UctkError):  # The run reports unreadable inputs, each in its row.
            grids = sample_frames(items, PILOT_FRAMES, spec.channels, spec.size, spec.spacing)
            found = measure_shortcut(job.file, job.runtime.passes or spec.passes, grids)
        write_bytes(path, msgspec.json.encode({key: found}))
        return found

    obstacle = ""
    if job.review.review_share is not None:
        obstacle = "with --review-share, no image's status is known before the end"
    elif job.runtime.adaptive and any(format_of(item.name) == "nifti" for item in items):
        obstacle = "a volume's status rests on all its slices together"
    return decide(job.file, job.runtime, pilot, obstacle)
