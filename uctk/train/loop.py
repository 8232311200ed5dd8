"""The one training loop. What it minimises is an argument."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from uctk.core.errors import UctkError
from uctk.core.parallel import Progress, Timer, cores
from uctk.core.records import IGNORE, Array
from uctk.metrics.overlap import Confusion
from uctk.nn.device import half_type, pick_device
from uctk.nn.network import Network
from uctk.nn.passes import probabilities
from uctk.nn.unet import rewrite_for_training
from uctk.settings import TrainSettings
from uctk.settings.training import FitSettings
from uctk.train.batches import Batches
from uctk.train.dataset import Dataset
from uctk.train.losses import one_hot, presence_loss, segmentation_loss, shows_a_class, softened
from uctk.train.resume import ResumeFile
from uctk.train.token_cache import frozen_encoder

log = logging.getLogger(__name__)

Epoch = dict[str, float | None]

_WARM_UP = 0.05
_MAX_GRADIENT_NORM = 1.0
_TEACHER_SHARE = 0.5
_FROZEN_HEAD_RATE = 5.0  # A small head with no pretrained weights to upset.


class _Float32Conv(torch.nn.Conv2d):
    """oneDNN's bf16 weight gradient for wide depthwise kernels takes up to nine times fp32's time."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float()).to(x.dtype)


def _speed_up(network: torch.nn.Module, device: torch.device) -> Any:
    if device.type == "cpu":
        for module in network.modules():
            if type(module) is torch.nn.Conv2d and module.groups > 1 and module.kernel_size[0] > 3:
                module.__class__ = _Float32Conv
    if isinstance(network, Network):
        rewrite_for_training(network)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class Objective(ABC):
    settings: FitSettings

    @abstractmethod
    def __call__(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        """The loss of a network on (N, C, H, W) images and (N, H, W) labels."""

    def measure(self, network: Network, images: Tensor, labels: Tensor) -> tuple[float, list[float]]:
        """The loss of one pass without dropout, and the Dice of each class that an image shows."""
        logits = network(images).logits
        p = probabilities(logits)
        masks = p.max(1).indices.byte().masked_fill(labels == IGNORE, IGNORE)
        dice = []
        for mask, truth in zip(masks.cpu().numpy(), labels.cpu().numpy(), strict=True):
            confusions = (Confusion.of(mask == k, truth == k) for k in range(1, p.shape[1]))
            dice += [confusion.dice for confusion in confusions if confusion.true]
        return segmentation_loss(logits, one_hot(labels, p.shape[1]), self.settings.loss).item(), dice

    def finish(self, network: Network) -> None:  # noqa: B027
        """A last change to the trained weights."""


@dataclass
class Supervised(Objective):
    """The segmentation loss. Teachers, if any, supply half of each target."""

    settings: TrainSettings
    classes: int
    share_shown: float
    """Of the frames, those that show anything."""
    teachers: Sequence[Network] = ()
    teacher_size: tuple[int, int] | None = None

    def __call__(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        target = one_hot(labels, self.classes)
        if self.teachers:
            with torch.no_grad():
                resized = interpolate(images.float(), self.teacher_size, mode="bilinear", antialias=True)
                soft = torch.stack([probabilities(t(resized).logits) for t in self.teachers]).mean(0)
                target = softened(
                    target, interpolate(soft, labels.shape[1:], mode="bilinear"), _TEACHER_SHARE
                )
        dropout_masks = network.random_masks(self.settings.dropout, 1, len(images))
        output = network(images, dropout_masks)
        if output.presence is None:
            return segmentation_loss(output.logits, target, self.settings.loss)
        if self.share_shown == 1:  # An inherited presence head would learn only to say yes.
            return segmentation_loss(output.segmentation, target, self.settings.loss)
        shown = shows_a_class(labels)
        return presence_loss(
            output.segmentation, output.presence, target, shown, self.share_shown, self.settings.loss
        )


def _merit(epoch: Epoch) -> tuple[float, float]:
    return epoch["val_dice"] or 0, -(epoch["val_loss"] or 0)


class Trainer:
    def __init__(self, network: torch.nn.Module, objective: Objective, settings: FitSettings) -> None:
        self.device = pick_device(settings.device)
        self.network = _speed_up(network, self.device)
        self._objective = objective
        self._settings = settings
        self._half = half_type(self.device) if settings.mixed_precision else None
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self._half == torch.float16)
        encoder = set(network.model.encoder.parameters() if isinstance(network, Network) else ())
        self._is_frozen = frozen_encoder(network) is not None
        head_rate = _FROZEN_HEAD_RATE if self._is_frozen else 1.0
        groups = [
            {"params": [p for p in network.parameters() if (p in encoder) == inside], "share": share}
            for inside, share in ((True, settings.encoder_rate), (False, head_rate))
        ]
        self._optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._half, enabled=self._half is not None)

    def step(self, batch: Array, elapsed: float) -> Tensor:
        """One update, with `elapsed` as the share of all training that is then done."""
        rate = min(elapsed / _WARM_UP, 1) * (1 + math.cos(math.pi * elapsed)) / 2
        for group in self._optimizer.param_groups:
            group["lr"] = self._settings.learning_rate * group["share"] * rate
        frames = torch.from_numpy(batch).to(self.device, non_blocking=True)
        with self._autocast():
            loss = self._objective(self.network, frames[:, :-1], frames[:, -1])
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.detach()

    def epoch(self, batches: Batches, epoch: int, progress: Progress) -> float:
        self.network.train()
        total = torch.zeros((), device=self.device)
        steps = self._settings.epochs * batches.steps
        threads = cores() if self.device.type == "cuda" else 1
        for step, batch in enumerate(batches.epoch(epoch, threads), start=epoch * batches.steps):
            total += self.step(batch, (step + 0.5) / steps)
            progress("training", step + 1, steps)
        return total.item() / batches.steps

    @torch.no_grad()
    def validate(self, data: Dataset, rows: Array) -> Epoch:
        """At the model's input size."""
        self.network.eval()
        losses = []
        dice = []
        for start in range(0, len(rows), self._settings.batch_size):
            batch = np.array(data.frames[rows[start : start + self._settings.batch_size]])
            frames = torch.from_numpy(batch).to(self.device)
            with self._autocast():
                loss, batch_dice = self._objective.measure(self.network, frames[:, :-1], frames[:, -1])
            losses.append(loss)
            dice += batch_dice
        return {"val_loss": float(np.mean(losses)), "val_dice": float(np.mean(dice)) if dice else None}

    def _state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        self.network.load_state_dict(saved["network"])
        self._optimizer.load_state_dict(saved["optimizer"])
        if saved["scaler"]:  # It is empty if training began without fp16, as on a CPU.
            self._scaler.load_state_dict(saved["scaler"])

    def fit(
        self, data: Dataset, held: Array, seed: int, resume_file: ResumeFile, progress: Progress
    ) -> list[Epoch]:
        """Train on the items that are not `held`, going on from the last epoch that was saved."""
        history: list[Epoch] = []
        best: dict[str, Tensor] = {}
        if saved := resume_file.saved:
            self._restore(saved)
            history = saved["history"]
            best = saved["best"]
            log.info("Resuming after epoch %d.", len(history))
        batches = Batches(data, np.flatnonzero(~held[data.owner]), self._settings, seed, self._is_frozen)
        validation_rows = np.flatnonzero((held & data.is_truth)[data.owner])
        for epoch in range(len(history), self._settings.epochs):
            torch.manual_seed(int(np.random.default_rng([seed, epoch]).integers(2**31)))
            timer = Timer()
            with timer("seconds"):
                loss = self.epoch(batches, epoch, progress)
                if not math.isfinite(loss):
                    raise UctkError(f"The loss became {loss} in epoch {epoch + 1}. Lower the learning rate.")
                scores = self.validate(data, validation_rows)
            history.append({"epoch": epoch + 1, "loss": loss, **scores, **timer.seconds})
            if self._settings.keep == "best" and max(history, key=_merit) is history[-1]:
                best = copy.deepcopy(self.network.state_dict())
            resume_file.save(self._state() | {"history": history, "best": best})
            if scores["val_dice"] is None:
                log.info("Epoch %d: loss %.3f, validation loss %.3f", epoch + 1, loss, scores["val_loss"])
            else:
                log.info("Epoch %d: loss %.3f, validation Dice %.3f", epoch + 1, loss, scores["val_dice"])
        if best:
            self.network.load_state_dict(best)
        return history
