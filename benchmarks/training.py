"""Training and UCBound steps beside plain PyTorch, augmentation speed, and the duplicate search.

python benchmarks/training.py DATA
"""

import copy
import itertools
import sys

import numpy as np

import uctk  # noqa: F401  (first, to turn telemetry off)

# isort: split
import segmentation_models_pytorch as smp
import torch

from uctk.core.parallel import Timer, ordered_map, silent
from uctk.data.augment import augment
from uctk.data.datasets.duplicates import similar_pairs
from uctk.nn.graph import rewritten
from uctk.settings import AdaptSettings, InputSettings, TrainSettings
from uctk.train import networks
from uctk.train.batches import Batches
from uctk.train.dataset import load_dataset
from uctk.train.loop import Trainer
from uctk.train.ucbound import Continual

IMAGES, ROUNDS = 48, 3


def plain_loop(frames: torch.Tensor, settings: TrainSettings):
    """bf16 and channels-last, on images that are already in memory, with no augmentation."""
    model = smp.Unet(settings.encoder, encoder_weights=None, in_channels=1).to(
        memory_format=torch.channels_last
    )
    optimizer, dice = torch.optim.AdamW(model.parameters()), smp.losses.DiceLoss("binary")

    def epoch() -> None:
        for batch in frames.split(settings.batch_size):
            with torch.autocast("cpu", torch.bfloat16):
                logits = model((batch[:, :1] / 255).contiguous(memory_format=torch.channels_last)).float()
            truth = batch[:, 1:].float()
            optimizer.zero_grad()
            (
                torch.nn.functional.binary_cross_entropy_with_logits(logits, truth) + dice(logits, truth)
            ).backward()
            optimizer.step()

    return epoch


class WholePasses(torch.nn.Module):
    """The same passes, each through all of the plain smp network."""

    def __init__(self, network):
        super().__init__()
        self.network, self.random_masks = network, network.random_masks

    def forward(self, images, dropout_masks):
        return self.network(images.repeat(len(dropout_masks), 1, 1, 1), dropout_masks.flatten(0, 1)[None])


def continual_step(data, spec) -> None:
    """Two new images and one exemplar: a full batch of whole passes does not fit in memory."""
    settings, timer = AdaptSettings(method="ucbound", replay_batch=1, device="cpu"), Timer()
    network, frames = networks.new_network(spec, "none"), np.array(data.frames[:3])
    plain = [WholePasses(copy.deepcopy(network).to(memory_format=torch.channels_last)) for _ in range(2)]
    pairs = {"whole passes": (plain[0], plain[1].eval()), "shared encoder": (network, rewritten(network))}
    trainers = {
        name: Trainer(student, Continual(settings, 2, spec.dropout, teacher, frames[2:]), settings)
        for name, (student, teacher) in pairs.items()
    }
    for turn, (name, trainer) in itertools.product(range(1 + ROUNDS), trainers.items()):
        trainer.network.train()
        with timer(name if turn else "warm-up"):
            trainer.step(frames[:2], 0.5)
    for name in trainers:
        print(f"UCBound step, {name}: {timer.seconds[name] / ROUNDS:.2f} s")


def main(folder: str) -> None:
    settings, timer = TrainSettings(device="cpu"), Timer()
    data = load_dataset([folder], (), settings, InputSettings(unpaired="skip"), silent)
    spec, batches = networks.describe(data, settings), Batches(data, np.arange(IMAGES), settings, 0)
    trainer = Trainer(networks.new_network(spec, "none"), networks.objective(spec, settings, data), settings)
    methods = {
        "plain": plain_loop(torch.tensor(data.frames[:IMAGES]), settings),
        "uctk": lambda: trainer.epoch(batches, 0, silent),
    }
    for turn, (name, epoch) in itertools.product(range(1 + ROUNDS), methods.items()):
        with timer(name if turn else "warm-up"):
            epoch()
    for name in methods:
        print(f"{name}: {ROUNDS * IMAGES / timer.seconds[name]:.1f} training images a second")

    continual_step(data, spec)

    def augmented(index: int) -> object:
        image, labels = data.frames[index % len(data.frames)]
        return augment(image[..., None], labels, ["ultrasound"], np.random.default_rng(index))

    with timer("augment"):
        count = sum(1 for _ in ordered_map(augmented, range(5000)))
    print(f"ultrasound augmentation: {60 * count / timer.seconds['augment']:.0f} images a minute")

    for count in (12_500, 50_000):
        vectors = np.random.default_rng(0).standard_normal((count, 1280), np.float32) / 16
        with timer(str(count)):
            similar_pairs(vectors)
        print(f"duplicate search, {count} signatures: {timer.seconds[str(count)]:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1])
