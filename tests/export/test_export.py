import itertools

import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from scipy.stats import entropy, spearmanr

import uctk
from tests.export.networks import write_onnx
from tests.support import ENCODER, ROOT, cli, random_smp, small_phantom, table
from uctk.core.model_file import ModelFile
from uctk.core.uncertainty import dropout_masks
from uctk.data.simulate import probe_images
from uctk.export import parity
from uctk.export.exporter import prepare
from uctk.nn.checkpoint import load_trained
from uctk.settings import ExportSettings

IMAGE = small_phantom(1)[0]


def test_a_size_that_is_no_multiple_of_32(tmp_path):
    for arch in ("unet", "fpn"):
        random_smp(arch).save_pretrained(tmp_path / arch)
    assert "100x90" in cli("export", tmp_path / "unet", "--size", "100,90", "-o", tmp_path / "m.onnx")
    assert "does not suit" in cli(
        "export", tmp_path / "fpn", "--size", "100", "-o", tmp_path / "m.onnx", code=2
    )


def test_the_file_agrees_with_a_plain_loop_under_the_users_statistics(tmp_path):
    plain = random_smp(activation="sigmoid")
    torch.save(plain.state_dict(), tmp_path / "a.pth")
    options = "--size 64 --mean 0.5 --std 0.1,0.2,0.3 --dropout 0.2 --passes 5 --seed 3 --grey"
    said = cli(
        "export", tmp_path / "a.pth", "--encoder", ENCODER, *options.split(), "-o", tmp_path / "m.onnx"
    )
    assert said.count("Dropout (p=0.2") == 1
    image = np.ascontiguousarray(IMAGE[:64, :64])
    with torch.no_grad():
        maps = plain.encoder(
            (torch.tensor(image)[None, None] / 255 - 0.5) / torch.tensor([0.1, 0.2, 0.3])[:, None, None]
        )
        masks = torch.from_numpy(dropout_masks(0.2, maps[-1].shape[1], 5, 3))
        passes = [
            plain.segmentation_head(plain.decoder([*maps[:-1], maps[-1] * m[:, None, None]])) for m in masks
        ]
    found = uctk.load(tmp_path / "m.onnx", device="cpu").predict(image)
    assert np.abs(found.probabilities[1] - torch.cat(passes).mean(0)[0].numpy()).max() < 1e-4
    each = torch.cat(passes).numpy()
    pairs = [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in itertools.combinations(each > 0.5, 2)]
    information = entropy([each.mean(0), 1 - each.mean(0)]).mean() - entropy([each, 1 - each]).mean()
    assert found.pairwise_dice == pytest.approx(np.mean(pairs), abs=1e-3) and np.mean(pairs) < 0.999
    assert found.mutual_information == pytest.approx(information, rel=0.01)
    assert str(ROOT).encode() not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize("sites", ["skips", "segnet"])
def test_other_dropout_sites_export(trained, tmp_path, sites):
    uctk.export_model(trained, tmp_path / "m.onnx", ExportSettings(dropout_sites=sites))
    more, usual = (
        uctk.load(path, device="cpu").predict(IMAGE) for path in (tmp_path / "m.onnx", trained / "model.onnx")
    )
    assert more.mutual_information > usual.mutual_information


def test_members_and_flips_are_pooled_alike(ensemble):
    image = np.ascontiguousarray(IMAGE[:64, :64])
    x = (torch.tensor(image)[None, None] / 255 - 0.449) / 0.226
    with torch.no_grad():
        members = [random_smp(seed=seed, in_channels=1) for seed in (1, 2)]
        expected = torch.cat([y for m in members for y in (m(x), m(x.flip(3)).flip(3))]).sigmoid().mean(0)[0]
    assert (
        np.abs(uctk.load(ensemble, device="cpu").predict(image).probabilities[1] - expected.numpy()).max()
        < 1e-4
    )
    with pytest.raises(uctk.UctkError, match="no dropout"):
        uctk.load(ensemble, passes=5)


def test_the_parity_check_catches_a_wrong_graph_and_identical_passes(trained, model):
    (member,) = prepare(trained, ExportSettings())
    file, references = ModelFile.read(model), [parity.Reference(member)]
    head = member.source.module.segmentation_head[0]
    assert parity.check_against_sources(file, references) < 1e-4
    with torch.no_grad():
        head.bias += 0.1
        with pytest.raises(uctk.UctkError, match="differs from its source"):
            parity.check_against_sources(file, references)
        head.weight.zero_()
        with pytest.raises(uctk.UctkError, match="same result"):
            parity.check_against_sources(file, references)


def test_a_run_exports_its_own_model_again(trained, model, tmp_path):
    again = uctk.export_model(trained, tmp_path / "m.onnx").spec
    assert again.passes == 10 and again.training_images
    assert ModelFile.read(tmp_path / "m.onnx").hash == ModelFile.read(model).hash


def test_export_replaces_only_its_own_last_file(tmp_path):
    write_onnx(tmp_path / "a.onnx")
    (tmp_path / "mine.onnx").write_bytes(b"mine")
    assert "already exists" in cli("export", tmp_path / "a.onnx", "-o", tmp_path / "mine.onnx", code=2)
    assert (tmp_path / "mine.onnx").read_bytes() == b"mine"
    for passes in (4, 6):
        said = cli("export", tmp_path / "a.onnx", "--flips", "--passes", passes, "-o", tmp_path / "m.onnx")
        assert f"{passes} passes" in said and uctk.load(tmp_path / "m.onnx").predict(IMAGE).passes == passes


def test_a_precision_that_changes_the_masks_is_refused(model):
    exact, damaged = ModelFile.read(model), ModelFile.read(model)
    damaged = ModelFile(damaged.proto, replace(damaged.spec, precision="fp16"))
    bias = next(
        t for t in damaged.proto.graph.initializer if "segmentation_head" in t.name and "bias" in t.name
    )
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 2, bias.name))
    with pytest.raises(uctk.UctkError, match=r"fp16 is refused.*mean Dice of 0\.\d+"):
        parity.check_precision(damaged, exact, probe_images(4, 1, (64, 64)))


def test_int8_is_symmetric_and_leaves_the_shared_part_alone(reduced):
    file = ModelFile.read(reduced["int8"])
    quantised = [node.input[0] for node in file.proto.graph.node if node.op_type == "QuantizeLinear"]
    assert sum(".weight" in name for name in quantised) == 11
    assert not any(".encoder." in name for name in quantised)
    assert all(name.endswith(":up") for name in quantised if ".conv1." in name)
    zeros = [onnx.numpy_helper.to_array(t) for t in file.proto.graph.initializer if t.name.endswith(".zero")]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert file.spec.provenance["against_fp32"]["images"] == 20  # of 30: the other ten calibrated it


def test_a_newer_format_is_refused(model, tmp_path):
    file = ModelFile.read(model)
    ModelFile(file.proto, replace(file.spec, format_version=3)).write(tmp_path / "m.onnx")
    with pytest.raises(uctk.UctkError, match="Upgrade uctk"):
        uctk.load(tmp_path / "m.onnx")


def test_the_reference_checkpoint_gives_its_expected_results(shared, tmp_path):
    cli(
        "export",
        shared / "reference/unet-effb2-busi.pth",
        "--arch",
        "unet",
        "--encoder",
        "tu-efficientnet_b2",
        "-o",
        tmp_path / "m.onnx",
    )
    expected = table(shared / "reference/expected.csv")[::6]
    (tmp_path / "files.csv").write_text("\n".join(["path", *(row["path"] for row in expected)]))
    cli(
        "evaluate",
        shared / "data",
        "--files",
        tmp_path / "files.csv",
        "--model",
        tmp_path / "m.onnx",
        "-o",
        tmp_path / "out",
    )
    found = {row["path"]: row for row in table(tmp_path / "out/scores.csv")}
    dice, spread = (
        np.array([(found[row["path"]][name], row[name]) for row in expected], float)
        for name in ("dice", "segment_entropy")
    )
    assert abs(np.diff(dice.mean(0))) < 0.01 and spearmanr(spread).statistic >= 0.99


@pytest.mark.filterwarnings("ignore")
def test_a_plain_onnx_file_gives_the_smp_routes_result(trained, model, tmp_path):
    network = load_trained(trained)[1][0].model
    torch.onnx.export(network, (torch.zeros(1, 1, 64, 64),), tmp_path / "plain.onnx", dynamo=False)
    uctk.export_model(tmp_path / "plain.onnx", tmp_path / "m.onnx")
    found, expected = (uctk.load(path, device="cpu").predict(IMAGE) for path in (tmp_path / "m.onnx", model))
    assert np.abs(found.probabilities - expected.probabilities).max() < 1e-4
