"""Model-only speed of common networks beside their baselines: fp32, 256x256, ten passes, random weights.

python benchmarks/networks.py [NAME ...]          the networks whose names contain these words
python benchmarks/networks.py A.onnx B.onnx ...   uctk models, side by side

Dropout is on the deepest map. Each network's methods take turns in one process.
"""

import logging
import sys

import uctk  # noqa: F401 (turns telemetry off)

# isort: split
import segmentation_models_pytorch as smp
import torch

from uctk.core.model_file import ModelFile
from uctk.core.parallel import silent
from uctk.data.simulate import probe_inputs
from uctk.export.exporter import exact_model, prepare
from uctk.inference.backends.choose import open_backend
from uctk.inference.backends.session import SessionConfig
from uctk.settings import ExportSettings
from uctk.tools.bench.baselines import Baselines
from uctk.tools.bench.timing import Entry, interleave

SETTINGS = ExportSettings(dropout=0.3, passes=10)
BASELINES = ("PyTorch loop", "tiled ONNX, onnxruntime", "tiled ONNX, openvino")


def basic_unet():
    from monai.networks.nets import BasicUNet

    return BasicUNet(spatial_dims=2)


def nnunet():
    """As nnU-Net plans it for 256x256."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    widths, strides = (32, 64, 128, 256, 512, 512, 512), (1, 2, 2, 2, 2, 2, 2)
    layers = {
        "norm_op": torch.nn.InstanceNorm2d,
        "norm_op_kwargs": {"affine": True},
        "nonlin": torch.nn.LeakyReLU,
    }
    return PlainConvUNet(
        1, 7, widths, torch.nn.Conv2d, 3, strides, 2, 2, 2, True, nonlin_kwargs={"inplace": True}, **layers
    )


NETWORKS = {
    "U-Net": lambda: smp.Unet("resnet34", encoder_weights=None),
    "U-Net++": lambda: smp.UnetPlusPlus("resnet34", encoder_weights=None),
    "MAnet": lambda: smp.MAnet("resnet34", encoder_weights=None),
    "FPN": lambda: smp.FPN("resnet34", encoder_weights=None),
    "DeepLabV3+": lambda: smp.DeepLabV3Plus("resnet34", encoder_weights=None),
    "MONAI BasicUNet": basic_unet,
    "nnU-Net PlainConvUNet": nnunet,
}


def entry(name, method, spec):
    images = probe_inputs(4, spec)
    return Entry(name, 1, spec.passes, lambda count: method(images[count % 4][None]))


def uctk_entry(name, model):
    stream = open_backend(SessionConfig(model, model.spec.draws), "openvino", "cpu").streams[0]
    return entry(name, stream, model.spec)


def time_network(name):
    torch.manual_seed(0)
    members = prepare(NETWORKS[name](), SETTINGS)
    model = exact_model(members, SETTINGS)
    methods = dict(Baselines(model.spec, members).methods(SessionConfig(model, model.spec.draws), "cpu"))
    entries = [*(entry(key, methods[key](), model.spec) for key in BASELINES), uctk_entry("uctk", model)]
    interleave(entries, 1.5, silent, rounds=3, warm_up_calls=1)
    loop, *tiled, fast = (timed.result()["p50_ms"] for timed in entries)
    times = " | ".join(f"{time:.0f}" for time in (loop, *tiled, fast))
    print(f"| {name} | {times} | {loop / fast:.1f} | {min(tiled) / fast:.1f} |", flush=True)


def main(arguments):
    logging.disable(logging.WARNING)
    if arguments and all(argument.endswith(".onnx") for argument in arguments):
        entries = [uctk_entry(path, ModelFile.read(path)) for path in arguments]
        interleave(entries, 3, silent, rounds=10)
        for timed in entries:
            print(f"{timed.name}: {timed.result()['p50_ms']:.1f} ms")
        return
    print(f"| Network, p50 ms | {' | '.join(BASELINES)} | uctk | Against the loop | Against tiled |")
    for name in NETWORKS:
        if not arguments or any(word in name for word in arguments):
            time_network(name)


if __name__ == "__main__":
    main(sys.argv[1:])
