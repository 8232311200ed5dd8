"""Whole commands on inputs at the edges of what users have, each in a fresh process.

    python benchmarks/corners.py DATA [NAME ...]

DATA holds breast/, promise12/ and formats/. Only the runs whose names contain a NAME are made.
"""

import functools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from scale import run

import uctk
from uctk.core.pictures import write_image
from uctk.data.annotations.read import FORMATS
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.write import write_labels
from uctk.data.shapes import Shape, ellipse
from uctk.data.simulate import phantom
from uctk.settings import ExportSettings

IMAGES = 10_000
SHAPES = 5


def frames_4k(root):
    for seed in range(40):
        write_image(root / "4k" / f"{seed}.jpg", cv2.resize(phantom(seed)[0], (3840, 2160)))
    return root / "4k"


def network(root, size, classes, members):
    """Random weights. Their masks are ragged, which is the slow case for all that follows the model."""
    import segmentation_models_pytorch as smp

    for member in range(members):
        made = smp.Unet("resnet18", encoder_weights=None, in_channels=1, classes=classes)
        made.save_pretrained(root / f"member-{member}")
    folders = [root / f"member-{member}" for member in range(members)]
    return uctk.export_model(
        folders, root / "model.onnx", ExportSettings(size=(size,), passes=2 * members)
    ).path


@functools.cache
def annotations(root):
    rng = np.random.default_rng(0)

    def shape():
        corner = rng.uniform(0, 200, 2)
        return Shape.of_polygons("nodule", [ellipse((*corner, *(corner + rng.uniform(20, 100, 2))))])

    images = [Labelled(f"{i}.png", 400, 300, tuple(shape() for _ in range(SHAPES))) for i in range(IMAGES)]
    write_image(root / "black.png", np.zeros((300, 400), np.uint8))
    write_labels(Labels(["nodule"], images), root / "shapes", "coco")
    for image in images:
        (root / "shapes" / image.name).hardlink_to(root / "black.png")
    return root / "shapes"


def runs(data, root):
    """Each run's name, and what makes its command."""
    breast, first = data / "breast", min((data / "breast").glob("case0*[0-9].jpg"))
    yield "one image, the first time", lambda: ["score", first]
    yield "one image", lambda: ["score", first]
    yield "BrEaST", lambda: ["score", breast]
    yield "BrEaST, adaptive", lambda: ["score", breast, "--adaptive"]
    yield "BrEaST, 60 passes", lambda: ["score", breast, "--passes", 60]
    yield "BrEaST, evaluate", lambda: ["evaluate", breast]
    yield "40 frames of 4K", lambda: ["score", frames_4k(root)]
    yield "video", lambda: ["score", data / "formats/video"]
    yield "DICOM and cine", lambda: ["score", data / "formats/dicom"]
    yield "PROMISE12", lambda: ["score", data / "promise12"]
    few = root / "few.csv"
    few.write_text("\n".join(["path", *(path.name for path in sorted(breast.glob("case???.jpg"))[:32])]))
    for name, shape in {"512x512, 8 classes": (512, 8, 1), "ensemble of 3": (256, 1, 3)}.items():
        yield name, lambda s=shape: ["score", breast, "--files", few, "--model", network(root, *s)]
    for kind in FORMATS:
        yield f"convert to {kind}", lambda k=kind: ["convert", annotations(root), "--to", k]
        yield f"convert from {kind}", lambda: ["convert", root / "last", "--to", "coco", "--no-copy-images"]


def main(data, *wanted):
    with tempfile.TemporaryDirectory() as scratch:
        root, os.environ["UCTK_CACHE"] = Path(scratch), f"{scratch}/cache"
        for name, command in runs(Path(data), root):
            if any(part in name for part in wanted or [""]):
                seconds, _ = run(name, *command(), "-o", root / "out")
                print(f"{name}: {seconds:.2f} s", flush=True)
                if (record := root / "out/run.json").exists():
                    described = json.loads(record.read_bytes())
                    stages = ", ".join(f"{stage} {s:.1f}" for stage, s in described["seconds"].items())
                    print(f"  {sum(described['counts'].values())} rows; {stages}", flush=True)
                shutil.rmtree(root / "last", ignore_errors=True)
                (root / "out").rename(root / "last")


if __name__ == "__main__":
    main(*sys.argv[1:])
