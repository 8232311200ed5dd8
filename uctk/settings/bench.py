"""What the benchmark times."""

from typing import Annotated

from uctk.settings.base import (
    Device,
    Passes,
    Positive,
    Settings,
)
from uctk.settings.export import Network, Trust


class BenchSettings(Settings, frozen=True):
    heading = "What is timed"

    device: Annotated[Device, "Where to measure. A GPU gets a sweep of batches and passes."] = "auto"
    passes: Annotated[Passes | None, "Passes in all. Default: the model's own."] = None
    images: Annotated[str | None, "Images for the whole-folder runs. Default: simulated ones."] = None
    checkpoint: Annotated[str | None, "The model's source, for the baselines. An smp model needs none."] = (
        None
    )
    network: Network = None
    trust: Trust = False
    baselines: Annotated[bool, "Also time the other methods, and the other precisions."] = True
    folder: Annotated[bool, "Also time whole folders, with masks and maps written."] = True
    seconds: Annotated[Positive | None, "Timing for each method. Default: 5 on a CPU, 1 on a GPU."] = None
    time_limit: Annotated[Positive, "Seconds after which a GPU sweep sets up nothing more."] = 180
