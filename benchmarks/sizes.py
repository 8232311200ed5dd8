"""How often the calibrated range holds the true head circumference, on HC18.

    python benchmarks/sizes.py HC18 RUNS

HC18 holds NNN_HC.jpg or .png beside filled NNN_HC_Annotation.png masks. A third of the cases train a small
model. The others are halved at random, ten times, into those that calibrate it and those that are tested.
"""

import argparse
import csv
import logging
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy.special import ellipe

import uctk
from uctk.data.tables import write_table
from uctk.settings import GroupSettings, InputSettings, OutputSettings, TrainSettings

GROUPS = GroupSettings(group_pattern=r"^(\d+)_")
RECIPE = TrainSettings(
    encoder="tu-mobilenetv3_small_100",
    decoder_channels=(64, 32, 16, 16, 8),
    size=(96, 128),
    learning_rate=2e-3,
    classes=("head",),
    validation=0.1,
)
SPLITS = 10


def true_circumference(image: Path) -> float:
    """HC18's annotations are ellipses, so this needs none of uctk's measuring."""
    mask = np.asarray(Image.open(image.with_name(f"{image.stem}_Annotation.png")).convert("L")) > 127
    moments = cv2.moments(mask.view(np.uint8))
    covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
    b, a = 2 * np.sqrt(np.linalg.eigvalsh(covariance / moments["m00"]))
    return float(4 * a * ellipe(1 - (b / a) ** 2))


def only(data: Path, cases: np.ndarray, table: Path) -> InputSettings:
    images = (path for case in cases for path in data.glob(f"{case}_*HC.*"))
    write_table(table, ["path"], ({"path": path.name} for path in images))
    return InputSettings(files=str(table))


def test(data: Path, out: Path) -> tuple[float, float, float]:
    """The coverage, the median half-width and the median error, each as a share. An empty mask is a miss."""
    with (out / "segments.csv").open() as file:
        by_area = sorted(csv.DictReader(file), key=lambda row: int(row["area_px"]))
    largest = {row["path"]: row for row in by_area}
    true = np.array([true_circumference(data / path) for path in largest])
    low, value, high = (
        np.array([float(row[f"perimeter_px{end}"]) for row in largest.values()])
        for end in ("_low", "", "_high")
    )
    images = len(list((out / "masks").iterdir()))
    covered = np.count_nonzero((low <= true) & (true <= high))
    return covered / images, np.median((high - low) / 2 / value), np.median(np.abs(value / true - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    options = parser.parse_args()
    data, runs = options.data, options.runs
    runs.mkdir(parents=True, exist_ok=True)
    logging.getLogger("uctk").setLevel(logging.ERROR)
    rng = np.random.default_rng(0)
    cases = rng.permutation(sorted({path.name.split("_")[0] for path in data.glob("*HC.*")}))
    training, others = np.split(cases, [len(cases) // 3])
    uctk.train_model(
        data, runs / "run", RECIPE, inputs=only(data, training, runs / "train.csv"), groups=GROUPS
    )
    results = []
    for split in range(SPLITS):
        calibrating, tested = np.array_split(rng.permutation(others), 2)
        model = runs / f"{split}.onnx"
        inputs = only(data, calibrating, runs / f"calibrate-{split}.csv")
        uctk.calibrate_model(data, model, runs / "run/model.onnx", inputs=inputs, groups=GROUPS)
        inputs = only(data, tested, runs / f"test-{split}.csv")
        outputs = OutputSettings(report=False, overwrite=True)
        results.append(
            test(
                data, uctk.score_folder(data, runs / str(split), model, inputs=inputs, outputs=outputs).output
            )
        )
        print("coverage {:.1%}, half-width {:.1%}, error {:.1%}".format(*results[-1]), flush=True)
    print("mean: coverage {:.1%}, half-width {:.1%}, error {:.1%}".format(*np.mean(results, 0)))


if __name__ == "__main__":
    main()
