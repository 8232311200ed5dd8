"""Rounds a frozen encoder's weights to 8 bits, as a new checkpoint: round_encoder.py RUN CHECKPOINT

The result is another model, which `export --int8-weights` then stores without loss. Where the members of a
pair contradict each other the rounding can make a mask come or go, so calibrate and measure only after it.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from uctk.core.int8_weights import to_int8
from uctk.nn import checkpoint


@torch.no_grad()
def main(run, output):
    spec, (network,) = checkpoint.load_trained(Path(run))
    for layer in network.model.encoder.modules():
        if isinstance(layer, torch.nn.Linear):
            values, scale = to_int8(layer.weight.half().numpy(), input_axis=1)
            layer.weight.copy_(torch.from_numpy(values * scale.astype(np.float32)))
    checkpoint.save(network, spec, Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
