"""Small networks as users write them."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    """Two levels: one upsampled by a transposed convolution, and one by repeating pixels."""

    def __init__(self, channels=1, classes=1, dropout=0.0, ending="logits"):
        super().__init__()
        self.first, self.second, self.bottom = block(channels, 8), block(8, 8), block(8, 16)
        self.drop = nn.Dropout2d(dropout)
        self.up = nn.ConvTranspose2d(16, 8, 2, 2)
        self.merge, self.last = block(16, 8), block(16, 8)
        self.head = nn.Conv2d(8, classes, 3, padding=1)
        self.rate, self.ending = dropout, ending

    def forward(self, x):
        first = self.first(x)
        second = self.second(functional.max_pool2d(first, 2))
        bottom = self.drop(self.bottom(functional.max_pool2d(second, 2)))
        merged = self.merge(torch.cat([second, self.up(bottom)], 1))
        merged = functional.dropout(merged, self.rate / 2, self.training)
        logits = 4 * self.head(
            self.last(torch.cat([functional.interpolate(merged, scale_factor=2.0), first], 1))
        )
        return logits if self.ending == "logits" else self.end(logits, bottom)

    @torch.jit.unused
    def end(self, logits, bottom) -> torch.Tensor:
        return {
            "tuple": lambda: (bottom.mean((2, 3)), logits[..., ::2, ::2], logits),
            "dict": lambda: {"aux": -logits, "out": logits},
            "sigmoid": logits.sigmoid,
            "softmax": lambda: logits.softmax(1),
            "log-softmax": lambda: logits.log_softmax(1),
            "half-size": lambda: functional.avg_pool2d(logits, 2),
            "squeezed": lambda: logits[:, 0],
            "channels-last": lambda: logits.permute(0, 2, 3, 1),
            "labels": lambda: logits.argmax(1),
            "sorted": lambda: logits.cumsum(3),
        }[self.ending]()


def settled(model, channels=1, size=32):
    """With BatchNorm statistics of its own, so that folding them matters."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.5, 1.5)
        model.train()(torch.randn(4, channels, size, size))
    return model.eval()


def unet(seed=0, **options):
    torch.manual_seed(seed)
    return settled(UNet(**options), options.get("channels", 1))


def write_onnx(path, middle=(), constants=None, opset=18, shape=(1, 1, 32, 32)):
    """One layer down and one up. `middle` leads from `deep` to `mixed`, both (1, 8, 16, 16)."""
    rng = np.random.default_rng(0)
    stored = {
        "down": rng.normal(0, 0.5, (8, shape[1], 3, 3)).astype(np.float32),
        "up": rng.normal(0, 0.5, (8, 1, 2, 2)).astype(np.float32),
        **(constants or {}),
    }
    nodes = [
        helper.make_node("Conv", ["x", "down"], ["deep"], strides=[2, 2], pads=[1] * 4),
        *(middle or [helper.make_node("Relu", ["deep"], ["mixed"])]),
        helper.make_node("ConvTranspose", ["mixed", "up"], ["y"], strides=[2, 2]),
    ]
    image, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sides)
        for name, sides in (("x", shape), ("y", (shape[0], 1, *shape[2:])))
    )
    weights = [numpy_helper.from_array(np.asarray(values), name) for name, values in stored.items()]
    graph = helper.make_graph(nodes, "plain", [image], [result], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return path
