"""How a model runs."""

from typing import Annotated, Literal

from msgspec import Meta

from uctk.core.errors import UctkError
from uctk.settings.base import (
    Device,
    Passes,
    Settings,
)

Backend = Literal["auto", "openvino", "onnxruntime", "tensorrt", "torch"]


class RuntimeSettings(Settings, frozen=True):
    heading = "Running the model"

    passes: Annotated[
        Passes | None, "Passes in all, members and flips included. Default: the model's own."
    ] = None
    backend: Annotated[Backend, "Inference runtime."] = "auto"
    device: Annotated[Device, "Where the model runs."] = "auto"
    batch_size: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        "Images per call of the model. Default: 1 on a CPU, 8 on a GPU.",
    ] = None
    adaptive: Annotated[bool, "One pass for each image, and all only where they could change its status."] = (
        False
    )
    views: Annotated[bool, "Also see each image zoomed and mirrored, and in two more ways if in doubt."] = (
        False
    )
    dense: Annotated[bool, "Run all passes on the whole image, and not only on its doubtful part."] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adaptive and self.views:
            raise UctkError("Give either adaptive or views. The views already stop early where they can.")
