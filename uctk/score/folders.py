"""The API behind `uctk score` and `uctk evaluate`."""

from functools import partial
from pathlib import Path

from uctk.core.files import PathLike
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress, silent
from uctk.data.datasets.discover import discover, warn_of_unpaired
from uctk.score.cluster import score_on_ray
from uctk.score.job import Job
from uctk.score.run import Summary, run_job
from uctk.score.scorer import score_items
from uctk.settings import GroupSettings, InputSettings, OutputSettings, ReviewSettings, RuntimeSettings


def score_folder(
    source: PathLike,
    output: PathLike,
    model: PathLike | None = None,
    *,
    evaluate: bool = False,
    masks: PathLike | None = None,
    runtime: RuntimeSettings = RuntimeSettings(),
    review: ReviewSettings = ReviewSettings(),
    inputs: InputSettings = InputSettings(),
    outputs: OutputSettings = OutputSettings(),
    groups: GroupSettings = GroupSettings(),
    ray: str | None = None,
    progress: Progress = silent,
) -> Summary:
    """Score a folder or one file, going on from where an earlier run in `output` stopped."""
    file = ModelFile.read(model)
    if evaluate:
        from uctk.data.annotations.attach import discover_labelled

        listing = discover_labelled(source, inputs, masks, file.spec.channels, file.spec.classes)
        warn_of_unpaired(listing.items)
    else:
        listing = discover(source, inputs, masks, channels=file.spec.channels)
    job = Job(file, Path(output).absolute(), evaluate, runtime, inputs, outputs, review, groups)
    return run_job(job, listing, progress, partial(score_on_ray, ray) if ray else score_items)


evaluate_folder = partial(score_folder, evaluate=True)
"""Score, then compare with the true masks."""
