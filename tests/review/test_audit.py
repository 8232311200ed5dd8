"""`uctk audit`, from a scored folder to a certificate and an accepted set."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import uctk
from tests.review import archives
from tests.review.archives import certificate, ok_paths, statuses, stored, write_decisions
from tests.support import cli, save, table, write_phantoms
from uctk.review.audit import _best_score
from uctk.review.run import audit_results
from uctk.review.store import Decision
from uctk.score.results import Results
from uctk.settings import AuditSettings

MASKS, EMPTIES = 300, 20


def is_good(path):
    number = int(path[1:4])
    return number != 3 if path.startswith("e") else number < 200 and number % 40 != 7


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    root = tmp_path_factory.mktemp("archive")
    archives.add_ranked(root, MASKS, EMPTIES)
    return archives.score(root, report=False)


@pytest.fixture
def out(scored, tmp_path):
    return shutil.copytree(scored, tmp_path / "out")


def queue(out):
    return [row["path"] for row in table(out / "audit.csv")]


def answer(out, paths, judge=is_good):
    decisions = {path: "accept" if judge(path) else "reject" for path in paths}
    audit_results(out, write_decisions(out.parent / "decisions.csv", decisions))
    return decisions


def finish(out, judge=is_good, **settings):
    audit_results(out, settings=AuditSettings(**{"seed": 1} | settings))
    decisions = {}
    while paths := queue(out):
        decisions |= answer(out, paths, judge)
    return decisions


def test_an_audit_leaves_a_certificate_and_its_set(out, tmp_path):
    assert "No masks are certified" in cli("audit", out, "--seed", 1)
    assert list(table(out / "audit.csv")[0]) == ["path", "frame", "class", "decision"] and not ok_paths(out)
    decisions = finish(out)
    record = certificate(out)
    accepted = {path for path, decision in decisions.items() if decision == "accept"}
    covered = {mask["path"] for mask in record["masks"]}
    assert (out / "audit.csv").read_text().strip() == "path,frame,class,decision"
    assert record["finished"] and record["decisions"] == len(decisions) <= 200
    assert ok_paths(out) == covered | accepted and not covered & (decisions.keys() - accepted)
    assert len(covered) > 150 and len(covered - accepted) > 30
    assert np.mean([not is_good(path) for path in covered]) <= 0.1
    assert f"at most 10% of these {len(covered)} masks" in record["statement"]
    assert record["empty"]["judged"] == 12 and 1 <= record["empty"]["misses_at_most"] < 8

    cli("convert", out, "-o", tmp_path / "set", "--to", "coco")
    marks = {image.name: image.mark for image in uctk.read_labels(tmp_path / "set").images}
    assert marks == dict.fromkeys(covered, "certified") | dict.fromkeys(accepted, "accepted")
    cli("convert", out, "-o", tmp_path / "left", "--to", "coco", "--take", "fix")
    left = {image.name: image.mark for image in uctk.read_labels(tmp_path / "left").images}
    assert left == {path: "model" for path, status in statuses(out).items() if status == "review"}


def test_a_reviewer_may_stop_and_come_back(out):
    audit_results(out, settings=AuditSettings(seed=1, budget=120, risk=0.2))
    first = queue(out)
    answer(out, first[:2])
    audit_results(out, out.parent / "decisions.csv")
    audit_results(out)
    record = certificate(out)
    assert queue(out) == first[2:]
    assert (record["decisions"], record["skipped"], record["budget"], record["risk"]) == (2, 0, 120, 0.2)


def test_audit_csv_can_be_filled_in_where_it_lies(out):
    audit_results(out, settings=AuditSettings(seed=1))
    first = queue(out)
    filled = (out / "audit.csv").read_text().replace(",\n", ",accept\n")
    (out / "audit.csv").write_text(filled)
    audit_results(out, out / "audit.csv")
    assert ok_paths(out) == set(first) and (out / "audit.judged-1.csv").read_text() == filled
    assert queue(out) and not set(queue(out)) & set(first)


def test_skipped_rows_count_as_bad(out):
    audit_results(out, settings=AuditSettings(seed=1))
    skipped = set()
    while paths := queue(out):
        skipped |= {path for path in paths if int(path[1:4]) % 3 == 0}
        answer(out, [path for path in paths if path not in skipped], lambda _: True)
    record = certificate(out)
    assert record["finished"] and record["certified"] == 0 and not skipped & ok_paths(out)
    assert {row["path"] for row in record["skipped_rows"]} == skipped
    answer(out, skipped, lambda _: True)
    finish(out, lambda _: True)
    assert certificate(out)["certified"] > 100


def test_rows_that_the_reviewer_picks_prove_nothing(out):
    picked = [f"m{rank:03d}.png" for rank in range(0, MASKS, 3)]
    answer(out, picked, lambda _: True)
    assert certificate(out)["certified"] == 0 and ok_paths(out) == set(picked)


def test_a_decision_that_is_changed_takes_its_proof_along(out):
    decisions = finish(out)
    answer(out, list(decisions)[::3], lambda _: False)
    assert certificate(out)["certified"] < 50


def test_a_larger_budget_carries_on_and_each_risk_has_its_own_audit(out):
    finish(out, budget=60)
    first = certificate(out)
    finish(out, budget=200)
    second = certificate(out)
    assert first["decisions"] <= 60 < second["decisions"] and first["certified"] < second["certified"]
    assert audit_results(out, settings=AuditSettings(risk=0.3)).certificate["audit_number"] == 2
    again = audit_results(out, settings=AuditSettings(risk=0.1)).certificate
    assert (again["audit_number"], again["masks"]) == (1, second["masks"])


def test_an_audit_that_proves_nothing_advises_only_what_can_help(out):
    finish(out, judge=lambda path: False)
    assert certificate(out)["decisions"] < certificate(out)["budget"]
    assert "The audit is over. Try a higher --risk, or" in cli("audit", out)


def test_the_certificate_lapses_for_what_changes(tmp_path):
    archives.add_ranked(tmp_path, 150)
    out = archives.score(tmp_path, report=False)
    decisions = finish(out, lambda _: True)
    before = ok_paths(out)
    edited, replaced, *unjudged = sorted(before - decisions.keys())
    accepted = min(decisions)
    save(out / f"masks/{edited}.png", np.zeros((archives.HEIGHT, archives.WIDTH), np.uint8))
    for name in (replaced, accepted):
        save(tmp_path / "in" / name, archives.grey(999))
    archives.add_image(tmp_path, "new.png", 0.9999)
    archives.score(tmp_path, report=False)
    assert not {replaced, accepted, "new.png"} & ok_paths(out)
    said = cli("audit", out)
    record = certificate(out)
    assert ok_paths(out) == before - {edited, replaced, accepted}
    assert {mask["path"] for mask in record["lapsed"]} == {edited, replaced, accepted}
    assert record["bound"] == 15 / 147 and "at most 10.3% of these 147 masks" in said and "--restart" in said

    for name in unjudged[:20]:
        save(tmp_path / "in" / name, archives.grey(998))
    archives.score(tmp_path, report=False, overwrite=True)
    assert "a new audit begins" in cli("audit", out)
    assert ok_paths(out) >= decisions.keys() - {accepted} and certificate(out)["audited_masks"] == 150


def test_a_users_files_are_kept(out):
    (out / "certificate.json").write_text("mine")
    audit_results(out)
    assert (out / "certificate.json").read_text() == "mine" and (out / "certificate.new.json").exists()


def test_a_store_that_is_not_ours_damaged_or_newer_is_refused_and_kept(out):
    path = out / "decisions.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE mine (a)")
    assert "was not written by uctk" in cli("audit", out, code=2)
    path.write_bytes(b"x" * 5000)
    assert "do not delete it" in cli("audit", out, code=2) and path.read_bytes() == b"x" * 5000
    path.unlink()
    audit_results(out)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    assert "Upgrade uctk" in cli("audit", out, code=2)


def test_decisions_can_show_a_better_score(out):
    rows = {row.key: row for row in Results(out).rows if row.area_px}
    for index, row in enumerate(rows.values()):
        row.pairwise_dice = index % 2
    decisions = {key: Decision("accept" if row.pairwise_dice else "reject") for key, row in rows.items()}
    assert _best_score(rows, decisions) == "pairwise_dice"
    assert _best_score(rows, dict(list(decisions.items())[:30])) == "segment_entropy"
    assert len(finish(out, learn=40)) <= 200 and certificate(out)["certified"] > 100


def test_masks_with_no_score_can_be_audited(tmp_path):
    for index in range(60):
        archives.add_image(tmp_path, f"m{index:03d}.png", 1, index)
    out = archives.score(tmp_path, report=False)
    finish(out, lambda _: True)
    assert certificate(out)["certified"] == 60 and certificate(out)["empty"] is None


def test_the_threshold_is_stored_as_not_certified(model, tmp_path):
    write_phantoms(tmp_path / "in", range(40))
    out = tmp_path / "out"
    uctk.score_folder(tmp_path / "in", out, model)
    saving = ("audit", out, "--model", model, "--save-model", tmp_path / "audited.onnx")
    assert "no threshold to store" in cli(*saving, code=2)
    finish(out, lambda _: True)
    cli(*saving)
    said = cli("score", tmp_path / "in", "-o", tmp_path / "next", "--model", tmp_path / "audited.onnx")
    assert "not certified" in said
    assert ok_paths(tmp_path / "next") == {mask["path"] for mask in certificate(out)["masks"]}
    assert len(stored(out)) < 40
