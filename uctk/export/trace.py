"""From a torch module to an ONNX graph."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common

from uctk.core.errors import UctkError, first_line
from uctk.export.graph.simplify import fold_constants
from uctk.inference.backends.session import OPSET


def trace(module: torch.nn.Module, inputs: Sequence[torch.Tensor], **options: Any) -> ir.Model:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module, tuple(inputs), opset_version=OPSET, optimize=False, verbose=False, **options
            )
    except torch.onnx.OnnxExporterError as error:
        raise UctkError(
            f"torch cannot export this network: {first_line(error.__cause__ or error)}. "
            "Score its saved outputs with --predictions"
        ) from error
    assert program is not None
    common.ClearMetadataAndDocStringPass()(program.model)  # Stack traces hold the paths of this computer.
    return program.model


def to_onnx(
    graph: torch.nn.Module,
    inputs: dict[str, torch.Tensor],
    axes: dict[str, dict[int, str]],
    outputs: tuple[str, ...],
) -> onnx.ModelProto:
    """A graph that is used as it is, with some axes of its inputs left free."""
    model = trace(
        graph.eval(),
        list(inputs.values()),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=axes,
    )
    fold_constants(model)
    common.NameFixPass()(model)
    return ir.to_proto(model)
