"""A scan with its outlines and its doubt drawn on it, in the review page's colours."""

import cv2
import numpy as np
from PIL import Image

from uctk.core.records import Array, UInt8Array

_OUTLINES = ((38, 178, 255), (255, 217, 51), (77, 242, 140), (178, 153, 255), (255, 115, 64))
_TRUE_OUTLINE = (255, 102, 217)
_DOUBT = np.array([242, 170, 0], np.float32)
_MOST_OPACITY = 0.5
_PIXELS_PER_LINE_WIDTH = 300


def _edge(mask: Array) -> Array:
    width = max(round(max(mask.shape) / _PIXELS_PER_LINE_WIDTH), 1)
    inner = cv2.erode(mask.view(np.uint8), np.ones((3, 3), np.uint8), iterations=width, borderValue=(0,))
    return np.asarray(mask > inner)


def draw_overlay(
    pixels: UInt8Array, mask: UInt8Array, entropy_levels: UInt8Array | None, truth: UInt8Array | None
) -> Image.Image:
    """`pixels` is grey or RGB. Of any other number of channels, the first is shown."""
    planes = np.atleast_3d(pixels)
    picture = np.empty((*mask.shape, 3), np.uint8)
    picture[:] = planes if planes.shape[2] == 3 else planes[..., :1]
    if entropy_levels is not None:
        opacity = entropy_levels[..., None] * np.float32(_MOST_OPACITY / 255)
        picture[:] = np.rint(picture + opacity * (_DOUBT - picture))
    if truth is not None:
        for label in np.unique(truth[truth > 0]):
            picture[_edge(truth == label)] = _TRUE_OUTLINE
    for label in np.unique(mask[mask > 0]).tolist():
        picture[_edge(mask == label)] = _OUTLINES[(label - 1) % len(_OUTLINES)]
    return Image.fromarray(picture)
