"""Where one core's time goes in a model, beside the most that the core can do.

python benchmarks/layers.py MODEL.onnx
"""

import math
import sys
from collections import Counter

import numpy as np

from uctk.core.model_file import ModelFile
from uctk.inference.backends import openvino as backend
from uctk.inference.backends.session import SessionConfig

ov, ops = backend.ov, backend.ops
ROUNDS = 20
OPTIONS = backend.options
backend.options = lambda config, streams: OPTIONS(config, streams) | {"PERF_COUNT": True}


def profile(compiled, inputs):
    """For each kind of layer, the milliseconds and multiply-adds of one call."""
    request, seconds, work = compiled.create_infer_request(), Counter(), Counter()
    for _ in range(ROUNDS):
        request.infer(inputs)
    layers = {node.get_friendly_name(): node for node in compiled.get_runtime_model().get_ordered_ops()}
    for timed in request.profiling_info:
        kind = "the rest"
        if "Convolution" in timed.node_type and (node := layers.get(timed.node_name)):
            precision = "int8" if timed.exec_type.endswith("I8") else "fp32"
            kind = f"{precision} {'depthwise' if 'Group' in timed.node_type else 'dense'}"
            work[kind] += math.prod(node.get_output_shape(0)) * math.prod(list(node.input(1).get_shape())[1:])
        seconds[kind] += timed.real_time.total_seconds()
    return {kind: (1000 * own, work[kind]) for kind, own in seconds.items()}


def peak(config, precision):
    """Multiply-adds a millisecond in the convolution that suits the core best: wide, and in its cache."""
    x = image = ops.parameter([1, 256, 34, 34], np.float32)
    weights = ops.constant(np.random.default_rng(0).uniform(-1, 1, (256, 256, 3, 3)).astype(np.float32))
    if precision == "int8":
        x = ops.fake_quantize(x, *map(np.float32, (0, 1, 0, 1)), 256)
        weights = ops.fake_quantize(weights, *map(np.float32, (-1, 1, -1, 1)), 255)
    model = ov.Model([ops.convolution(x, weights, [1, 1], [0, 0], [0, 0], [1, 1])], [image])
    compiled = ov.Core().compile_model(model, "CPU", backend.options(config, 1))
    found = (profile(compiled, [np.ones(image.shape, np.float32)])[f"{precision} dense"] for _ in range(5))
    return max(work / time for time, work in found)


def main(path):
    file = ModelFile.read(path)
    for passes in (file.spec.draws, 1):
        config = SessionConfig(file, passes, threads=1)
        peaks = {precision: peak(config, precision) for precision in ("fp32", "int8")}
        print(f"{passes} pass(es). Peak GMAC/s:", {name: round(rate / 1e6) for name, rate in peaks.items()})
        for kind, (time, work) in sorted(profile(backend.compile_graph(config, 1), config.blank()).items()):
            share = f", {work / 1e9:.2f} GMAC, {work / time / peaks[kind[:4]]:.0%} of peak" if work else ""
            print(f"  {kind}: {time:.1f} ms{share}")


if __name__ == "__main__":
    main(sys.argv[1])
