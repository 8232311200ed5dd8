import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import ENCODER, random_smp
from uctk.core.spec import Member, Spec
from uctk.nn.graph import rewritten
from uctk.nn.network import Network
from uctk.nn.unet import rewrite_for_training


def network(model, sites="bottleneck", encoder=ENCODER, logits=1, size=(64, 96)):
    member = Member("unet", encoder, 3, logits, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
    spec = Spec(members=(member,), classes=("a",), channels=3, size=size, dropout=0.3, dropout_sites=sites)
    return Network(spec, member, copy.deepcopy(model)).eval()


def inputs(net, size=(64, 96)):
    torch.manual_seed(0)
    return torch.randint(0, 256, (2, 3, *size), dtype=torch.uint8), net.random_masks(0.3, 3, 2)


def one_plain_pass(model, image, keep, sites):
    """smp's own modules, with the dropout written out."""
    mean, std = (torch.tensor(v)[:, None, None] for v in ((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)))
    maps, start = list(model.encoder((image / 255 - mean) / std)), 0
    for index in range(1, 6) if sites == "skips" else [5]:
        maps[index] = maps[index] * keep[:, start : start + maps[index].shape[1], None, None]
        start += maps[index].shape[1]
    return model.segmentation_head(model.decoder(maps))


@torch.no_grad()
@pytest.mark.parametrize(
    ("encoder", "sites", "options"),
    [
        (ENCODER, "bottleneck", {}),
        (ENCODER, "skips", {"classes": 3}),
        (ENCODER, "bottleneck", {"classes": 8, "decoder_use_norm": False}),
        (ENCODER, "bottleneck", {"decoder_attention_type": "scse"}),
        (ENCODER, "bottleneck", {"decoder_interpolation": "bilinear"}),
        ("tu-test_efficientnet", "bottleneck", {}),
        ("tu-test_convnext", "skips", {}),
        ("efficientnet-b0", "bottleneck", {}),
        ("tu-resnetv2_18", "bottleneck", {}),  # Its convolutions feed a BatchNorm and a residual sum.
        ("vgg11_bn", "bottleneck", {}),
    ],
)
def test_the_rewrites_are_exact(encoder, sites, options):
    model = random_smp(encoder=encoder, **options)
    net = network(model, sites, encoder, options.get("classes", 1))
    image, keep = inputs(net)
    expected = torch.cat([one_plain_pass(model, image, own, sites) for own in keep])
    found = rewritten(net)(image, keep).logits
    assert (found - expected).abs().max() < 2e-4 * expected.abs().max()


@torch.no_grad()
def test_segnet_dropout_acts_inside_the_encoder_and_the_decoder():
    model = random_smp()
    net = network(model, "segnet")
    image, keep = inputs(net)
    stages = [*(getattr(model.encoder.model, f"layer{i}") for i in (2, 3, 4)), *model.decoder.blocks[:3]]
    for stage, mask in zip(stages, keep[1].split(net.widths, 1), strict=True):
        stage.register_forward_hook(lambda module, given, out, mask=mask: out * mask[..., None, None])
    expected = one_plain_pass(model, image, torch.ones(2, 1000), "bottleneck")
    torch.testing.assert_close(rewritten(net)(image, keep).logits[2:4], expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_ten_passes_take_half_the_work_and_move_no_statistics():
    model = random_smp(encoder="tu-efficientnet_b2")
    net = network(model, encoder="tu-efficientnet_b2", size=(256, 256))
    image, before = inputs(net, (256, 256))[0][:1], copy.deepcopy(net.state_dict())
    fast = rewritten(net)
    with FlopCounterMode(display=False) as plain:
        net(image)
    with FlopCounterMode(display=False) as folded:
        fast(image, net.random_masks(0.3, 10, 1))
    assert folded.get_total_flops() < 0.5 * 10 * plain.get_total_flops()
    assert all(torch.equal(value, before[key]) for key, value in net.state_dict().items())


def test_the_training_decoder_has_smps_gradients():
    plain = network(random_smp()).train().double()
    fast = rewrite_for_training(copy.deepcopy(plain))
    image, keep = inputs(plain)
    for net in (plain, fast):
        net(image, keep).logits.square().mean().backward()
    assert fast.shares_skips and list(fast.state_dict()) == list(plain.state_dict())
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
