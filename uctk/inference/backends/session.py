"""What every backend is given, and what it gives back."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from uctk.core.int8_weights import unpack
from uctk.core.model_file import ModelFile
from uctk.core.records import Array, ModelOutputs
from uctk.core.spec import Region
from uctk.core.uncertainty import dropout_masks

OPSET = 18  # From 19 on, ONNX Runtime has moved some operators from CUDA to the CPU.
OUTPUTS = tuple(field.name for field in dataclasses.fields(ModelOutputs))
CORE_OUTPUTS = OUTPUTS[:4]
DETECTOR_OUTPUTS = ("probabilities", "boxes", "features")
MOVES = ("DepthToSpace", "Slice")
"""Operators that only move values, so that it does not matter on which side they are quantised."""
GPU_BATCH, GPU_STREAMS = 8, 2

Stream = Callable[[Array], dict[str, Array]]
"""Runs 1 to `batch` images, (n, C, h, w). Its results are the caller's to keep. One thread at a time."""


@dataclass(frozen=True)
class SessionConfig:
    """A model with its shapes fixed."""

    model: ModelFile
    draws: int
    """Dropout draws. Each gives one pass for each member and flip."""
    batch: int = 1
    outputs: tuple[str, ...] = CORE_OUTPUTS
    concurrent: bool = False
    """Favour throughput over the latency of one image."""
    threads: int | None = None
    """CPU threads. None: one for each core."""
    plain: bool = False
    """Drop nothing."""
    can_exit: Callable[[Array], bool] | None = None
    """Given the probabilities of a plain pass, says whether it is enough. Only OpenVINO asks."""
    region: Region | None = None
    """Allows all passes but the first to leave out what is not in doubt. Only OpenVINO does so."""

    @cached_property
    def dropout(self) -> Array | None:
        spec = self.model.spec
        if not spec.dropout_width:
            return None
        rate: Any = spec.dropout
        if layers := spec.dropout_layers:
            rate = np.repeat([layer.rate for layer in layers], [layer.width for layer in layers])
        return dropout_masks(0 if self.plain else rate, spec.dropout_width, self.draws, spec.seed)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"image": (self.batch, *self.model.spec.input_shape)}
        if self.dropout is not None:
            shapes["dropout"] = self.dropout.shape
        return shapes

    def feed(self, images: Array) -> dict[str, Array]:
        """The graph's inputs. A short batch is filled up with its last image."""
        if len(images) < self.batch:
            images = images[[min(index, len(images) - 1) for index in range(self.batch)]]
        return {"image": images} if self.dropout is None else {"image": images, "dropout": self.dropout}

    def blank(self) -> dict[str, Array]:
        """Inputs with black images, to make buffers from."""
        return self.feed(np.zeros(self.shapes["image"], self.model.spec.input_type))

    def graph(self) -> bytes:
        return bytes(unpack(self.pruned()).SerializeToString())

    def pruned(self) -> onnx.ModelProto:
        """A copy of the model without the work that leads only to outputs that are not wanted."""
        proto = copy.deepcopy(self.model.proto)
        needed = set(self.outputs)
        for index in reversed(range(len(proto.graph.node))):
            if needed.isdisjoint(proto.graph.node[index].output):
                del proto.graph.node[index]
            else:
                needed.update(proto.graph.node[index].input)
        outputs: dict[str, onnx.ValueInfoProto] = {o.name: o for o in self.model.proto.graph.output}
        del proto.graph.output[:]
        proto.graph.output.extend(outputs[name] for name in self.outputs)
        return proto


@dataclass
class Runtime:
    """A backend that is ready. Its streams can run at the same time."""

    backend: str
    device: str
    version: str
    streams: list[Stream]
