import os

import pytest

from tests.data.datasets.support import FIRST, speckle
from tests.support import cli, save, small_phantom, table, write_phantoms
from uctk import UctkError
from uctk.data.datasets.discover import discover
from uctk.data.datasets.walk import MAX_DEPTH
from uctk.settings import InputSettings


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def pairs(root, source=".", masks=None, **settings):
    items = discover(root / source, InputSettings(**settings), masks and root / masks, labelled=True).items
    return {
        item.name: [(item.root / mask).relative_to(root).as_posix() for mask in item.masks] for item in items
    }


@pytest.mark.parametrize(
    "layout",
    [
        {"benign/b (1).png": ["benign/b (1)_mask.png", "benign/b (1)_mask_1.png"], "benign/b (10).png": []},
        {"case1.jpg": ["case1_other1.png", "case1_tumor.png"], "liver_tumor.png": []},
        {"000_HC.jpg": ["000_HC_Annotation.png"], "p_frame01.nii.gz": ["p_frame01_gt.nii.gz"]},
        {"image/1.jpg": ["mask/1.PNG"], "image/2.jpg": ["mask/2_mask.png"]},
        {"test-image/0.jpg": ["test-mask/0.jpg"], "trainval-image/0.jpg": ["trainval-mask/0.jpg"]},
        {"images/train/a.jpg": ["labels/train/a.png"], "images/val/a.jpg": ["labels/val/a.png"]},
        {"a.jpg": ["masks/a.jpg.png"], "a.png": ["masks/a.png.png"]},
        {"imagesTr/a_0000.nii.gz": ["labelsTr/a.nii.gz"]},
        {"JPEGImages/a.jpg": ["SegmentationClass/a.png"]},
        {"c1/imaging.nii.gz": ["c1/segmentation.nii.gz"], "c2/1_img.mha": ["c2/1_mask.nrrd"]},
        {"a.nrrd": ["a.seg.nrrd"], "b.dcm": ["b_mask.nii.gz"]},
        {"UP.png": ["UP_mask.png"], "up.png": ["up_mask.png"]},
        {"images/UP.png": ["masks/UP.png"], "images/up.png": ["masks/up.png"]},
        {"images/P/a.png": ["masks/P/a.png"], "images/p/a.png": ["masks/p/a.png"]},
        {"a.png": ["mask_a.png"], "Test_Image_1.png": ["mask_1.png"], "Test_Image_11.png": []},
        {"Images/bus_0001-l.png": ["Masks/mask_0001-l.png"], "Images/bus_0001-r.png": []},
        {"a.png": ["a_mask.png"], "p2_1.png": [], "mask_1.png": []},
    ],
)
def test_public_layouts_pair_up(tmp_path, layout):
    assert pairs(tree(tmp_path, *layout, *(mask for masks in layout.values() for mask in masks))) == layout


def test_masks_outside_the_input(tmp_path):
    tree(tmp_path, "images/a.png", "masks/a.png", "truth/a.bmp", "images/drawn/a.tif")
    assert pairs(tmp_path, "images")["a.png"] == ["masks/a.png"]
    assert pairs(tmp_path, "images", "truth")["a.png"] == ["truth/a.bmp"]
    assert pairs(tmp_path, "images", "images/drawn") == {"a.png": ["images/drawn/a.tif"]}


def test_own_suffixes_single_files_and_folders_of_frames(tmp_path):
    tree(tmp_path, "a.png", "a-roi.png", "c.mp4", "c_mask/000003.png", "c_mask/000007.png")
    assert pairs(tmp_path, mask_suffix=("-roi",)) == {"a.png": ["a-roi.png"], "c.mp4": ["c_mask"]}
    assert pairs(tmp_path, "a.png", mask_suffix=("-roi",)) == {"a.png": ["a-roi.png"]}


def test_a_mask_that_fits_two_images_is_not_guessed_at(tmp_path):
    items = discover(tree(tmp_path, "a.png", "a.jpg", "a_mask.png"), InputSettings(), labelled=True).items
    assert all("fits another image" in item.problem for item in items)


def test_what_is_left_out_is_counted_and_loops_end(tmp_path):
    tree(
        tmp_path, "in/s/a.PNG", "in/s/a_mask.png", "in/._a.png", "in/.git/b.png", "in/notes.txt", "far/c.png"
    )
    (tmp_path / "in/s/IM0001").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "in/s/loop").symlink_to(tmp_path / "in")
    (tmp_path / "in/again").symlink_to(tmp_path / "in/s")
    (tmp_path / "in/linked").symlink_to(tmp_path / "far")
    (tmp_path / "in/self").symlink_to(tmp_path / "in/self")
    listing = discover(tmp_path / "in", InputSettings())
    assert [item.name for item in listing.items] == ["linked/c.png", "s/IM0001", "s/a.PNG"]
    assert listing.left_out == {"masks": 1, "hidden": 2, "other files": 2}


def test_numbered_volumes_are_channels_only_where_that_is_clear(tmp_path):
    tree(tmp_path, "x/a_0000.nii", "x/a_0001.nii", "imagesTs/a_0000.nii", "imagesTs/a_0001.nii")
    assert len(discover(tmp_path / "x", InputSettings(), channels=1).items) == 2
    for folder, channels in (("x", 2), ("imagesTs", None)):
        assert [
            i.more_channels for i in discover(tmp_path / folder, InputSettings(), channels=channels).items
        ] == [("a_0001.nii",)]


def test_nothing_to_do_is_an_error(tmp_path):
    with pytest.raises(UctkError, match="holds no images"):
        discover(tmp_path, InputSettings())
    with pytest.raises(UctkError, match="--masks"):
        pairs(tree(tmp_path, "a.png"))


def test_patterns_take_the_place_of_the_usual_names(tmp_path):
    tree(tmp_path, "us1-b.png", "roi1-b.png", "us1-b_gt.png", "x.png", "x (drawn 2).png")
    assert pairs(tmp_path, mask_pattern=("us*=roi*", "* (drawn *).png")) == {
        "us1-b.png": ["roi1-b.png"],
        "us1-b_gt.png": [],
        "x.png": ["x (drawn 2).png"],
    }
    with pytest.raises(UctkError, match="mask-pattern takes"):
        pairs(tmp_path, mask_pattern=("roi",))


def test_a_prefix_that_fits_two_images_is_not_guessed_at(tmp_path):
    tree(tmp_path, "left_1.png", "right_1.png", "mask_1.png")
    items = discover(tmp_path, InputSettings(), labelled=True).items
    assert all("mask_1.png fits another image" in item.problem for item in items)


def names(source, **settings):
    return [item.name for item in discover(source, InputSettings(**settings)).items]


@pytest.mark.parametrize("ending", ["png", "jpg", "bmp"])
def test_no_scan_is_left_out_for_its_name(tmp_path, ending):
    scans = [f"{stem}.{ending}" for stem in ("gt_p01", "labels/p01", "p01", "p01_other", "p01_tumor")]
    for seed, name in enumerate(scans):
        save(tmp_path / name, speckle(seed) // 8 if seed % 2 else small_phantom(seed)[0])
    for stem in ("p01_mask", "p01_tumor_mask", "masks/p01", "masks/gone"):
        save(tmp_path / f"{stem}.{ending}", 255 * FIRST)
    (tmp_path / "p01_tumor2.png").write_bytes(b"cut short")
    assert names(tmp_path) == [*scans, "p01_tumor2.png"]


def test_only_what_uctk_wrote_is_left_out_of_its_folder(tmp_path, model):
    write_phantoms(tmp_path, [1])
    cli("score", tmp_path, "--model", model, "-o", tmp_path)
    written = sum(path.is_file() and ".uctk" not in path.parts for path in tmp_path.rglob("*")) - 2
    own = ["figures/scan.png", "p1.png", "previews/scan.png", "review/1/scan.png", "review/scan.png"]
    for name in own:
        save(tmp_path / name, speckle())
    listing = discover(tmp_path, InputSettings())
    assert [item.name for item in listing.items] == own
    assert listing.left_out == {"masks": 1, "written by uctk": written}


def test_a_folder_that_cannot_be_listed_is_an_error_row(tmp_path, model, monkeypatch):
    source = write_phantoms(tmp_path / "in", [1])
    (source / "lost+found").mkdir()
    deepest = source / "/".join("d" * MAX_DEPTH)
    save(deepest / "a.png", speckle())
    save(deepest / "d/d/b.png", speckle())
    scandir = os.scandir

    def guarded(path):  # Permissions do not hold for root.
        if str(path).endswith("lost+found"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    cli("score", source, "--model", model, "-o", tmp_path / "out", code=1)
    rows = table(tmp_path / "out/scores.csv")
    errors = sorted(row["reason"] for row in rows if row["status"] == "error")
    assert len(rows) == 4
    assert errors == [
        "the folder cannot be read: Permission denied",
        "the folder lies deeper than the limit of 100 folders",
    ]


def test_scores_csv_lists_a_latin_1_name_so_that_files_finds_it(tmp_path, model):
    name = os.fsdecode(b"caf\xe9.png")
    save(tmp_path / "in" / name, speckle())
    cli("score", tmp_path / "in", "--model", model, "-o", tmp_path / "out")
    save(tmp_path / "in/other.png", speckle())
    assert names(tmp_path / "in", files=str(tmp_path / "out/scores.csv")) == [name]
