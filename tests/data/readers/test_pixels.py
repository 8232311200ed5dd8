"""What a value means is decided once for a file, and never by one pixel or one frame."""

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from tests.data.readers.support import CINE, IMAGE, dataset, difference, write_enhanced, write_nifti
from tests.support import frames_of, save, write_dicom
from uctk import InputError
from uctk.data.readers.pixels import to_uint8


@pytest.mark.parametrize("seed", range(30))
def test_stray_pixels_change_no_other_pixel(seed):
    random = np.random.default_rng(seed)
    factor, dtype = [(1, "u2"), (4, "u2"), (16, "u2"), (16, "i4"), (1 / 255, "f4"), (1, "f8")][seed % 6]
    stored = (IMAGE.astype(float) * factor).astype(dtype)
    strays = random.choice(IMAGE.size, random.integers(1, 10), replace=False)
    wild = [65535, 4100, 300] + ([np.nan, np.inf, -5, 1e9, 1.0000001] if dtype[0] == "f" else [])
    stored.flat[strays] = random.choice(wild, len(strays))
    assert (np.delete(to_uint8(stored), strays) == np.delete(IMAGE, strays)).all()


def test_floats_that_overshoot_are_not_darkened(tmp_path):
    for top in (1.0000001, 1.05):
        stored = (IMAGE / 255).astype(np.float32)
        stored[:10] = top
        _, (pixels,) = frames_of(save(tmp_path / "a.tif", stored))
        assert (pixels[10:] == IMAGE[10:]).all() and (pixels[:10] == 255).all()


def test_text_drawn_at_full_scale_does_not_darken_a_12_bit_picture():
    stored = IMAGE.astype(np.uint16) * 16
    stored[:8] = 65535
    assert (to_uint8(stored)[8:] == IMAGE[8:]).all()


def test_a_picture_of_signed_values_is_an_error(tmp_path):
    with pytest.raises(InputError, match="pixel values run from"):
        frames_of(save(tmp_path / "a.tif", (IMAGE / 128 - 1).astype(np.float32)))


def write_tiff(path, frames):
    return save(
        path, frames[0], save_all=True, append_images=[Image.fromarray(frame) for frame in frames[1:]]
    )


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.tif", write_tiff),
        ("a.nii", lambda path, frames: write_nifti(path, frames.T[:, :, None])),
        ("a.dcm", lambda path, frames: write_dicom(path, frames, frames=len(frames))),
    ],
)
def test_all_frames_of_a_deep_clip_share_one_scale(tmp_path, name, write, stride):
    shown = np.stack([IMAGE // 8, IMAGE, IMAGE // 8, IMAGE])
    stored = shown.astype(np.uint16) * 16
    stored[1, 0, 0] = 4100
    shown[1, 0, 0] = 255
    assert (frames_of(write(tmp_path / name, stored), stride)[1] == shown[::stride]).all()


@pytest.mark.parametrize(
    "tags",
    [
        {"WindowCenter": 512, "WindowWidth": 1024},
        {"WindowCenter": [300, 2000], "WindowWidth": [401, 4000]},
        {
            "WindowCenter": 40,
            "WindowWidth": 400,
            "RescaleSlope": 2,
            "RescaleIntercept": -1000,
            "Modality": "CT",
        },
        {"WindowCenter": 400, "WindowWidth": 300, "VOILUTFunction": "SIGMOID"},
        {"WindowCenter": 400, "WindowWidth": 30, "VOILUTFunction": "LINEAR_EXACT"},
    ],
)
@pytest.mark.parametrize("colour", ["MONOCHROME1", "MONOCHROME2"])
def test_the_window_is_applied_as_pydicom_does(tmp_path, tags, colour):
    path = write_dicom(tmp_path / "a.dcm", IMAGE.astype(np.uint16) * 4, colour, **tags)
    data = pydicom.dcmread(path)
    black, white = apply_voi_lut(np.array([-1e4, 1e4]), data)
    expected = (
        (apply_voi_lut(apply_modality_lut(data.pixel_array, data), data) - black) / (white - black) * 255
    )
    assert (
        np.abs(frames_of(path)[1][0] - (255 - expected if colour == "MONOCHROME1" else expected)).max() < 0.51
    )


def test_a_table_may_stand_for_the_window(tmp_path):
    table = dataset(LUTDescriptor=[256, 100, 12])
    table.add_new("LUTData", "US", np.rint(np.arange(256) * 4095 / 255).astype(int).tolist())
    path = write_dicom(tmp_path / "a.dcm", IMAGE.astype(np.uint16) + 100, VOILUTSequence=[table])
    assert (frames_of(path)[1][0] == IMAGE).all()


@pytest.mark.parametrize("width", [0, 1, None])
def test_a_placeholder_is_no_window(tmp_path, width):
    assert (
        frames_of(write_dicom(tmp_path / "a.dcm", IMAGE, WindowCenter=0, WindowWidth=width))[1] == IMAGE
    ).all()


def test_an_enhanced_file_has_its_window_in_a_functional_group(tmp_path):
    window = [dataset(WindowCenter=1128, WindowWidth=256)]
    path = write_enhanced(tmp_path / "a.dcm", CINE.astype(np.uint16) + 1000, FrameVOILUTSequence=window)
    assert (frames_of(path)[1] == CINE).all()


def test_an_mr_clip_is_stretched_as_a_whole(tmp_path):
    stored = np.stack([IMAGE, IMAGE]).astype(np.uint16) * np.array([4, 2], np.uint16)[:, None, None]
    bright, dark = frames_of(write_dicom(tmp_path / "a.dcm", stored, frames=2, Modality="MR"))[1]
    assert bright.max() == 255 and dark.mean() < 0.6 * bright.mean()


@pytest.mark.parametrize(("keyword", "dtype"), [("FloatPixelData", "<f4"), ("DoubleFloatPixelData", "<f8")])
def test_dicom_may_hold_floats(tmp_path, keyword, dtype):
    data = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", IMAGE))
    del data.PixelData, data.BitsStored, data.HighBit, data.PixelRepresentation
    data.update(
        {"BitsAllocated": np.dtype(dtype).itemsize * 8, keyword: (IMAGE / 255).astype(dtype).tobytes()}
    )
    data.save_as(tmp_path / "a.dcm")
    assert difference(frames_of(tmp_path / "a.dcm")[1][0], IMAGE) == 0
