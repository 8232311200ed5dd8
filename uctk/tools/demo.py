"""The whole workflow on simulated images, with no data, network or torch."""

from pathlib import Path

from uctk.calibrate.run import calibrate_model
from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.parallel import Progress, ordered_map, silent
from uctk.core.pictures import write_image
from uctk.data.simulate import phantom
from uctk.score.folders import evaluate_folder
from uctk.score.run import Summary
from uctk.settings import GroupSettings, OutputSettings

_SHOWN = range(100, 140)
_CALIBRATION = range(1000, 1120)


def _simulate(folder: Path, seeds: range, progress: Progress) -> None:
    def write(seed: int) -> None:
        degraded = seed % 4 == 0
        image, mask = phantom(seed, degraded)
        name = f"{'degraded' if degraded else 'clean'}/case_{seed}"
        for path, pixels in ((folder / f"{name}.png", image), (folder / f"{name}_mask.png", mask * 255)):
            if not path.exists():
                write_image(path, pixels)

    for done, _ in enumerate(ordered_map(write, seeds), start=1):
        progress("simulating", done, len(seeds))


def run_demo(output: PathLike, progress: Progress = silent) -> Summary:
    """Calibrate the bundled model on one simulated set, then score and evaluate another."""
    root = Path(output)
    simulated = root / "simulated"
    if root.is_dir() and any(root.iterdir()) and not (simulated / ".demo").exists():
        raise UctkError(f"{root} is not empty. Give the demo a folder of its own.")
    simulated.mkdir(parents=True, exist_ok=True)
    (simulated / ".demo").touch()
    _simulate(simulated / "images", _SHOWN, progress)
    _simulate(simulated / "calibration", _CALIBRATION, progress)
    if not (simulated / "model.onnx").exists():
        patients = GroupSettings(one_per_patient=True)
        calibrate_model(
            simulated / "calibration", simulated / "model.onnx", groups=patients, progress=progress
        )
    return evaluate_folder(
        simulated / "images",
        root,
        simulated / "model.onnx",
        outputs=OutputSettings(overwrite=True),
        progress=progress,
    )
