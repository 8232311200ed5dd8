"""How a model runs."""

from typing import Annotated, Literal

from msgspec import Meta

from uctk.settings.base import (
    Device,
    Passes,
    Settings,
)

Backend = Literal["auto", "openvino", "onnxruntime", "tensorrt", "torch"]


class RuntimeSettings(Settings, frozen=True):
    passes: Annotated[Passes | None, "Dropout passes. Default: the model's own."] = None
    backend: Annotated[Backend, "Inference runtime."] = "auto"
    device: Annotated[Device, "Where the model runs."] = "auto"
    batch_size: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        "Images per call of the model. Default: 1 on a CPU, 8 on a GPU.",
    ] = None
    adaptive: Annotated[bool, "One pass for each image, and all only where they could change its status."] = (
        False
    )
