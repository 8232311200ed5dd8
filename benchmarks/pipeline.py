"""A SIMULATION: all of `uctk score` beside a stand-in for a GPU of a given speed. No GPU is used.

python benchmarks/pipeline.py --model MODEL.onnx --speeds 40 2000

The stand-in runs one batch at a time, takes as long for a short batch as for a full one, and needs no core
meanwhile. It gives back copies of the model's real outputs, worked out beforehand on the CPU, so decoding,
batching, measuring and writing are all real. It says nothing about any real GPU's speed.
"""

import argparse
import os
import tempfile
import threading
import time
import zlib
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from PIL import Image

import uctk
from uctk.core.model_file import ModelFile
from uctk.core.parallel import cores
from uctk.core.records import Array
from uctk.data.simulate import phantom
from uctk.inference.arrays import as_frame
from uctk.inference.backends import choose, openvino
from uctk.inference.backends.session import GPU_STREAMS, Runtime, SessionConfig
from uctk.inference.model import Model
from uctk.inference.utilisation import HOST_STAGES, describe_utilisation
from uctk.settings import RuntimeSettings

DISTINCT_IMAGES = 24
SCREEN = (856, 606)


class StandIn:
    def __init__(self, images_per_second: float, model_inputs: list[Array], draws: int) -> None:
        """The speed is for so many draws. Fewer take less time, in proportion."""
        self._seconds_per_draw = 1 / (images_per_second * draws)
        self._model_inputs = model_inputs
        self._lock = threading.Lock()
        self.first_start = 0.0
        self.free_at = 0.0
        self.busy_seconds = 0.0
        self.images = 0
        self.slots = 0

    def _occupy(self, config: SessionConfig, images: int) -> None:
        seconds = self._seconds_per_draw * config.draws * config.batch
        with self._lock:
            start = max(time.perf_counter(), self.free_at)
            self.first_start = self.first_start or start
            self.free_at = done = start + seconds
            self.busy_seconds += seconds
            self.images += images
            self.slots += config.batch
        time.sleep(max(done - time.perf_counter(), 0))

    def open(self, config: SessionConfig, backend: str, device: str) -> Runtime:
        on_cpu = SessionConfig(config.model, config.draws, outputs=config.outputs, plain=config.plain)
        run = openvino.open_runtime(on_cpu).streams[0]
        known = {zlib.crc32(image.tobytes()): run(image[None]) for image in self._model_inputs}

        def stream(images: Array) -> dict[str, Array]:
            results = [known[zlib.crc32(image)] for image in images]
            self._occupy(config, len(images))
            return {name: np.concatenate([result[name] for result in results]) for name in config.outputs}

        return Runtime("stand-in", device, "", [stream] * GPU_STREAMS)


def write_screens(folder: Path, source: Path | None) -> list[Path]:
    """RGB PNGs of a screen's size, as Pillow saves them, from a folder's images or from phantoms."""
    folder.mkdir()
    if source:
        paths = sorted(source.glob("*.jpg"))
        paths = paths[:: max(len(paths) // DISTINCT_IMAGES, 1)][:DISTINCT_IMAGES]
        images = [np.asarray(Image.open(path)) for path in paths]
    else:
        images = [phantom(seed)[0] for seed in range(DISTINCT_IMAGES)]
    for index, image in enumerate(images):
        Image.fromarray(cv2.resize(image, SCREEN)).convert("RGB").save(folder / f"{index}.png")
    return sorted(folder.glob("*.png"))


def pillow_seconds(screens: list[Path]) -> float:
    """CPU time to decode one file to an array."""
    started = time.process_time()
    for path in screens * 4:
        np.asarray(Image.open(path))
    return (time.process_time() - started) / (4 * len(screens))


def simulate(arguments: argparse.Namespace, speed: float, screens: list[Path], scratch: Path) -> None:
    folder = scratch / "images"
    folder.mkdir(parents=True)
    for index in range(arguments.count):
        os.link(screens[index % len(screens)], folder / f"{index:05}.png")
    model = Model(ModelFile.read(arguments.model))
    model_inputs = [model.prepare(*as_frame(path, None, model.spec.channels))[0] for path in screens]
    device = StandIn(speed, model_inputs, model.draws)
    runtime = RuntimeSettings(backend="tensorrt", device="cuda", adaptive=arguments.adaptive)
    with (
        mock.patch.object(choose, "open_backend", device.open),
        mock.patch.object(choose, "check_against_cpu"),
    ):
        summary = uctk.score_folder(folder, scratch / "results", arguments.model, runtime=runtime)
    assert not summary.errors, summary.errors[0]
    seconds = summary.run["seconds"]
    useful = sum(seconds[stage] for stage in HOST_STAGES) / seconds["cores_available"]
    print(
        f"Stand-in of {speed:g} images/s: {arguments.count / seconds['frames']:.1f} images/s, "
        f"batches {device.images / device.slots:.1%} full, "
        f"device {device.busy_seconds / (device.free_at - device.first_start):.1%} busy, "
        f"cores {useful:.1%} busy in {', '.join(HOST_STAGES)}"
    )
    host = (seconds["cores_busy"] + seconds["summarise"]) / arguments.count
    decode = pillow_seconds(screens)
    print(
        f"  All CPU work: {host * 1000:.1f} ms an image, {host / decode:.2f}x Pillow's {decode * 1000:.1f} ms"
    )
    for line in describe_utilisation(seconds):
        print(f"  uctk says: {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="Default: the bundled one.")
    parser.add_argument("--images", type=Path, help="A folder of JPEG scans. Default: phantoms.")
    parser.add_argument("--speeds", type=float, nargs="+", default=[40, 2000], help="Images per second.")
    parser.add_argument("--count", type=int, default=1000, help="Files in the folder.")
    parser.add_argument("--adaptive", action="store_true")
    arguments = parser.parse_args()
    print(f"SIMULATION, with no GPU: {arguments.count} RGB PNGs of {SCREEN[0]}x{SCREEN[1]}, {cores()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        screens = write_screens(Path(scratch, "screens"), arguments.images)
        for index, speed in enumerate(arguments.speeds):
            simulate(arguments, speed, screens, Path(scratch, str(index)))


if __name__ == "__main__":
    main()
