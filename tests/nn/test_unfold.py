"""A model file gives back the network that it was exported from."""

import tarfile

import pytest
import torch
from msgspec.structs import replace

from tests.support import ROOT
from uctk.core.errors import UctkError
from uctk.core.model_file import ModelFile
from uctk.data.simulate import probe_images
from uctk.inference.model import Model
from uctk.nn import checkpoint
from uctk.nn.passes import probabilities
from uctk.nn.unfold import measure_batchnorms, restore_members, unmeasured_batchnorms


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A model that the first release exported, which kept no BatchNorm statistics."""
    root = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/released/version-1.tar.xz") as archive:
        archive.extract("./calibrated.onnx", root, filter="data")
    return root / "calibrated.onnx"


def test_an_export_gives_back_its_checkpoint_with_its_batchnorm(trained, model):
    (original,), (restored,) = checkpoint.read(trained), checkpoint.read(model)
    assert restored.weights.keys() == original.weights.keys()
    for key, weight in original.weights.items():
        if weight.is_floating_point():
            assert torch.allclose(restored.weights[key], weight, atol=1e-4), key
    assert restored.spec.training_images == original.spec.training_images


@pytest.fixture(params=["bundled", "released", "multiclass", "fp16", "int8"])
def path(request):
    if request.param in ("fp16", "int8"):
        return request.getfixturevalue("reduced")[request.param]
    return None if request.param == "bundled" else request.getfixturevalue(request.param)


def test_the_restored_networks_give_the_models_own_probabilities(path):
    file = ModelFile.read(path)
    restored = restore_members(file, path)
    spec = restored[0][0]
    assert (spec.calibration, spec.size, spec.classes) == (None, file.spec.size, file.spec.classes)
    images = torch.from_numpy(probe_images(1, spec.channels, spec.size))
    with torch.no_grad():
        passes = [probabilities(network(images).logits) for _, network in restored]
        if file.spec.flips:
            passes += [probabilities(network(images.flip(3)).logits).flip(3) for _, network in restored]
    expected = Model(file).without_dropout().start()(images[0].numpy()).probabilities
    difference = (torch.cat(passes).mean(0) - torch.from_numpy(expected)).abs()
    assert difference.mean() < (2e-3 if spec.precision != file.spec.precision else 1e-5)


@torch.no_grad()
def test_a_file_without_statistics_keeps_its_results_in_training_mode(released):
    spec, (network,) = checkpoint.load_trained(released)
    images = torch.from_numpy(probe_images(16, spec.channels, spec.size))
    before = network(images).logits
    norms = unmeasured_batchnorms(network)
    assert norms
    measure_batchnorms(network, norms, [images])
    assert torch.allclose(network(images).logits, before, atol=1e-3)
    assert torch.allclose(network.train()(images).logits, before, atol=1e-2)


def test_a_network_that_uctk_cannot_build_is_refused(model):
    file = ModelFile.read(model)
    file.spec = replace(file.spec, members=(replace(file.spec.members[0], arch="yolo"),))
    with pytest.raises(UctkError, match="not smp's"):
        restore_members(file, model)
