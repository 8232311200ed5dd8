"""One temperature for the pooled probabilities."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar

from uctk.calibrate.folds import out_of_fold
from uctk.core.records import Array
from uctk.core.uncertainty import log, temper

_RANGE = math.log(10)
_SEARCH_PIXELS = 500_000


def nll(pixels: Array, temperature: float) -> float:
    """`pixels` is (K + 1, n): probabilities, then true labels."""
    likelihood = np.take_along_axis(temper(pixels[:-1], temperature), pixels[-1:].astype(np.intp), 0)
    return float(-log(likelihood).mean(dtype=np.float64))


def fit_temperature(samples: Sequence[Array]) -> float:
    pixels = np.hstack(samples)
    pixels = np.ascontiguousarray(pixels[:, :: math.ceil(pixels.shape[1] / _SEARCH_PIXELS)])
    best = minimize_scalar(
        lambda x: nll(pixels, math.exp(x)), bounds=(-_RANGE, _RANGE), options={"xatol": 1e-3}
    )
    return math.exp(best.x)


def held_out_nll(samples: Sequence[Array], groups: Array) -> tuple[float, float]:
    """Mean NLL without a temperature, and with one that was fitted on other groups."""

    def scaled(fit: Array, held: Array) -> Array:
        temperature = fit_temperature([samples[i] for i in fit])
        return np.array([nll(samples[i], temperature) for i in held])

    return float(np.mean([nll(sample, 1) for sample in samples])), float(out_of_fold(groups, scaled).mean())
