"""Networks from the libraries that labs use: each passes its parity check, and runs everywhere."""

import numpy as np
import pytest
import torch

from tests.export.networks import settled, unet
from tests.support import ENCODER, random_smp
from uctk.core.split import dependants
from uctk.data.simulate import probe_inputs
from uctk.export.exporter import build_model, convert
from uctk.inference.backends import openvino
from uctk.inference.backends.choose import BACKENDS, installed, open_backend
from uctk.inference.backends.session import OUTPUTS, SessionConfig
from uctk.nn.network import ARCHITECTURES
from uctk.settings import ExportSettings


def monai(name, *arguments, **options):
    return getattr(pytest.importorskip("monai.networks.nets"), name)(*arguments, **options)


def nnunet():
    unets = pytest.importorskip("dynamic_network_architectures.architectures.unet")
    norm = {"norm_op": torch.nn.InstanceNorm2d, "norm_op_kwargs": {"affine": True}}
    return unets.PlainConvUNet(
        1,
        3,
        (8, 16, 32),
        torch.nn.Conv2d,
        3,
        (1, 2, 2),
        1,
        3,
        1,
        True,
        nonlin=torch.nn.LeakyReLU,
        deep_supervision=True,
        **norm,
    )


def deeplab():
    from torchvision.models import resnet
    from torchvision.models.segmentation import deeplabv3

    backbone = resnet.ResNet(
        resnet.Bottleneck, [1] * 4, replace_stride_with_dilation=[False, False, True], width_per_group=4
    )
    layers = deeplabv3.IntermediateLayerGetter(backbone, {"layer2": "out", "layer1": "aux"})
    return settled(deeplabv3.DeepLabV3(layers, deeplabv3.DeepLabHead(512, 2), deeplabv3.FCNHead(256, 2)), 3)


def segformer():
    transformers = pytest.importorskip("transformers")
    config = transformers.SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[8, 16, 16, 32],
        num_attention_heads=[1, 2, 2, 4],
        decoder_hidden_size=16,
        num_labels=2,
        initializer_range=0.2,
    )
    return transformers.SegformerForSemanticSegmentation(config)


OTHERS = {
    "MONAI UNet": (lambda: monai("UNet", 2, 1, 2, (4, 8, 16), (2, 2), num_res_units=1, dropout=0.1), "own"),
    "MONAI BasicUNet": (lambda: monai("BasicUNet", 2, 1, 2, (4, 4, 8, 8, 16, 4)), "bottleneck"),
    "MONAI SegResNet": (lambda: monai("SegResNet", 2, blocks_down=(1, 1, 1), blocks_up=(1, 1)), "bottleneck"),
    "nnU-Net": (nnunet, "bottleneck"),
    "torchvision DeepLabV3": (deeplab, "own"),
    "SegFormer": (segformer, "own"),
    "hand-written": (unet, "bottleneck"),
}


def assert_it_runs_everywhere(model):
    images = probe_inputs(2, model.spec)
    config = SessionConfig(model, 3, batch=2, outputs=OUTPUTS)
    expected, *others = (
        open_backend(config, name, "cpu").streams[0](images) for name in filter(installed, BACKENDS["cpu"])
    )
    assert (expected["mutual_information"] > 0).all()
    for results in others:
        for name in ("probabilities", "features", "gram"):
            np.testing.assert_allclose(results[name], expected[name], rtol=2e-3, atol=1e-3)
    from_the_split = openvino.open_runtime(SessionConfig(model, 3, can_exit=lambda _: False)).streams[0]
    np.testing.assert_allclose(
        from_the_split(images[:1])["probabilities"], expected["probabilities"][:1], atol=1e-4
    )

    rtx = pytest.importorskip("tensorrt_rtx")
    from tests.inference.backends.test_tensorrt import engine, for_a_t4

    assert engine.build_engine(rtx, SessionConfig(convert(model, "fp16", images), 3, 2), target=for_a_t4)[0]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_smp_architecture(tmp_path, arch):
    encoder, size = ("tu-test_vit", 160) if arch == "dpt" else (ENCODER, 128)
    random_smp(arch, encoder, size=size).save_pretrained(tmp_path)
    model = build_model(tmp_path, ExportSettings(size=(size,), dropout=0.3))
    repeated = dependants(model.proto.graph, "dropout")
    for node in model.proto.graph.node:
        assert repeated.isdisjoint(node.output) or not any(".encoder." in name for name in node.input)
    assert_it_runs_everywhere(model)


@pytest.mark.parametrize("name", OTHERS)
def test_other_libraries(name):
    make, sites = OTHERS[name]
    torch.manual_seed(0)
    model = build_model(make(), ExportSettings(size=(64,)))
    assert model.spec.dropout_sites == sites
    assert_it_runs_everywhere(model)


def test_int8_works_on_a_decoder_of_another_kind():
    torch.manual_seed(0)
    exact = build_model(nnunet(), ExportSettings(size=(64,)))
    images = probe_inputs(2, exact.spec)
    reduced = convert(exact, "int8", images)
    quantised = [node.input[0] for node in reduced.proto.graph.node if node.op_type == "QuantizeLinear"]
    assert any("decoder" in name for name in quantised) and not any("encoder" in name for name in quantised)
    expected = openvino.open_runtime(SessionConfig(exact, 3)).streams[0](images[:1])["probabilities"]
    for can_exit in (None, lambda _: False):
        stream = openvino.open_runtime(SessionConfig(reduced, 3, can_exit=can_exit)).streams[0]
        assert 0 < np.abs(stream(images[:1])["probabilities"] - expected).mean() < 5e-3
