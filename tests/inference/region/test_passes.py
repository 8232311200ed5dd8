"""Passes on tiles give what passes on the whole image give, whatever the graph."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from tests.export.networks import unet
from uctk.core.model_file import ModelFile
from uctk.core.spec import Region
from uctk.data.simulate import probe_inputs
from uctk.export.exporter import build_model
from uctk.inference.backends import openvino
from uctk.inference.backends.session import OUTPUTS, SessionConfig
from uctk.inference.region import passes
from uctk.inference.region.chain import find_chain
from uctk.inference.region.tiles import doubtful_blocks
from uctk.settings import ExportSettings

DRAWS = 4
EVERYWHERE = Region(DRAWS, level=-1, information_factor=1)


def ending_in(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.Dropout2d(0.4), *layers).eval()


def conv(outputs=6, kernel=3, padding=1, **options):
    return nn.Conv2d(6, outputs, kernel, padding=padding, **options)


class Gate(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdim=True).sigmoid()


NETWORKS = {
    "U-Net": (unet, 3),
    "U-Net with three classes": (lambda: unet(classes=3), 3),
    "dilated and strided": (
        lambda: ending_in(
            conv(kernel=(5, 1), padding=(2, 0)),
            nn.PReLU(6),
            conv(padding=3, dilation=3, groups=2),
            nn.Tanh(),
            conv(stride=2),
            nn.Upsample(scale_factor=2),
            conv(),
            nn.LeakyReLU(),
            conv(2, kernel=1, padding=0),
        ),
        5,
    ),
    "instance normalisation": (
        lambda: ending_in(conv(), nn.InstanceNorm2d(6), conv(), nn.ReLU(), conv(1)),
        2,
    ),
    "attention": (lambda: ending_in(conv(), Gate(), conv(1)), 1),
    "reflected padding": (lambda: ending_in(conv(), conv(padding_mode="reflect"), nn.ReLU(), conv(1)), 2),
}


def stream(model, **options):
    return openvino.open_runtime(SessionConfig(model, DRAWS, outputs=OUTPUTS, **options)).streams[0]


def assert_tiles_match(model, tolerance):
    """On seeded sets of blocks. Each image meets the maps that the one before has left."""
    tiled, dense = stream(model, region=EVERYWHERE), stream(model)
    rng = np.random.default_rng(0)
    for image, share in zip(probe_inputs(5, model.spec), (1, 0.1, 0.5, 0.05, 0.2), strict=True):
        expected = dense(image[None])["probabilities"][0]
        first = tiled.first_pass(image)["probabilities"]
        blocks = rng.random(doubtful_blocks(first, 0).shape) < share
        blocks.flat[rng.choice([0, -1])] = True
        values, pixels = tiled.all_passes(first, blocks)
        assert share < 1 or np.ptp(values, axis=0).max() > 3 * tolerance
        np.testing.assert_allclose(
            values.mean(0), expected.reshape(len(first), -1)[:, pixels], atol=tolerance
        )


@pytest.mark.parametrize("name", NETWORKS)
def test_the_chain_ends_at_what_is_not_local_and_its_tiles_are_exact(name):
    make, links = NETWORKS[name]
    model = build_model(make(), ExportSettings(size=(72, 100)))
    assert len(find_chain(model).links) == links
    assert_tiles_match(model, 1e-5)


def test_int8_tiles_match_and_run_in_int8(reduced, monkeypatch, tmp_path):
    monkeypatch.setenv("UCTK_CACHE", str(tmp_path))
    compile_model, graphs = openvino._compile, []
    monkeypatch.setattr(
        openvino, "_compile", lambda *given: graphs.append(compile_model(*given)) or graphs[-1]
    )
    model = ModelFile.read(reduced["int8"])
    assert_tiles_match(model, 0.01)
    tiles = [graph for graph in graphs if "nhwc" in graph.inputs[0].any_name]
    assert len(tiles) == len(find_chain(model).links) > 4
    for graph in tiles:
        layers = [node.get_rt_info() for node in graph.get_runtime_model().get_ordered_ops()]
        (convolution,) = (layer for layer in layers if layer["layerType"].astype(str) == "Convolution")
        assert convolution["runtimePrecision"].astype(str) in ("u8", "i8")


@pytest.mark.parametrize("can_exit", [None, lambda _: False, lambda _: True])
def test_with_every_block_in_doubt_all_outputs_are_the_dense_ones(model, can_exit):
    file = ModelFile.read(model)
    image = probe_inputs(1, file.spec)
    results = stream(file, region=EVERYWHERE, can_exit=can_exit)(image)
    for name, expected in stream(file, can_exit=can_exit)(image).items():
        np.testing.assert_allclose(results[name], expected, rtol=1e-3, atol=1e-5, err_msg=name)


def test_a_level_that_an_image_disproves_gives_way_to_the_whole_image(model, monkeypatch):
    file = ModelFile.read(model)
    image = probe_inputs(1, file.spec)
    tiled = stream(file, region=Region(DRAWS, 0.1, 1))
    first_pass = tiled.first_pass

    def sure_of_nothing_but_one_pixel(image):
        results = first_pass(image)
        background = results["probabilities"][0]
        likeliest = background.argmin()
        background[:] = 0.99
        background.flat[likeliest] = 0.98
        results["probabilities"][1] = 1 - background
        return results

    monkeypatch.setattr(tiled, "first_pass", sure_of_nothing_but_one_pixel)
    results = tiled(image)
    monkeypatch.setattr(passes, "doubtful_blocks", lambda first, _: doubtful_blocks(first, -1))
    assert results["overlap"].any()
    np.testing.assert_array_equal(results["probabilities"], tiled(image)["probabilities"])


def test_a_model_with_no_chain_runs_dense(ensemble, reduced):
    resized = ending_in(conv(1, stride=2), nn.Upsample(scale_factor=2, mode="bilinear"))
    models = [
        *map(ModelFile.read, (ensemble, reduced["fp16"])),
        build_model(resized, ExportSettings(size=(32,))),
    ]
    for file in models:
        config = SessionConfig(file, DRAWS, region=EVERYWHERE)
        assert passes.RegionPlan.of(config) is None
    image = probe_inputs(1, file.spec)
    ours, dense = (
        openvino.open_runtime(c).streams[0](image) for c in (config, dataclasses.replace(config, region=None))
    )
    np.testing.assert_array_equal(ours["probabilities"], dense["probabilities"])
