"""Runs an ONNX graph in PyTorch, node by node."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from uctk.core.errors import UctkError, first_line, some
from uctk.inference.backends.torch_ops import OPERATORS, SETTINGS_FROM


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return torch.tensor(numpy_helper.to_array(value))
    return value.decode() if isinstance(value, bytes) else value


@dataclass
class _Step:
    run: Callable[..., Any]
    arguments: list[Any]
    """Names of tensors that depend on the graph's inputs, and the values of those that do not."""
    outputs: list[str]
    frees: list[str]


class TorchGraph:
    """Its inputs keep the shapes of the examples, so all that follows from shapes and weights is worked out
    once. Later calls only launch kernels, which lets a CUDA graph capture them.
    """

    @torch.no_grad()
    def __init__(self, graph: onnx.GraphProto, examples: dict[str, Tensor], half: bool) -> None:
        """Without `half`, what the graph has in fp16 is computed in fp32, as the other CPU backends do."""
        if unknown := sorted({node.op_type for node in graph.node} - OPERATORS.keys()):
            raise UctkError(f"The torch backend does not have {some(unknown)}. Use another --backend.")
        self._device, self._half = next(iter(examples.values())).device, half
        self._outputs = [output.name for output in graph.output]
        self._fixed = {
            tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in graph.initializer
        }
        self._steps: list[_Step] = []
        last_reader = {name: index for index, node in enumerate(graph.node) for name in node.input}
        values, placed = dict(examples), dict[str, Tensor]()
        for index, node in enumerate(graph.node):
            if missing := [
                name for name in node.input if name and name not in values and name not in self._fixed
            ]:
                raise UctkError(
                    f"The model lacks its tensor {missing[0]}. Copy it again, or export it again."
                )
            finished = {name for name in node.input if name in values and last_reader[name] == index}
            try:
                self._add(node, values, placed, sorted(finished.difference(self._outputs)))
            except UctkError as error:
                raise UctkError(f"The torch backend cannot run this model: {first_line(error)}.") from error
        self._fixed.clear()

    def _place(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float16 and not self._half:
            tensor = tensor.float()
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        return tensor.to(self._device, memory_format=layout)

    def _add(
        self, node: onnx.NodeProto, values: dict[str, Tensor], placed: dict[str, Tensor], frees: list[str]
    ) -> None:
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        is_fixed = node.op_type == "Shape" or not any(name in values for name in node.input)
        if node.op_type == "Cast" and attributes["to"] == onnx.TensorProto.FLOAT16 and not self._half:
            attributes["to"] = onnx.TensorProto.FLOAT
        arguments: list[Any] = []
        for position, name in enumerate(node.input):
            if not name or name in values:
                arguments.append(name or None)
            elif position >= SETTINGS_FROM.get(node.op_type, len(node.input)):
                arguments.append(self._fixed[name].tolist())
            elif is_fixed:
                arguments.append(self._fixed[name])
            else:
                if name not in placed:
                    placed[name] = self._place(self._fixed[name])
                arguments.append(placed[name])
        step = _Step(partial(OPERATORS[node.op_type], **attributes), arguments, list(node.output), frees)
        _run(step, values)
        if is_fixed:
            self._fixed |= {name: values.pop(name) for name in node.output}
            step = _Step(tuple, [], [], frees)
        if step.outputs or frees:
            self._steps.append(step)

    @torch.no_grad()
    def __call__(self, **inputs: Tensor) -> dict[str, Tensor]:
        for step in self._steps:
            _run(step, inputs)
        return {name: inputs[name] for name in self._outputs}


def _run(step: _Step, values: dict[str, Tensor]) -> None:
    results = step.run(*(values[given] if isinstance(given, str) else given for given in step.arguments))
    values.update(zip(step.outputs, [results] if isinstance(results, Tensor) else results, strict=False))
    for name in step.frees:
        del values[name]
