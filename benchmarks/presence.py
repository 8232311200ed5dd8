"""Calibrates a network's presence head, as a new checkpoint: presence.py MODEL DATA HELD_OUT.csv CHECKPOINT

A trained head is too sure of itself to cap any mask that it lets through. With Platt's slope, a mask on a
nearly normal image gets a high entropy, and so ranks low.
"""

import sys
from pathlib import Path

import numpy as np

import uctk  # noqa: F401  (first, to turn telemetry off)

# isort: split
import torch
from msgspec.structs import replace
from scipy.optimize import minimize

from uctk.core.parallel import silent
from uctk.nn import checkpoint
from uctk.nn.network import PRESENCE_CALIBRATION
from uctk.settings import InputSettings
from uctk.train.dataset import load_dataset
from uctk.train.origin import input_settings_of

MISSED = 0.03
"""The share of held-out lesions that the head is set to call absent."""


def platt_slope(logits, has_lesion):
    """Normal images weigh as much as lesions do, as they do in an archive."""

    def loss(line):
        calibrated = line[0] * logits + line[1]
        return (
            np.logaddexp(0, -calibrated[has_lesion]).mean() + np.logaddexp(0, calibrated[~has_lesion]).mean()
        )

    return float(minimize(loss, [0.1, 0]).x[0])


@torch.no_grad()
def main(model, root, table, output):
    spec, (network,) = checkpoint.load_trained(Path(model))
    data = load_dataset(
        [root], (), input_settings_of(spec), InputSettings(files=table, unpaired="empty"), silent
    )
    batches = torch.tensor(data.frames[:, :-1]).split(8)
    logits = torch.cat([network(images).presence.flatten() for images in batches]).double().numpy()
    has_lesion = data.present.any(1)
    slope = platt_slope(logits, has_lesion)
    intercept = -slope * float(np.quantile(logits[has_lesion], MISSED))
    print(f"{model}: slope {slope:.3f}, intercept {intercept:.3f}")
    options = network.member.options | {PRESENCE_CALIBRATION: [slope, intercept]}
    network.member = replace(network.member, options=options)
    checkpoint.save(network, spec, Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
