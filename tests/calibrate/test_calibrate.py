import numpy as np
import pytest
from msgspec.structs import replace

import uctk
from tests.support import cli, save, small_phantom, table, write_phantoms
from uctk.calibrate import fit, guarantee, quality, temperature
from uctk.calibrate.cases import Case
from uctk.core.calibration import Calibration
from uctk.core.model_file import ModelFile
from uctk.core.records import ModelOutputs, Scores
from uctk.inference.quality import OodDetector, ood_descriptor, predict_dice
from uctk.inference.status import ReviewRule
from uctk.metrics.ranking import auroc
from uctk.settings import CalibrateSettings, ReviewSettings

IMAGE = small_phantom(1)[0]


@pytest.mark.parametrize("cases", [29, 100, 1000])
@pytest.mark.parametrize(("floor", "slope"), [(0.101, 0), (0, 0.4), (0.15, -0.1)])
def test_the_guarantee_holds_for_the_population(cases, floor, slope):
    """The chance of a bad mask is floor + slope * (1 - confidence), so each threshold's risk is known."""
    rng, broken, accepted = np.random.default_rng(0), [], []
    for _ in range(600):
        confidence = rng.random(cases)
        found = guarantee.certify(confidence, rng.random(cases) < floor + slope * (1 - confidence), 0.1)
        accepted.append(found.accepted / cases)
        broken.append(found.threshold is not None and floor + slope * (1 - max(found.threshold, 0)) / 2 > 0.1)
    assert np.mean(broken) <= 0.05 + 2 * (0.05 * 0.95 / 600) ** 0.5
    assert np.mean(accepted) > 0.15 or (cases, floor) != (1000, 0)


def test_it_takes_29_flawless_cases():
    assert [guarantee.certify(np.arange(n), np.zeros(n, bool), 0.1).accepted for n in (0, 28, 29)] == [
        0,
        0,
        29,
    ]


@pytest.mark.parametrize("bad_percent", [0, 4, 8])
def test_the_estimated_number_of_cases_certifies_and_far_fewer_do_not(bad_percent):
    def cases(count):
        """The bad ones are the surest, so that no threshold helps."""
        return -np.arange(count) / count, np.arange(count) < round(count * bad_percent / 100)

    needed = guarantee.cases_to_certify(*cases(25), 0.1, 25)
    assert guarantee.certify(*cases(needed), 0.1).accepted == needed
    assert guarantee.certify(*cases(needed // 2), 0.1).threshold is None
    assert guarantee.cases_to_certify(np.arange(40), np.arange(40) % 4 == 3, 0.1, 40) is None


def test_operating_points_count_the_accepted_and_the_bad():
    points = guarantee.operating_points(np.arange(20) / 20, np.arange(20) < 8)
    assert [point.accepted_share for point in points] == [0.1, 0.25, 0.5, 0.75, 1]
    assert [point.bad_share for point in points] == [0, 0, 0, 0.2, 0.4]


def test_a_known_temperature_is_recovered():
    rng = np.random.default_rng(0)
    logit = rng.normal(0, 5, 50_000)
    p, labels = 1 / (1 + np.exp(-logit)), rng.random(len(logit)) < 1 / (1 + np.exp(-logit / 2))
    samples = np.split(np.array([1 - p, p, labels]), 20, axis=1)
    assert temperature.fit_temperature(samples) == pytest.approx(2, rel=0.03)
    before, after = temperature.held_out_nll(samples, np.arange(20))
    assert after < before


def synthetic(count, seed, telling="segment_entropy"):
    rng, cases = np.random.default_rng(seed), []
    for index in range(count):
        doubt, scores = (
            rng.random(),
            Scores(
                "a",
                **{
                    name.replace("coverage", "area_fraction"): rng.uniform(0.1, 0.6)
                    for name in quality.COMBINED
                },
            ),
        )
        scores.segment_entropy = 0.3 * doubt + 0.3 * rng.random()
        setattr(scores, telling, 0.6 * doubt if telling == "segment_entropy" else 1 - 0.6 * doubt)
        cases.append(
            Case(index, [scores], [1 / (1 + np.exp(5 * doubt - 4 + rng.normal(0, 0.5)))], {}, np.empty(0))
        )
    return cases


@pytest.mark.parametrize(
    ("telling", "count"), [("segment_entropy", 300), ("soft_dice", 300), ("soft_dice", 1200)]
)
def test_fits_hold_on_new_cases(telling, count):
    groups = np.arange(count)
    fitting = groups % 2 == 0 if count >= fit.GROUPS_TO_SPLIT else groups >= 0
    found = fit.fit_class(
        0, synthetic(count, 0, telling), groups, fitting, groups < 0, CalibrateSettings()
    ).fit
    assert found.score in ({telling} if telling == "segment_entropy" else {telling, "combination"})
    assert (found.accept_on, found.cases) == (
        ("segment_entropy", 300) if count == 300 else ("predicted_dice", 600)
    )
    rule, new = (
        ReviewRule(ReviewSettings(), Calibration("", 1, 1, 0.7, 0.1, 0.95, {"a": found}, None)),
        synthetic(2000, 1, telling),
    )
    for case in new:
        predict_dice(case.scores[0], found)
        rule.apply(case.scores[0])
    assert (
        0.85
        < np.mean(
            [c.scores[0].predicted_dice_low <= c.dice[0] <= c.scores[0].predicted_dice_high for c in new]
        )
        < 0.95
    )
    bad = [case.dice[0] < 0.7 for case in new if case.scores[0].status == "ok"]
    assert len(bad) > 200 and np.mean(bad) <= 0.1


def test_copies_of_one_case_certify_nothing():
    cases = [case for case in synthetic(20, 0) for _ in range(30)]
    everything = np.ones(600, bool)
    found = fit.fit_class(
        0, cases, np.repeat(np.arange(20), 30), everything, ~everything, CalibrateSettings(min_dice=0.01)
    )
    assert (found.fit.cases, found.fit.threshold) == (20, None)


def test_the_spectral_signature_is_that_of_the_maps_singular_values():
    feature_map = np.random.default_rng(0).random((500, 8))
    expected = np.log(np.linalg.svd(feature_map / 500**0.5)[1][::-1])
    found = ood_descriptor("spectral", ModelOutputs(*[None] * 5, gram=feature_map.T @ feature_map / 500))
    assert found == pytest.approx(expected / np.linalg.norm(expected), abs=1e-5)


@pytest.mark.parametrize("method", ["mahalanobis", "spectral"])
def test_a_reference_flags_a_twentieth_of_its_own_kind(method):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((5, 60))
    draw = lambda n: rng.standard_normal((n, 5)) @ mixing + 0.1 * rng.standard_normal((n, 60))  # noqa: E731
    reference, _ = fit.fit_ood(method, list(draw(300)[:, None]), np.arange(300), np.ones(300, bool))
    detector = OodDetector.stored(reference)
    home, away = (np.array([detector.score(v) for v in vectors]) for vectors in (draw(1000), draw(200) + 2))
    assert 0.015 < np.mean(home > reference.threshold) < 0.09
    assert auroc(np.hstack([home, away]), np.arange(1200) >= 1000) > 0.97


def test_a_calibrated_model_flags_what_it_has_never_seen(calibrated, model, tmp_path):
    write_phantoms(tmp_path / "in", [1, 2, 3])
    save(tmp_path / "in/stripes.png", (np.indices((96, 112)).sum(0) // 9 % 2 * 255).astype(np.uint8))
    cli("score", tmp_path / "in", "--model", calibrated, "-o", tmp_path / "out", "--review-above", 0.7)
    found = {row["path"]: row for row in table(tmp_path / "out/scores.csv")}
    assert (
        found["stripes.png"]["status"] == "review" and "out of distribution" in found["stripes.png"]["reason"]
    )
    assert found["p1.png"]["status"] == "ok" and float(found["p1.png"]["predicted_dice"]) > 0.7
    after, before = (uctk.load(path, device="cpu").predict(IMAGE) for path in (calibrated, model))
    assert (after.mask == before.mask).all() and not np.allclose(after.probabilities, before.probabilities)


def test_a_fit_is_dropped_when_passes_or_precision_change(calibrated, reduced, phantoms, tmp_path):
    other = ModelFile.read(reduced["fp16"])
    ModelFile(
        other.proto, replace(other.spec, calibration=ModelFile.read(calibrated).spec.calibration)
    ).write(tmp_path / "m.onnx")
    for name, arguments in {
        "passes": [calibrated, "--passes", 5],
        "precision": [tmp_path / "m.onnx"],
    }.items():
        said = cli("score", phantoms, "-o", tmp_path / name, "--model", *arguments)
        assert "calibration is dropped" in said and name in said and "not certified" in said
        assert "predicted_dice" not in table(tmp_path / name / "scores.csv")[0]


def test_a_small_set_is_never_called_certified(model, phantoms, tmp_path):
    said = cli("calibrate", phantoms, "--model", model, "-o", tmp_path / "m.onnx", "--one-per-patient")
    assert (
        "NOT CERTIFIED" in said
        and "29 independent" in said
        and "could support" in said
        and "excess AURC" in said
    )
    assert "not certified" in cli("score", phantoms, "--model", tmp_path / "m.onnx", "-o", tmp_path / "out")
    assert "also an input" in cli("calibrate", phantoms, "--model", model, "-o", model, code=2)
    assert "needs 10" in cli(
        "calibrate",
        write_phantoms(tmp_path / "few", range(3)),
        "--model",
        model,
        "-o",
        tmp_path / "n.onnx",
        code=2,
    )
