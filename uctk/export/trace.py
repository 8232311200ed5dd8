"""From the torch module to an ONNX graph."""

import copy
import logging
import warnings

import onnx
import onnx_ir
import torch
from onnx_ir.passes import common
from onnxscript import optimizer

from uctk.core.errors import UctkError, first_line
from uctk.core.spec import Spec
from uctk.inference.backends.session import OPSET, OUTPUTS
from uctk.nn.graph import PooledGraph


def _simplify(model: onnx_ir.Model) -> None:
    """The exporter's own optimiser renames and merges weights, which the torch backend finds by name."""
    weights = set(model.graph.initializers.values())

    def keeps_weights(node: onnx_ir.Node) -> bool | None:
        return False if weights.intersection(node.inputs) else None

    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=keeps_weights)
    common.RemoveUnusedNodesPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # Stack traces hold the paths of this computer.
    common.NameFixPass()(model)


def trace(graph: PooledGraph, spec: Spec) -> onnx.ModelProto:
    """The graph in fp32, or with its networks in fp16. The pooling is always fp32."""
    if spec.precision == "fp16":
        graph = copy.deepcopy(graph).half()
    inputs = {"image": torch.zeros(2, spec.channels, *spec.size, dtype=torch.uint8)}
    axes = {"image": {0: "images"}}
    if spec.dropout_width:
        inputs["dropout"], axes["dropout"] = torch.ones(3, spec.dropout_width), {0: "passes"}
    return to_onnx(graph, inputs, axes, OUTPUTS)


def to_onnx(
    graph: torch.nn.Module,
    inputs: dict[str, torch.Tensor],
    axes: dict[str, dict[int, str]],
    outputs: tuple[str, ...],
) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                opset_version=OPSET,
                dynamic_shapes=axes,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UctkError(
            f"torch cannot export this network: {first_line(error.__cause__ or error)}"
        ) from error
    assert program is not None
    _simplify(program.model)
    return program.model_proto
