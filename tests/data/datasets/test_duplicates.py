import cv2
import numpy as np
import pytest

from tests.support import cli, save, small_phantom, table, write_dicom, write_phantoms
from uctk import UctkError, find_duplicates
from uctk.data.augment import smooth_noise
from uctk.data.datasets import duplicates, patients
from uctk.data.datasets.discover import discover
from uctk.settings import GroupSettings, InputSettings


def groups(folder, **settings):
    items = discover(folder, InputSettings()).items
    found = patients.independent_groups(items, GroupSettings(**settings))
    return sorted(
        sorted(item.name for item, g in zip(items, found, strict=True) if g == own) for own in set(found)
    )


def test_a_resized_darker_annotated_copy_is_found(tmp_path):
    write_phantoms(tmp_path / "in", [1, 2, 3, 5])
    copy = cv2.resize(small_phantom(2)[0] // 4 * 3, (150, 110))
    save(tmp_path / "in/copy.jpg", cv2.line(copy, (30, 30), (90, 60), 255))
    cli("duplicates", tmp_path / "in", "-o", tmp_path / "pairs.csv")
    assert [(row["a"], row["b"]) for row in table(tmp_path / "pairs.csv")] == [("copy.jpg", "p2.png")]


@pytest.mark.parametrize("black", [0, 16])
def test_a_shared_black_frame_is_no_likeness(tmp_path, black):
    for seed in range(4):
        tissue = 120 + 20 * smooth_noise((96, 112), 12, 8, np.random.default_rng(seed))
        save(tmp_path / f"{seed}.png", np.pad(tissue.astype(np.uint8), 24, constant_values=black))
    assert find_duplicates(tmp_path) == []


def test_large_sets_are_searched_without_comparing_all_pairs(monkeypatch):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((10_000, 256), np.float32)
    vectors[5000:5200] = vectors[:200] + 0.6 * vectors[5000:5200]  # a similarity of about 0.86
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    compared, leaves = [], duplicates._leaves
    monkeypatch.setattr(
        duplicates, "_leaves", lambda *a: (compared.append(len(leaf)) or leaf for leaf in leaves(*a))
    )
    found = set(duplicates.similar_pairs(np.hstack([vectors, vectors])))
    assert found <= {(i, 5000 + i) for i in range(200)} and len(found) >= 198
    assert max(compared) <= 128


def test_patients_and_twins_form_chains(tmp_path):
    for name, seed in {"a1": 1, "a2": 2, "b1": 2, "b2": 3, "c1": 5}.items():
        save(tmp_path / f"{name}.png", small_phantom(seed)[0])
    assert groups(tmp_path, group_pattern="^(.)") == [["a1.png", "a2.png", "b1.png", "b2.png"], ["c1.png"]]
    with pytest.raises(UctkError, match=r"no patient for c1\.png"):
        groups(tmp_path, group_pattern="^([ab])")


def test_dicom_files_are_grouped_by_their_patient(tmp_path):
    for seed, patient in ((1, "x"), (2, "x"), (3, "y")):
        write_dicom(tmp_path / f"{seed}.dcm", small_phantom(seed)[0], PatientID=patient)
    assert groups(tmp_path) == [["1.dcm", "2.dcm"], ["3.dcm"]]


def test_the_published_busi_duplicates_are_found(shared):
    known = {frozenset(row.values()) for row in table(shared / "data/busi-duplicates.csv")}
    found = {frozenset(pair[:2]) for pair in find_duplicates(shared / "data/busi")}
    assert len(found & known) >= 0.8 * len(known) and len(found - known) < 0.1 * len(known)


@pytest.mark.parametrize("count", [300, 5000])
def test_a_clips_frames_give_a_bounded_number_of_pairs(count):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal(256, np.float32) + 0.2 * rng.standard_normal((count, 256), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    signatures = np.hstack([vectors, vectors])
    pairs = duplicates.similar_pairs(signatures)
    first, second = np.array(list(pairs)).T
    assert np.bincount(first).max() == duplicates.MAX_MATCHES == (first == 0).sum()
    assert (first < second).all() and len({*first, *second}) == count
    assert list(pairs.values()) == pytest.approx((vectors[first] * vectors[second]).sum(1), abs=1e-5)
    if count == 300:
        closest = 1 + np.argsort(vectors[1:] @ -vectors[0])[: duplicates.MAX_MATCHES]
        assert set(second[first == 0]) == set(closest)
    assert not patients.join_groups(list(map(str, range(count))), signatures).any()


def test_files_whose_signatures_are_given_are_not_read_again(tmp_path):
    items = discover(write_phantoms(tmp_path, [1, 2, 3]), InputSettings()).items
    given = {"p1.png": duplicates.signature(small_phantom(3)[0])}
    assert patients.independent_groups(items, GroupSettings(), signatures=given).tolist() == [0, 1, 0]
