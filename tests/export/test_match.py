"""`--match` finds a user's preprocessing from masks that code written here, without uctk, has made."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import uctk
from tests.support import cli, save
from uctk.data.simulate import phantom
from uctk.export.match import match
from uctk.export.members import describe
from uctk.export.sources.opening import open_sources
from uctk.nn.checkpoint import load_trained
from uctk.settings import ExportSettings


def area(image):
    return cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA)


def usual(image):
    return (image / 255 - 0.449) / 0.226


def zscore(image):
    return (image - image.mean()) / image.std()


PIPELINES = {
    "area": (lambda x: usual(area(x)), {}),
    "bilinear": (lambda x: usual(cv2.resize(x, (64, 64))), {"resize": "bilinear"}),
    "z-score": (lambda x: zscore(area(x)), {"normalise": "zscore"}),
    "z-score first": (lambda x: area(zscore(x)), {"normalise": "zscore", "before_resize": ("normalise",)}),
    "padding": (lambda x: usual(area(np.pad(x, [(32, 32), (0, 0)]))), {"pad": "centre"}),
    "CLAHE": (lambda x: usual(area(cv2.createCLAHE(2.0, (8, 8)).apply(x))), {"clahe": 2.0}),
    "nearest, -1 to 1": (
        lambda x: np.asarray(Image.fromarray(x).resize((64, 64), 0)) / 127.5 - 1,
        {"resize": "nearest"},
    ),
}


@pytest.fixture(scope="module")
def network(trained):
    return load_trained(trained)[1][0].model


@torch.no_grad()
def write_masks(folder, network, pipeline, change=lambda mask: mask):
    for seed in range(1, 8):
        image = phantom(seed)[0]
        p = network(torch.tensor(pipeline(image), dtype=torch.float32)[None, None]).sigmoid()[0, 0].numpy()
        padded = pipeline is PIPELINES["padding"][0]
        large = cv2.resize(p, (448, 448))[32:-32] if padded else cv2.resize(p, (448, 384))
        save(folder / f"images/{seed}.png", image)
        save(folder / f"masks/{seed}_pred.png", change((large > 0.5).astype(np.uint8)) * 255)
    return {"images": str(folder / "images"), "match": str(folder / "masks")}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_pipeline_is_found(network, tmp_path, name):
    pipeline, steps = PIPELINES[name]
    settings = ExportSettings(size=(64,), **write_masks(tmp_path, network, pipeline))
    ((source, _),) = open_sources(network, settings)
    best, figures = match(source, settings)
    found = describe(source, best).input.preprocessing
    assert figures["mean_dice"] >= 0.999
    assert {step: getattr(found, step) for step in steps} == steps


def test_the_size_is_found_and_the_model_gives_the_users_masks(network, tmp_path):
    folders = write_masks(
        tmp_path, network, lambda x: usual(cv2.resize(x, (96, 96), interpolation=cv2.INTER_AREA))
    )
    spec = uctk.export_model(network, tmp_path / "m.onnx", ExportSettings(dropout=0, **folders)).spec
    assert spec.size == (96, 96) and spec.provenance["checkpoints"][0]["match"]["images"] == 7
    mask = uctk.load(tmp_path / "m.onnx").predict(tmp_path / "images/1.png").mask
    assert (mask * 255 != np.asarray(Image.open(tmp_path / "masks/1_pred.png"))).sum() < 10


def test_masks_that_no_pipeline_gives_are_refused(trained, network, tmp_path):
    folders = write_masks(tmp_path, network, PIPELINES["area"][0], lambda mask: np.roll(mask, 25, 1))
    options = ["--match", folders["match"], "-o", tmp_path / "m.onnx"]
    said = cli("export", trained, "--images", folders["images"], *options, code=2)
    assert "the closest has a mean Dice of 0." in said and "resizing" in said
    assert not (tmp_path / "m.onnx").exists()
    assert "--images" in cli("export", trained, *options, code=2)
