"""Whether `--match` finds six common pipelines from 20 images, and how long its search takes.

python benchmarks/match.py CHECKPOINT ENCODER IMAGES

CHECKPOINT is a three-channel smp U-Net with one logit. The masks are made here by plain PyTorch and OpenCV.
Every third image is tinted, as some scanners do.
"""

import sys
import tempfile
import time
from pathlib import Path

import uctk  # noqa: F401 (turns telemetry off)

# isort: split
import cv2
import numpy as np
import torch

from uctk.export.match import match
from uctk.export.preprocessing import as_options
from uctk.export.sources.opening import open_sources
from uctk.settings import ExportSettings

SIZE = (256, 256)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def grey(image):
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def area(image):
    return cv2.resize(image, SIZE, interpolation=cv2.INTER_AREA)


def imagenet(image):
    return (np.atleast_3d(image) / 255 - MEAN) / STD


def zscore(image):
    return np.dstack([(image - image.mean()) / image.std()] * 3)


def margins(shape):
    return [((max(shape) - side) // 2, (max(shape) - side + 1) // 2) for side in shape]


PIPELINES = {
    "area": lambda x: imagenet(area(grey(x))),
    "bilinear": lambda x: imagenet(cv2.resize(grey(x), SIZE)),
    "z-score": lambda x: zscore(area(grey(x))),
    "padding": lambda x: imagenet(area(np.pad(grey(x), margins(x.shape[:2])))),
    "CLAHE": lambda x: imagenet(area(cv2.createCLAHE(2.0, (8, 8)).apply(grey(x)))),
    "RGB": lambda x: imagenet(area(x)),
}


@torch.no_grad()
def users_mask(network, name, image):
    x = torch.tensor(PIPELINES[name](image), dtype=torch.float32).permute(2, 0, 1)[None]
    probability = network(x).sigmoid()[0, 0].numpy()
    height, width = image.shape[:2]
    if name != "padding":
        return cv2.resize(probability, (width, height)) > 0.5
    (top, _), (left, _) = margins((height, width))
    return cv2.resize(probability, (max(height, width),) * 2)[top : top + height, left : left + width] > 0.5


def main(checkpoint, encoder, folder):
    ((source, _),) = open_sources(checkpoint, ExportSettings("unet", encoder))
    files = sorted(
        path
        for path in Path(folder).rglob("*.[jp][pn]g")
        if not any(word in path.stem for word in ("mask", "tumor", "other"))
    )
    images = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in files[:: len(files) // 20][:20]]
    images[::3] = [(image * (1.0, 0.95, 0.85)).astype(np.uint8) for image in images[::3]]
    for name in PIPELINES:
        with tempfile.TemporaryDirectory() as scratch:
            for kind in ("images", "masks"):
                Path(scratch, kind).mkdir()
            for index, image in enumerate(images):
                cv2.imwrite(f"{scratch}/images/{index}.png", image[..., ::-1])
                cv2.imwrite(
                    f"{scratch}/masks/{index}.png", users_mask(source.module, name, image) * np.uint8(255)
                )
            start, cpu = time.perf_counter(), time.process_time()
            best, figures = match(
                source, ExportSettings(images=f"{scratch}/images", match=f"{scratch}/masks")
            )
            seconds = f"{time.perf_counter() - start:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
            print(
                f"{name}: Dice {figures['mean_dice']:.4f} in {seconds}: {as_options(best) or 'the defaults'}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
