"""The API behind `uctk score` and `uctk evaluate`."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import ParamSpec

import msgspec

from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress, silent
from uctk.data.datasets.discover import Listing, discover, warn_of_unpaired
from uctk.data.spacing import with_spacing
from uctk.inference.saved.predictor import SavedPredictions
from uctk.score.cluster import score_on_ray
from uctk.score.job import Job
from uctk.score.run import Summary, run_job
from uctk.score.scorer import score_items
from uctk.settings import (
    GroupSettings,
    InputSettings,
    OutputSettings,
    PredictionSettings,
    ReviewSettings,
    RuntimeSettings,
    SpacingSettings,
)

_Arguments = ParamSpec("_Arguments")
_WHOLE_IMAGE_SCORES = ("image_entropy", "mutual_information")
"""Passes on the doubtful part only estimate these."""


def _list_labelled(
    source: PathLike,
    inputs: InputSettings,
    masks: PathLike | None,
    channels: int | None,
    classes: Sequence[str],
) -> Listing:
    from uctk.data.annotations.attach import discover_labelled  # Scoring need not load every format.

    listing = discover_labelled(source, inputs, masks, channels, classes)
    warn_of_unpaired(listing.items)
    return listing


def score_folder(
    source: PathLike,
    output: PathLike,
    model: PathLike | None = None,
    *,
    evaluate: bool = False,
    masks: PathLike | None = None,
    predictions: PathLike | Sequence[PathLike] = (),
    saved: PredictionSettings = PredictionSettings(),
    runtime: RuntimeSettings = RuntimeSettings(),
    review: ReviewSettings = ReviewSettings(),
    inputs: InputSettings = InputSettings(),
    scale: SpacingSettings = SpacingSettings(),
    outputs: OutputSettings = OutputSettings(),
    groups: GroupSettings = GroupSettings(),
    ray: str | None = None,
    progress: Progress = silent,
) -> Summary:
    """Score a folder or one file, going on from where an earlier run in `output` stopped.

    With `predictions`, no model runs: each of those folders holds one pass's probabilities or masks.
    """
    folders = [predictions] if isinstance(predictions, str | os.PathLike) else predictions
    predictor: ModelFile | SavedPredictions
    if folders:
        if model or runtime != RuntimeSettings():
            raise UctkError(
                "With --predictions no model runs. Leave out --model and the options for running one."
            )
        listing = discover(source, inputs, masks)
        predictor = SavedPredictions(folders, listing.items, saved, review)
        if evaluate:
            listing = _list_labelled(source, inputs, masks, None, predictor.assessor.classes)
        listing = dataclasses.replace(listing, items=predictor.attach(listing.items))
    else:
        if saved != PredictionSettings():
            raise UctkError(
                "--classes, --stretch and --calibration are for --predictions. A model has its own."
            )
        predictor = ModelFile.read(model)
        spec = predictor.spec
        if spec.region and review.review_on in _WHOLE_IMAGE_SCORES:
            runtime = msgspec.structs.replace(runtime, dense=True)
        if evaluate:
            listing = _list_labelled(source, inputs, masks, spec.channels, spec.classes)
        else:
            listing = discover(source, inputs, masks, channels=spec.channels)
    listing = dataclasses.replace(listing, items=with_spacing(listing.items, scale))
    job = Job(predictor, Path(output).absolute(), evaluate, runtime, inputs, outputs, review, groups)
    return run_job(job, listing, progress, partial(score_on_ray, ray) if ray else score_items)


def _evaluating(score: Callable[_Arguments, Summary]) -> Callable[_Arguments, Summary]:
    """The same arguments, in a form that editors and `help` can read."""
    evaluate = partial(score, evaluate=True)  # type: ignore[arg-type]
    evaluate.__doc__ = "Score, then compare with the true masks. It takes the arguments of `score_folder`."
    return evaluate


evaluate_folder = _evaluating(score_folder)
"""Score, then compare with the true masks."""
