"""The server's requests, without a browser."""

import io
import json
import socket

import numpy as np
import pytest
from PIL import Image

import uctk
from tests.review import archives
from tests.review.archives import HEIGHT, LESION, SPECK, WIDTH, stored
from tests.support import cli, frames_of, save, table
from uctk.data.datasets.item import Item
from uctk.data.shapes import paint
from uctk.review import frames
from uctk.review.labels import reviewed_labels
from uctk.review.server import make_app
from uctk.review.session import RunSession
from uctk.review.sources import ScoredRun
from uctk.review.store import Store
from uctk.score.results import Results

ORIGIN = {"Origin": "http://localhost"}


class Page:
    """Asks as the page does."""

    def __init__(self, out, store):
        self.session = RunSession(ScoredRun(Results(out)), store)
        self.client = make_app(self.session, "token", "login").test_client()
        self.keys = {(row.path, row.frame): row.key for row in reversed(self.session.source.rows)}

    def get(self, route, path, frame=None, **parameters):
        return self.client.get(f"/token/{route}", query_string={"row": self.keys[path, frame], **parameters})

    def pixels(self, *request, **parameters):
        return np.asarray(Image.open(io.BytesIO(self.get(*request, **parameters).data)))

    def decide(self, path, verdict, frame=None, index=None):
        body = {"targets": [[self.keys[path, frame], index]], "verdict": verdict, "reviewer": "day shift"}
        return self.client.post("/token/decisions", json=body, headers=ORIGIN)

    def correct(self, path, labels, index=0):
        parameters = {"row": self.keys[path, None], "slice": index, "reviewer": "day shift"}
        body = labels.astype(np.uint8).tobytes()
        return self.client.post("/token/correction", query_string=parameters, data=body, headers=ORIGIN)


@pytest.fixture
def out(tmp_path):
    archives.add_ranked(tmp_path, 3, empties=1)
    archives.add_clip(tmp_path, "clip.avi", [0.9, 0.7, 0.8])
    archives.add_volume(tmp_path, "volume.nii.gz", [0, 0.9, 0.7])
    return archives.score(tmp_path, report=False)


@pytest.fixture
def page(out):
    with Store(out) as store:
        page = Page(out, store)
        yield page
        page.session.close()


def lesion_only():
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    labels[LESION] = 1
    return labels


def exported(out, take="accepted"):
    labels = reviewed_labels(out, take)
    assert all(path.is_file() for path in labels.files.values())
    return {
        (image.source, image.frame): (
            image.mark,
            paint(image.shapes, [labels.classes.index(s.name) + 1 for s in image.shapes], (HEIGHT, WIDTH)),
        )
        for image in labels.images
    }


def test_it_needs_the_token_its_own_host_and_its_own_origin(page, out):
    body = {"targets": [[page.keys["m000.png", None], None]], "verdict": "accept", "reviewer": "x"}
    assert page.client.get("/token/").status_code == 200
    assert page.client.get("/token/", headers={"Host": "127.0.0.1:9000"}).status_code == 200
    refused = [
        page.client.get("/"),
        page.client.get("/tokén/"),
        page.client.get("/token/", headers={"Host": "example.invalid"}),
        page.client.get("/token/decisions", headers={"Origin": "http://example.invalid"}),
        page.client.post("/token/decisions", json=body),
        page.client.post("/token/decisions", json=body, headers={"Origin": "http://localhost:1"}),
        page.client.post("/other/decisions", json=body, headers=ORIGIN),
    ]
    assert {response.status_code for response in refused} == {403} and stored(out) == {}


def test_it_serves_no_file_by_name_and_explains_bad_requests(page, out):
    save(out / "figures/mine.png", archives.grey(0))
    for name in (
        "run.json",
        "decisions.sqlite",
        "masks/m000.png.png",
        "figures/mine.png",
        "figures/../run.json",
    ):
        assert page.client.get(f"/token/{name}").status_code == 404
    for row in ('["../in/m000.png"]', "[[", "../run.json"):
        assert page.client.get("/token/scan", query_string={"row": row}).status_code == 409
    assert page.get("scan", "volume.nii.gz", slice=3).text == "it has no slice 3"
    assert page.decide("m000.png", "corrected").status_code == 400
    assert "pixels" in page.correct("m000.png", np.zeros((3, 3))).text
    assert "no class" in page.correct("m000.png", lesion_only() * 2).text
    assert stored(out) == {}


def test_pictures_come_from_the_archive_at_their_true_pixels(page, tmp_path):
    assert not (tmp_path / "out/previews").exists()
    assert (page.pixels("scan", "m001.png") == archives.grey(1)).all()
    assert (page.pixels("mask", "m001.png") == (archives.probabilities(1) * 255)).all()
    assert (page.pixels("scan", "clip.avi", 2) == frames_of(tmp_path / "in/clip.avi")[1][2]).all()
    assert [page.pixels("mask", "volume.nii.gz", slice=index).any() for index in range(3)] == [
        False,
        True,
        True,
    ]
    nothing, sure, unsure = page.get("entropy-by-slice", "volume.nii.gz").json
    assert nothing is None and (sure, unsure) == pytest.approx((0.325, 0.611), abs=0.005)


def test_the_truth_and_the_figures_of_an_evaluation_are_served(tmp_path):
    archives.add_ranked(tmp_path, 1)
    save(tmp_path / "in/m000_mask.png", lesion_only() * 255)
    uctk.evaluate_folder(tmp_path / "in", tmp_path / "out", predictions=tmp_path / "predictions")
    with Store(tmp_path / "out") as store:
        page = Page(tmp_path / "out", store)
        assert (page.pixels("truth", "m000.png") == lesion_only() * 255).all()
        assert page.client.get("/token/figures/reliability.png").data.startswith(b"\x89PNG")


def test_frames_come_in_any_order_through_a_small_window(out, tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_WINDOW_PIXELS", 1)
    expected = frames_of(tmp_path / "in/clip.avi")[1]
    reader = frames.FrameReader()
    for index in (2, 0, 1, 1, 0):
        assert (reader.load(Item(tmp_path / "in", "clip.avi"), index) == expected[index]).all()


def test_a_mask_or_image_that_has_changed_is_neither_shown_nor_decided(page, out, tmp_path):
    page.decide("m002.png", "accept")
    save(tmp_path / "in/m000.png", archives.grey(77))
    assert "image has changed" in page.get("scan", "m000.png").text
    archives.predict(tmp_path, "m001.png", lesion_only() * 0.9)
    archives.score(tmp_path, report=False)
    for path in ("m000.png", "m001.png"):
        assert page.decide(path, "accept").status_code == 409
    assert page.get("mask", "m001.png").status_code == 409 and stored(out) == {"m002.png": "accept"}
    new_row = next(row for row in Results(out).rows if row.path == "m001.png")
    assert new_row.mask_hash in page.client.get("/token/").text


def test_corrections_lie_beside_the_models_masks_and_outlast_an_overwrite(page, out, tmp_path):
    model_mask = (out / "masks/m000.png.png").read_bytes()
    page.correct("m000.png", lesion_only())
    page.decide("m000.png", "accept")
    page.correct("m001.png", archives.probabilities(1))
    page.decide("m002.png", "reject")
    page.decide("e000.png", "accept")
    page.decide("clip.avi", "accept", frame=1)
    page.session.publish()
    assert (out / "masks/m000.png.png").read_bytes() == model_mask
    reasons = {row["path"]: (row["status"], row["reason"]) for row in table(out / "scores.csv")}
    assert reasons["m000.png"] == ("review", "corrected by day shift")
    assert reasons["m001.png"] == reasons["e000.png"] == ("ok", "accepted by day shift")

    archives.score(tmp_path, report=True, overwrite=True)
    assert (np.asarray(Image.open(out / "corrections/m000.png.png")) == lesion_only() * 255).all()
    labels = exported(out)
    assert {place: mark for place, (mark, _) in labels.items()} == {
        ("m000.png", None): "corrected",
        ("m001.png", None): "accepted",
        ("e000.png", None): "accepted",
        ("clip.avi", 1): "accepted",
    }
    assert (labels["m000.png", None][1] == lesion_only()).all() and not labels["e000.png", None][1].any()
    assert ("m002.png", None) in exported(out, "fix") and not labels.keys() & exported(out, "fix").keys()


def test_a_volume_is_accepted_with_all_its_slices_and_rejected_with_any(page, out):
    for index, verdict, overall in ((0, "accept", None), (1, "reject", "reject"), (2, "accept", "reject")):
        page.decide("volume.nii.gz", verdict, index=index)
        assert stored(out).get("volume.nii.gz") == overall
    page.correct("volume.nii.gz", lesion_only(), index=1)
    slices = exported(out)
    assert [mark for mark, _ in slices.values()] == ["corrected"] * 3
    assert [bool(slices["volume.nii.gz", index][1][SPECK].any()) for index in range(3)] == [
        False,
        False,
        True,
    ]


def test_a_picture_of_two_classes_needs_each_of_its_masks_accepted(tmp_path):
    save(tmp_path / "in/a.png", archives.grey(0))
    labels = lesion_only()
    labels[SPECK] = 2
    archives.predict(tmp_path, "a.png", np.eye(4, dtype=np.float32)[labels] * 0.8 + 0.05)
    out = archives.score(tmp_path)
    with Store(out) as store:
        session = RunSession(ScoredRun(Results(out)), store)
        rows = {row.class_name: row for row in session.source.rows}
        first, second, _ = (rows[name] for name in session.source.classes)
        session.decide([(first.key, None)], "accept", "x")
        with pytest.raises(uctk.UctkError, match="certified or accepted"):
            exported(out)
        labels[SPECK] = 0
        labels[:3, :3] = 2
        session.correct(second, 0, (labels & 2).tobytes(), "x")
        session.close()
    mark, mask = exported(out)["a.png", None]
    assert mark == "corrected" and (mask == labels).all()


def test_tabs_of_an_audit_get_different_rows_and_none_that_has_changed(page, tmp_path):
    page.client.post("/token/audit", json={"seed": 0}, headers=ORIGIN)
    steps = [page.client.post(f"/token/audit/step?tab={tab}", headers=ORIGIN).json for tab in "aba"]
    first, other, again = (json.dumps(step["next"][0]) for step in steps)
    assert first == again != other
    changed = json.loads(first)[0]
    with (tmp_path / "in" / changed).open("ab") as file:
        file.write(b"more")
    step = page.client.post("/token/audit/step?tab=a", headers=ORIGIN).json
    assert step["next"] and changed not in [path for path, *_ in step["next"]]


def test_a_port_in_use_and_a_folder_without_results_are_explained(out, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Leave out --port" in cli("review", out, "--port", taken.getsockname()[1], code=2)
    assert "holds no results" in cli("review", tmp_path / "in", code=2)
