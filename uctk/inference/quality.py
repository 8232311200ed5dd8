"""From a model's outputs to each mask's scores, predicted Dice and the OOD score among them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from uctk.core.calibration import Calibration, OodReference, QualityFit
from uctk.core.records import Array, ModelOutputs, Scores
from uctk.core.uncertainty import UncertaintySums
from uctk.inference.status import ReviewRule

_ON_A_LOG_SCALE = ("coverage", "mutual_information", "image_entropy")
_FIELD_OF_INPUT = {"coverage": "area_fraction"}
"""Inputs that model files store under another name than their field of Scores."""
_NEAR_ONE = ("pairwise_dice", "soft_dice")

OOD_GRAPH_OUTPUT = {"mahalanobis": "features", "spectral": "gram"}
_DEAD_CHANNEL = 1e-4
_MOST_SIGNATURES = 2000
_MOST_AXES = 128


def input_value(scores: Scores, name: str) -> Any:
    return getattr(scores, _FIELD_OF_INPUT.get(name, name))


def fit_inputs(scores: Scores, names: Sequence[str]) -> list[float]:
    """Scores on scales where the logit of Dice is about linear in them."""

    def scaled(name: str, value: float) -> float:
        if name in _NEAR_ONE:
            return math.log(1.001 - value)
        return math.log(value + 1e-6) if name in _ON_A_LOG_SCALE else value

    return [scaled(name, input_value(scores, name)) for name in names]


def expected_dice(inputs: Array, weights: Sequence[float] | Array) -> Array:
    return np.asarray((1 + np.tanh((weights[0] + inputs @ np.asarray(weights[1:])) / 2)) / 2)


def interval_unit(dice: Array) -> Array:
    """Predictions err most in the middle of the range."""
    return np.asarray(np.sqrt(dice * (1 - dice)) + 0.01)


def predict_dice(scores: Scores, fit: QualityFit) -> None:
    """Fill in the predicted Dice of a mask that is not empty."""
    dice = expected_dice(np.array(fit_inputs(scores, fit.inputs)), fit.weights)
    scores.predicted_dice = float(dice)
    if fit.interval:
        bounds = (dice + np.array(fit.interval) * interval_unit(dice)).clip(0, 1)
        scores.predicted_dice_low, scores.predicted_dice_high = bounds.tolist()


def ood_descriptor(method: str, model_outputs: ModelOutputs) -> Array:
    """The vector that stands for a frame."""
    if method == "mahalanobis":
        assert model_outputs.features is not None
        return model_outputs.features
    assert model_outputs.gram is not None
    # The singular values of the map, pixels by channels, are the roots of its Gram matrix's eigenvalues.
    singular = np.sqrt(np.linalg.eigvalsh(model_outputs.gram.astype(np.float64)).clip(0))
    signature = np.log(singular.clip(_DEAD_CHANNEL * singular[-1] + 1e-12))
    return np.asarray(signature / np.linalg.norm(signature), np.float32)


@dataclass(frozen=True)
class OodDetector:
    """How far an image lies from a model's reference images."""

    method: str
    arrays: dict[str, Array]

    @staticmethod
    def fit(method: str, descriptors: Array) -> "OodDetector":
        if method == "spectral":
            return OodDetector(
                method, {"signatures": descriptors[:: -(-len(descriptors) // _MOST_SIGNATURES)]}
            )
        # A covariance of low rank plus noise (probabilistic PCA): there are more features than images.
        mean, spread = descriptors.mean(0), descriptors.std(0)
        scale = 1 / np.maximum(spread, 0.01 * np.median(spread) + 1e-12)
        _, singular, axes = np.linalg.svd((descriptors - mean) * scale, full_matrices=False)
        variance = singular**2 / len(descriptors)
        kept = min(_MOST_AXES, len(variance) // 2)
        noise = max(variance[kept:].sum() / (len(mean) - kept), 1e-6)
        shrink = np.sqrt(variance[:kept] / (variance[:kept] + noise))
        return OodDetector(method, {"mean": mean, "scale": scale, "axes": axes[:kept] * shrink[:, None]})

    def score(self, vector: Array) -> float:
        """Higher is stranger."""
        if self.method == "spectral":
            return float(
                np.linalg.norm(self.arrays["signatures"].reshape(-1, len(vector)) - vector, axis=1).min()
            )
        z = (vector - self.arrays["mean"]) * self.arrays["scale"]
        explained = np.einsum(
            "ij,j->i", self.arrays["axes"].reshape(-1, len(z)), z
        )  # BLAS would start threads.
        return float(np.sqrt(max(np.square(z).sum() - np.square(explained).sum(), 0) / len(z)))

    def store(self, threshold: float) -> OodReference:
        arrays = {name: values.astype("<f4").tobytes() for name, values in self.arrays.items()}
        return OodReference(self.method, threshold, arrays)  # type: ignore[arg-type]

    @staticmethod
    def stored(reference: OodReference) -> "OodDetector":
        return OodDetector(
            reference.method, {n: np.frombuffer(data, "<f4") for n, data in reference.arrays.items()}
        )


@dataclass(frozen=True)
class Assessor:
    """Turns a model's outputs into each class's scores."""

    classes: tuple[str, ...]
    passes_per_draw: int
    """Passes that each dropout draw yields: members times flips."""
    draws: int
    calibration: Calibration | None
    rule: ReviewRule
    has_confidence: bool = True
    """A single hard mask has none."""
    with_views: bool = False
    """Then `overlap` has a row for each view that was run, and not for each pass."""

    @cached_property
    def _ood_detector(self) -> OodDetector | None:
        reference = self.calibration and self.calibration.ood
        return OodDetector.stored(reference) if reference else None

    def ood_score(self, outputs: ModelOutputs) -> float | None:
        detector = self._ood_detector
        return detector.score(ood_descriptor(detector.method, outputs)) if detector else None

    def lacks(self, score: str) -> str | None:
        """Why no row can have a score, with the remedy."""
        fits = self.calibration.quality.values() if self.calibration else ()
        if not self.has_confidence:
            return "one folder of hard masks has no scores. Give probabilities, or several folders"
        if (
            score in ("mutual_information", "pairwise_dice")
            and self.draws * self.passes_per_draw < 2
            and not self.with_views
        ):
            return "it needs two passes or more. Give more passes, or choose another score"
        if score == "predicted_dice" and not any(fit.weights for fit in fits):
            return "no calibration predicts it. Run `uctk calibrate` first"
        if score == "ood_score" and self._ood_detector is None:
            return "there is no reference for it. Run `uctk calibrate` on the model first"
        return None

    def _passes(self, pooled: int) -> int:
        if self.with_views:
            return pooled * self.passes_per_draw * self.draws
        return self.passes_per_draw * (self.draws if pooled > 1 else 1)  # An early exit pools one.

    def scores(self, sums: UncertaintySums, ood_scores: Sequence[float | None]) -> list[Scores]:
        """For one frame or for all slices of a volume. The status is left to `rule`."""
        pooled_passes = sums.overlap.shape[1]
        known_ood_scores = [score for score in ood_scores if score is not None]
        fits = self.calibration.quality if self.calibration else {}
        all_scores = sums.scores(self.classes)
        if not self.has_confidence:
            return [Scores(s.class_name, area_fraction=s.area_fraction, passes=1) for s in all_scores]
        for scores in all_scores:
            scores.ood_score = float(np.mean(known_ood_scores)) if known_ood_scores else None
            scores.passes = self._passes(pooled_passes)
            if scores.area_fraction and scores.class_name in fits and fits[scores.class_name].weights:
                predict_dice(scores, fits[scores.class_name])
        return all_scores
