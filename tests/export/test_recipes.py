"""The deployment recipes under export/."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import uctk
from tests.support import ROOT
from uctk.core.model_file import BUNDLED


@pytest.mark.parametrize("which", ["model", "multiclass", "ensemble"])
def test_the_plain_example_gives_uctks_result(request, which, phantoms, tmp_path):
    model, image = request.getfixturevalue(which), phantoms / "p1.png"
    command = [sys.executable, ROOT / "export/plain_onnxruntime.py", model, image, tmp_path / "mask.png"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    expected = uctk.load(model, device="cpu").predict(image)
    assert (np.asarray(Image.open(tmp_path / "mask.png")) != expected.mask).mean() < 1e-3
    assert float(printed.split()[1]) == pytest.approx(expected.image_entropy, abs=1e-4)


def test_the_triton_configuration_matches_the_graph():
    graph, types = onnx.load(BUNDLED).graph, {onnx.TensorProto.UINT8: "UINT8", onnx.TensorProto.FLOAT: "FP32"}
    tensors = {t.name: t.type.tensor_type for t in (*graph.input, *graph.output)}
    listed = re.findall(
        r'"(\w+)", data_type: TYPE_(\w+), dims: \[(.*?)\]',
        (ROOT / "export/triton/uctk/config.pbtxt").read_text(),
    )
    assert [name for name, *_ in listed] == list(tensors)[:6]
    for name, kind, dims in listed:
        shape = ", ".join(str(axis.dim_value or -1) for axis in tensors[name].shape.dim)
        assert (kind, dims) == (types[tensors[name].elem_type], shape)
