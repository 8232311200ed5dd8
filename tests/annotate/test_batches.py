"""What people decide on the review page reaches a project, and leaves a scored folder, with its marks."""

import numpy as np
import pytest

import uctk
from tests.annotate.conftest import reviewed, stored
from tests.support import cli, table
from uctk.annotate.batches import open_batch
from uctk.data.annotations.records import Labelled
from uctk.data.shapes import Shape
from uctk.review.run import audit_results
from uctk.review.sources import proposal_row
from uctk.review.store import Decision, Store
from uctk.settings import ProposeSettings
from uctk.settings.review import AuditSettings


def decide(batch, image, verdict, mask=None):
    with Store(batch.folder) as store:
        corrections = {} if mask is None else {0: store.add_correction(mask)}
        store.add(proposal_row(image).key, Decision(verdict, corrections=corrections))


def test_a_project_stands_for_its_open_batch(project, tmp_path):
    with pytest.raises(uctk.UctkError, match="no batch yet"):
        open_batch(project)
    first, second = (uctk.propose_batch(project, ProposeSettings(2)) for _ in range(2))
    assert open_batch(tmp_path) is None
    assert open_batch(first.folder)[1].images == open_batch(first.folder.parent)[1].images == first.proposals
    assert open_batch(project)[0] == second.folder
    cli("annotate", "import", project, second.folder, "--accept")
    folder, proposals = open_batch(project)
    assert folder == first.folder and all(path.is_file() for path in proposals.files.values())


def test_the_pages_decisions_reach_the_project_and_can_be_taken_back(proposed, tmp_path):
    project, batch = proposed()
    accepted, corrected, rejected, *_ = reversed(batch.proposals)
    mask = np.zeros((corrected.height, corrected.width), np.uint8)
    mask[2:6, 3:9] = 1
    decide(batch, accepted, "accept")
    decide(batch, corrected, "corrected", mask)
    decide(batch, rejected, "reject")
    assert "Stored the labels of 2 image(s)" in cli("annotate", "import", project)
    labels = stored(project)
    assert {name: image.mark for name, image in labels.items()} == {
        accepted.name: "accepted",
        corrected.name: "corrected",
    }
    assert labels[accepted.name].shapes == accepted.shapes
    assert [shape.box for shape in labels[corrected.name].shapes] == [(3, 2, 9, 6)]
    assert not uctk.import_labels(project).stored

    drawn = Labelled(accepted.name, accepted.width, accepted.height, (Shape.of_box("3", (1, 1, 9, 9)),))
    uctk.import_labels(project, reviewed(tmp_path / "senior.json", [drawn]))
    decide(batch, accepted, None)
    decide(batch, corrected, "reject")
    assert uctk.project_status(project).waiting == 4
    assert {name: image.shapes for name, image in stored(project).items()} == {drawn.name: drawn.shapes}


def test_a_scored_folder_gives_its_certified_and_accepted_masks_and_no_rejected_one(archive, model, tmp_path):
    cli("score", archive, "-o", out := tmp_path / "out", "--model", model, "--no-report")
    assert "--take fix" in cli("convert", out, "-o", tmp_path / "none", "--to", "coco", code=2)
    settings = AuditSettings(risk=0.5, budget=25, seed=0)
    summary = audit_results(out, settings=settings)
    decisions = {}
    while not summary.certificate["finished"]:
        for row in table(out / "audit.csv"):
            decisions[row["path"]] = "reject" if len(decisions) == 3 else "accept"
        lines = ["path,decision", *map(",".join, decisions.items())]
        (tmp_path / "decisions.csv").write_text("\n".join(lines))
        summary = audit_results(out, decisions=tmp_path / "decisions.csv", settings=settings)
    (rejected,) = (path for path, decision in decisions.items() if decision == "reject")
    ok = {row["path"] for row in table(out / "scores.csv") if row["status"] == "ok"}
    expected = {path: "accepted" if path in decisions else "certified" for path in ok}
    assert set(expected.values()) == {"accepted", "certified"} and rejected not in expected

    cli("convert", out, "-o", tmp_path / "set", "--to", "masks")
    for name, source in (("direct", out), ("converted", tmp_path / "set")):
        uctk.start_project(tmp_path / name, archive, ["lesion"])
        uctk.import_labels(tmp_path / name, source)
        marks = {path: image.mark for path, image in stored(tmp_path / name).items() if image.shapes}
        assert marks == expected

    cli("convert", out, "-o", tmp_path / "fix", "--to", "cvat", "--take", "fix")
    to_fix = {image.name: image.mark for image in uctk.read_labels(tmp_path / "fix").images}
    assert to_fix[rejected] == "model" and to_fix.keys().isdisjoint(expected)
    assert "--accept" in cli("annotate", "import", tmp_path / "direct", tmp_path / "fix", code=2)
