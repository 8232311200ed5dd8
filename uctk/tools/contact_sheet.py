"""A picture of what each augmentation does."""

from pathlib import Path

import cv2
import numpy as np

from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.output_file import check_output, output_file
from uctk.core.pictures import write_image
from uctk.core.records import Array
from uctk.data.augment import ARTEFACTS, EFFECTS, WARPS
from uctk.data.datasets.sample import sample_frames
from uctk.data.simulate import probe_images

_IMAGES = 2
_SIZE = (192, 192)


def _rows(image: Array, rng: np.random.Generator) -> list[Array]:
    shown = {"original": image}
    middle = np.pad(np.ones((64, 64), np.uint8), 64)  # It stands in for a mask.
    shown |= {warp.__name__: warp(image, middle, rng)[0] for group in WARPS.values() for warp in group}
    shown |= {
        effect.__name__: effect(image, rng) for group in (*EFFECTS.values(), *ARTEFACTS) for effect in group
    }
    tiles = [np.pad(tile[..., 0], ((24, 2), (2, 2))) for tile in shown.values()]
    for name, tile in zip(shown, tiles, strict=True):
        cv2.putText(tile, name.replace("_", " "), (4, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255,))
    if len(tiles) % 2:
        tiles.append(np.zeros_like(tiles[0]))
    return [np.hstack(tiles[: len(tiles) // 2]), np.hstack(tiles[len(tiles) // 2 :])]


def draw_contact_sheet(source: PathLike | None, output: PathLike, seed: int = 0) -> None:
    """Each augmentation alone, on two images from `source`, or on simulated ones."""
    path = Path(output)
    if source and path.exists() and path.resolve().is_relative_to(Path(source).resolve()):
        raise UctkError(f"The output {output} is also an input. Choose another name.")
    check_output(path, ".png", "augmentations")
    if source:
        images = sample_frames(source, _IMAGES, 1, _SIZE, seed=seed)
    else:
        images = probe_images(_IMAGES, 1, _SIZE)
    rng = np.random.default_rng(seed)
    rows = [row for image in images for row in _rows(image[0][..., None], rng)]
    with output_file(path, "augmentations"):
        write_image(path, np.vstack(rows))
