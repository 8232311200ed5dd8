"""What the benchmark times."""

from typing import Annotated

from uctk.settings.base import (
    Device,
    Passes,
    Positive,
    Settings,
)


class BenchSettings(Settings, frozen=True):
    device: Annotated[Device, "Where to measure. A GPU gets a sweep of batches and passes."] = "auto"
    passes: Annotated[Passes | None, "Dropout passes. Default: the model's own."] = None
    images: Annotated[str | None, "Images for the whole-folder runs. Default: simulated ones."] = None
    checkpoint: Annotated[str | None, "Weights for the baselines. Default: random ones."] = None
    baselines: Annotated[bool, "Also time the other ways, and the other precisions."] = True
    folder: Annotated[bool, "Also time whole folders, with masks and maps written."] = True
    seconds: Annotated[Positive | None, "Timing for each way. Default: 5 on a CPU, 1 on a GPU."] = None
    time_limit: Annotated[Positive, "Seconds after which a GPU sweep sets up nothing more."] = 180
