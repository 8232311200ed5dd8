import pytest

from uctk import UctkError
from uctk.data.datasets.discover import discover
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
