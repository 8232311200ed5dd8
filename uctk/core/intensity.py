"""Normalisation by an image's own statistics. Scoring gives it numpy arrays, and training torch tensors."""

from typing import Any, TypeVar

from uctk.core.spec import Normalise

Image = TypeVar("Image", bound=Any)

_FLAT = 1e-6  # Keeps a blank image finite.


def normalise(image: Image, method: Normalise) -> Image:
    """One float image, over all its channels. The result is times 255, the scale that networks are fed on."""
    if method == "zscore":
        centred = image - image.mean()
        return centred * (255 / ((centred * centred).mean() ** 0.5 + _FLAT))
    if method == "minmax":
        raised = image - image.min()
        return raised * (255 / (raised.max() + _FLAT))
    return image
