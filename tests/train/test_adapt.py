import copy
import json
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from scipy import special, stats

import uctk
from tests.support import cli, save, small_phantom, table
from uctk.core.records import IGNORE
from uctk.data.datasets.item import Item
from uctk.nn.checkpoint import load_trained
from uctk.nn.graph import rewritten
from uctk.settings import AdaptSettings, TrainSettings
from uctk.train import exemplars, ucbound
from uctk.train.buffer import ReplayBuffer
from uctk.train.dataset import Dataset
from uctk.train.losses import one_hot, segmentation_loss
from uctk.train.tasks import Lineage

RNG = np.random.default_rng(0)
PASSES, TEACHER = RNG.normal(0, 2, (3, 2, 4, 5)), RNG.normal(0, 2, (3, 2, 4, 5))
TRUTH = RNG.integers(2, size=(2, 4, 5))


def buffer_of(run):
    buffer = ReplayBuffer.read(run)
    buffer.load(Lineage.read(run).tasks, TrainSettings(size=(64,), classes=("lesion",)), ())
    return buffer


def equation_1(passes):
    p = special.expit(passes).mean(0)
    return stats.entropy([p, 1 - p])


def equations_3_and_4(passes):
    weights = special.softmax(10 * equation_1(TEACHER), axis=(1, 2))
    return (weights * (special.expit(passes[0] / 4) - special.expit(TEACHER[0] / 4)) ** 2).sum() / 2


def equation_5(passes):
    return -(np.abs(special.expit(passes[0]) - TRUTH) * np.log(equation_1(passes) + ucbound.EPSILON)).mean()


def as_logits(passes, two_classes):
    z = passes.flatten(0, 1)[:, None]
    return torch.cat([-z / 2, z / 2], 1) if two_classes else z


@pytest.mark.parametrize("two_classes", [False, True])
@pytest.mark.parametrize("expected", [equations_3_and_4, equation_5])
def test_the_equations_and_their_gradients(expected, two_classes):
    passes = torch.tensor(PASSES, requires_grad=True)
    student, teacher = as_logits(passes, two_classes), as_logits(torch.tensor(TEACHER), two_classes)
    if expected is equation_5:
        loss = ucbound.calibration_loss(
            student[:2], one_hot(torch.tensor(TRUTH), 2), ucbound.predictive_entropy(student, 2)
        )
    else:
        loss = ucbound.distillation_loss(
            student[:2], teacher[:2], ucbound.boundary_weights(ucbound.predictive_entropy(teacher, 2), 10), 4
        )
    loss.backward()
    steps = 1e-6 * np.eye(PASSES.size).reshape(-1, *PASSES.shape)
    slopes = [(expected(PASSES + step) - expected(PASSES - step)) / 2e-6 for step in steps]
    assert loss.item() == pytest.approx(expected(PASSES), rel=1e-5)
    assert passes.grad.ravel().tolist() == pytest.approx(slopes, rel=1e-3, abs=1e-7)


def test_equation_2_weighs_its_terms_and_the_teacher_stays_frozen(trained):
    spec, (student,) = load_trained(trained)
    teacher, frames = rewritten(student), buffer_of(trained).frames
    with torch.no_grad():
        student.model.segmentation_head[0].bias += 1
    before, batch = [value.clone() for value in teacher.state_dict().values()], torch.tensor(frames[:2])

    def loss(**weights):
        torch.manual_seed(0)
        zero = dict.fromkeys(("distillation_weight", "regulariser_weight", "replay_weight"), 0)
        settings = replace(AdaptSettings(method="ucbound", augment=("none",), passes=3), **(zero | weights))
        return ucbound.Continual(settings, 2, spec.dropout, teacher, frames[2:4])(
            student, batch[:, :1], batch[:, 1]
        ).item()

    alone = [
        loss(**{name: 1}) - loss() for name in ("distillation_weight", "regulariser_weight", "replay_weight")
    ]
    assert min(alone) > 0
    assert loss(distillation_weight=0.5, regulariser_weight=0.3, replay_weight=0.5) == pytest.approx(
        loss() + np.dot(alone, (0.5, 0.3, 0.5)), rel=1e-4
    )
    assert all(map(torch.equal, before, teacher.state_dict().values()))
    plain = ucbound.Continual(AdaptSettings(method="finetune"), 2, 0, teacher, None)(
        student, batch[:, :1], batch[:, 1]
    )
    assert plain == segmentation_loss(student(batch[:, :1]).logits, one_hot(batch[:, 1], 2), "ce+dice")


def test_the_buffer_is_ranked_by_entropy_and_shared_among_tasks(trained):
    first, (network,) = buffer_of(trained), load_trained(trained)[1]
    whole, edge = (
        exemplars.uncertainties(network, first.frames, np.arange(48), None, near) for near in (False, True)
    )
    assert len(first.frames) == 48 and stats.spearmanr(-whole, np.arange(48)).statistic > 0.9
    assert edge.mean() > 3 * whole.mean()
    new = Dataset([Item(trained, "a.png")], ~first.frames, np.zeros(48, int), None, frame_indices=range(48))
    shared = first.extended(new, range(3), 1, 10).extended(new, range(48), 2, 12)
    assert np.bincount([exemplar.task for exemplar in shared.exemplars]).tolist() == [5, 3, 4]
    assert (shared.frames[:5] == first.frames[:5]).all()


def test_ignored_pixels_get_no_weight_in_distillation_or_the_regulariser():
    torch.manual_seed(0)
    logits, labels, entropy = torch.randn(2, 1, 4, 6), torch.randint(2, (2, 4, 6)), torch.rand(2, 4, 6)
    labels[..., 4:] = IGNORE
    target = one_hot(labels, 2)
    weights = ucbound.boundary_weights(entropy, 10, target.sum(1))
    torch.testing.assert_close(weights[..., :4], ucbound.boundary_weights(entropy[..., :4].clone(), 10))
    assert not weights[..., 4:].any()
    torch.testing.assert_close(
        ucbound.calibration_loss(logits, target, entropy),
        ucbound.calibration_loss(logits[..., :4], target[..., :4], entropy[..., :4]),
    )


def test_herding_keeps_the_mean():
    vectors = RNG.normal(size=(200, 5))
    taken = exemplars.herd(vectors, 20)
    errors = [np.linalg.norm(vectors[rows].mean(0) - vectors.mean(0)) for rows in (taken, range(20))]
    assert len(set(taken)) == 20 and errors[0] < errors[1] / 3


def test_frozen_batchnorm_distilled_exemplars_and_averaged_weights(trained):
    (student,), frames = load_trained(trained)[1], buffer_of(trained).frames
    old, batch = copy.deepcopy(student.state_dict()), torch.tensor(frames[:2])
    settings = AdaptSettings(augment=("none",), batchnorm="frozen", replay_distillation=1, old_share=0.25)

    def loss(replayed):
        objective = ucbound.Continual(settings, 2, 0, rewritten(student), replayed)
        return objective(student.train(), batch[:, :1], batch[:, 1]).item()

    unlabelled = frames[2:3] * np.uint8([1, 0])[:, None, None]
    assert loss(frames[2:3]) == loss(unlabelled) > loss(None)
    assert all(map(torch.equal, old.values(), student.state_dict().values()))
    student.model.segmentation_head[0].bias.data += 4
    ucbound.Continual(settings, 2, 0, student, None, old).finish(student)
    name = "model.segmentation_head.0.bias"
    assert (student.state_dict()[name] - old[name]).item() == pytest.approx(3)


def inverted(folder, seeds):
    """Another task, in which lesions are bright."""
    for seed in seeds:
        image, mask = small_phantom(seed)
        save(folder / f"{seed}.png", 255 - image)
        save(folder / f"{seed}_mask.png", mask)
    return folder


def test_replay_and_ucbound_forget_less_than_fine_tuning_and_tasks_chain(trained, tmp_path):
    data, found = inverted(tmp_path / "bright", range(600, 630)), {}
    for method in ("finetune", "replay", "ucbound"):
        settings = AdaptSettings(
            method=method, epochs=12, learning_rate=1e-2, augment=("none",), passes=2, device="cpu"
        )
        found[method] = uctk.adapt_model(trained, data, tmp_path / method, settings).metrics
    forgotten = found.pop("finetune")["backward_transfer"]
    assert forgotten < -0.3
    assert all(own["dice"] > 0.5 and own["backward_transfer"] > forgotten / 2 for own in found.values())

    shutil.rmtree(data)
    third = [
        tmp_path / "ucbound",
        inverted(tmp_path / "third", range(5)),
        "-o",
        tmp_path / "last",
        "--epochs",
        1,
    ]
    assert "bright is not all at" in cli("adapt", *third, "--method", "lwf", "--buffer-size", 0)
    rows = table(tmp_path / "last/tasks.csv")
    assert [(row["stage"], row["task"], bool(row["dice"])) for row in rows[3:]] == [
        ("3", "1", True),
        ("3", "2", False),
        ("3", "3", True),
    ]
    assert json.loads((tmp_path / "last/metrics.json").read_text())["backward_transfer"] is None
    assert "no exemplar buffer" in cli("adapt", tmp_path / "last", third[1], "-o", tmp_path / "more", code=2)
    assert "holds a run with another" in cli(
        "adapt", tmp_path / "ucbound", third[1], "-o", tmp_path / "ucbound", code=2
    )
