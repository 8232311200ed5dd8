"""YOLOv8 in uctk's training loop. It is the only module that imports Ultralytics, which is AGPL."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

from uctk.core.errors import UctkError, require
from uctk.core.files import CURVES, STATE_FOLDER, write_bytes
from uctk.core.model_file import ModelFile
from uctk.core.parallel import Progress
from uctk.core.privacy import YOLO_SWITCHES, environment
from uctk.core.records import IGNORE
from uctk.core.spec import Member, Preprocessing, Spec
from uctk.data.shapes import parts_of
from uctk.export.parity import TOLERANCE, check_structure
from uctk.export.trace import to_onnx
from uctk.inference.backends import openvino
from uctk.inference.backends.session import DETECTOR_OUTPUTS, SessionConfig
from uctk.nn.checkpoint import member_path, read_tensors
from uctk.nn.graph import features
from uctk.settings import InputSettings, RetrainSettings
from uctk.train.dataset import load_dataset
from uctk.train.figures import training_curves
from uctk.train.loop import Objective, Trainer
from uctk.train.resume import ResumeFile
from uctk.train.split import held_out

_GAINS = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)  # Ultralytics' defaults
_STRIDE = 32


def _targets(labels: Tensor) -> dict[str, Tensor]:
    """A box around each part of each class. Taken after augmentation, it stays tight under rotation."""
    rows = []
    height, width = labels.shape[1:]
    for index, plane in enumerate(labels.cpu().numpy()):
        for label in np.flatnonzero(np.bincount(plane.ravel())[1:IGNORE]).tolist():
            for part, (y, x) in parts_of(plane == label + 1):
                if min(part.shape) > 1:
                    rows.append(
                        (index, label, (x.start + x.stop) / 2, (y.start + y.stop) / 2, *part.shape[::-1])
                    )
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return {
        "batch_idx": table[:, 0],
        "cls": table[:, 1],
        "bboxes": table[:, 2:] / torch.tensor([width, height] * 2),
    }


@dataclass
class _Detection(Objective):
    settings: RetrainSettings

    def __call__(self, network: Any, images: Tensor, labels: Tensor) -> Tensor:
        pixels = (images / 255).contiguous(memory_format=torch.channels_last)
        return network.loss({"img": pixels, **_targets(labels)})[0].sum() / len(images)

    def measure(self, network: Any, images: Tensor, labels: Tensor) -> tuple[float, list[float]]:
        """The Dice of each image's surest box with a true one, halved if its class is wrong.

        YOLO's loss cannot pick the best epoch: it is lowest for a network that finds nothing.
        """
        anchors = network(images / 255)[0].float().cpu()
        targets = _targets(labels)
        dice = []
        true = box_convert(targets["bboxes"], "cxcywh", "xyxy") * torch.tensor(labels.shape[:0:-1] * 2)
        for index in targets["batch_idx"].unique().int().tolist():
            surest = anchors[index, :, anchors[index, 4:].amax(0).argmax()]
            of_image = targets["batch_idx"] == index
            iou = box_iou(box_convert(surest[None, :4], "cxcywh", "xyxy"), true[of_image])[0]
            class_factor = torch.where(targets["cls"][of_image] == surest[4:].argmax(), 1, 0.5)
            dice.append(float((2 * iou / (1 + iou) * class_factor).max()))
        return self(network, images, labels).item(), dice


class _Graph(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each anchor's class probabilities and box (centre and size in input pixels), and the features."""
        anchors, raw = self.network(image.float() / 255)
        return anchors[:, 4:], anchors[:, :4], features([image, *raw["feats"]], image.shape[0])


@torch.no_grad()
def _export(network: Any, spec: Spec, images: Tensor) -> ModelFile:
    graph = _Graph(network.cpu().eval())
    network.model[-1].dynamic = True  # Or its cache of anchors would fix the batch size.
    expected = graph(images)[0].numpy()
    model = ModelFile(to_onnx(graph, {"image": images}, {"image": {0: "images"}}, DETECTOR_OUTPUTS), spec)
    check_structure(model)
    stream = openvino.open_runtime(SessionConfig(model, 1, len(images), DETECTOR_OUTPUTS)).streams[0]
    if not (error := np.abs(stream(images.numpy())["probabilities"] - expected).max()) <= TOLERANCE:
        raise UctkError(f"The exported detector differs from PyTorch by {error:.2g} in probability.")
    return model


def _import_ultralytics() -> ModuleType:
    """It replaces Pillow's `open` with one that reaches for a HEIF plugin whenever a file is damaged."""
    plain = Image.open
    try:
        with environment(YOLO_SWITCHES):
            return require("ultralytics.nn.tasks", "train,yolo", "The YOLO pre-annotator")
    finally:
        Image.open = plain


def train_detector(
    data: Path,
    output: Path,
    settings: RetrainSettings,
    *,
    masks: Path,
    inputs: InputSettings,
    progress: Progress,
) -> None:
    """From random weights, as in the paper, or from those of `settings.init`."""
    tasks = _import_ultralytics()
    if any(side % _STRIDE for side in settings.input_size):
        raise UctkError(f"YOLO needs a size that {_STRIDE} divides.")
    if settings.preprocessing != Preprocessing():
        raise UctkError("YOLO takes only the default preprocessing.")
    dataset = load_dataset([data], [masks], settings, inputs, progress)
    classes: Sequence[str] = dataset.classes
    channels = dataset.frames.shape[1] - 1
    name = f"yolov8{settings.yolo_scale}"
    torch.manual_seed(settings.seed)
    network = tasks.DetectionModel(f"{name}.yaml", channels, len(classes), verbose=False)
    network.args = _GAINS
    if settings.init:
        network.load_state_dict(read_tensors(member_path(Path(settings.init), 0))[0])
    held = held_out(dataset, np.arange(len(dataset.items)), settings)
    resume_file = ResumeFile(output / STATE_FOLDER / "detector.pt")
    history = Trainer(network, _Detection(settings), settings).fit(
        dataset, held, settings.seed, resume_file, progress
    )
    training_curves([history], output / CURVES)
    weights = {key: value.cpu().contiguous() for key, value in network.state_dict().items()}
    write_bytes(member_path(output, 0), safetensors.torch.save(weights))
    member = Member("yolo", name, channels, len(classes), (0,) * channels, (1,) * channels)
    spec = Spec(
        members=(member,), classes=tuple(classes), channels=channels, size=dataset.frames.shape[2:], dropout=0
    )
    _export(network, spec, torch.tensor(dataset.frames[:2, :-1])).write(output / "model.onnx")
    resume_file.path.unlink()
