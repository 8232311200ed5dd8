"""How passes on the doubtful part alone compare with passes on the whole image, on one core.

python benchmarks/region.py MODEL.onnx FOLDER...

Export the model with `--images`, and compare on other folders than that one.
"""

import itertools
import sys
import time

import numpy as np

from uctk.core.model_file import ModelFile
from uctk.data.datasets.discover import discover
from uctk.data.readers.scans import open_scan
from uctk.inference.model import Model
from uctk.settings import InputSettings, RuntimeSettings

SCORES = ("mutual_information", "image_entropy", "segment_entropy", "soft_dice", "pairwise_dice")


def timed(model, frame, geometry):
    prepared = model.prepare(frame, geometry)
    start = time.process_time()
    prediction = model.infer(*prepared)
    return prediction, time.process_time() - start


def compare(region, dense, folder):
    rows = []
    for item in discover(folder, InputSettings()).items:
        scan = open_scan(item)
        frame = next(iter(scan.frames(1))).load()
        (ours, our_seconds), (full, full_seconds) = (timed(m, frame, scan.geometry) for m in (region, dense))
        area = np.count_nonzero(ours.mask) + np.count_nonzero(full.mask)
        agreed = np.count_nonzero((ours.mask == full.mask) & (full.mask > 0))
        row = {
            "same status": ours.status == full.status,
            "mask Dice": 2 * agreed / area if area else 1,
            "largest change in probability": np.abs(ours.probabilities - full.probabilities).max(),
            "ms": 1000 * our_seconds,
            "dense ms": 1000 * full_seconds,
        }
        for name in SCORES:
            if getattr(ours, name) is not None and getattr(full, name):
                row[f"relative error of {name}"] = abs(getattr(ours, name) / getattr(full, name) - 1)
        rows.append(row)
    print(f"{folder}: {len(rows)} images. Mean, least and most:")
    for name in dict.fromkeys(itertools.chain(*rows)):
        values = np.array([row[name] for row in rows if name in row], float)
        print(f"  {name}: {values.mean():.5f}, {values.min():.5f}, {values.max():.5f}", flush=True)


def main(path, *folders):
    file = ModelFile.read(path)
    if file.spec.region is None:
        sys.exit(f"{path} runs all passes on the whole image.")
    print(file.spec.region)
    models = [Model(file, RuntimeSettings(device="cpu", dense=dense), threads=1) for dense in (False, True)]
    for model in models:
        model.start()
    for folder in folders:
        compare(*models, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
