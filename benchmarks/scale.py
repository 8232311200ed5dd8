"""Time and peak memory of `uctk score` as the number of inputs grows, each in a fresh process.

python benchmarks/scale.py MODEL.onnx --images 500 5000 --frames 200 2000
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2

from uctk.core.parallel import Timer
from uctk.core.pictures import write_image
from uctk.data.simulate import phantom


def run(label: str, *arguments: object) -> tuple[float, float]:
    """Seconds, and peak megabytes, which are at least those of this process."""
    command = [sys.executable, "-m", "uctk", *map(str, arguments)]
    timer = Timer()
    with timer("wall"):
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{label} failed")
    return timer.seconds["wall"], usage.ru_maxrss / 1024


def score(label: str, source: Path, model: Path) -> None:
    seconds, peak = run(label, "score", source, "--model", model, "-o", f"{source}-out")
    print(f"{label}: {seconds:.1f} s, peak {peak:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--images", type=int, nargs="*", default=[])
    parser.add_argument("--frames", type=int, nargs="*", default=[])
    parser.add_argument("--shrink", type=int, default=1, help="Divide the images' sides by this.")
    arguments = parser.parse_args()
    images = [
        phantom(seed, seed % 4 == 0)[0][:: arguments.shrink, :: arguments.shrink].copy() for seed in range(50)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for index, image in enumerate(images):
            write_image(root / f"{index}.jpg", image)
        for count in arguments.images:
            for index in range(count):
                path = root / f"images-{count}/study_{index // 100}/image_{index}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.hardlink_to(root / f"{index % len(images)}.jpg")
            for step in ("", ", resumed"):
                score(f"{count} images{step}", root / f"images-{count}", arguments.model)
        for count in arguments.frames:
            path = root / f"{count}.avi"
            writer = cv2.VideoWriter(
                str(path), cv2.VideoWriter.fourcc(*"MJPG"), 25, images[0].shape[::-1], False
            )
            for index in range(count):
                writer.write(images[index % len(images)])
            writer.release()
            score(f"{count} frames", path, arguments.model)


if __name__ == "__main__":
    main()
