import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import frames_of, save, small_phantom, write_dicom, write_video
from uctk import InputError
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.image import is_lossy, open_image

IMAGE = small_phantom(1)[0]
TWELVE_BITS = np.rint(IMAGE * (4095 / 255)).astype(np.uint16)
OPAQUE = np.full_like(IMAGE, 255)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(path, np.rot90(IMAGE), exif=exif)


def reversed_palette(path):
    picture = Image.fromarray(255 - IMAGE).convert("P")
    picture.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    save(path, picture)


WRITERS = {
    "grey.png": lambda path: save(path, IMAGE),
    "GREY.BMP": lambda path: save(path, IMAGE),
    "gråskala 超声.tiff": lambda path: save(path, IMAGE),
    "deep.png": lambda path: save(path, IMAGE.astype(np.uint16) * 257),
    "deep.tif": lambda path: save(path, IMAGE.astype(np.uint16) << 8),
    "twelve.png": lambda path: save(path, TWELVE_BITS),
    "twelve-rgb.png": lambda path: cv2.imwrite(str(path), np.dstack([TWELVE_BITS] * 3)),
    "twelve-rgb.tif": lambda path: cv2.imwrite(str(path), np.dstack([TWELVE_BITS] * 3)),
    "float.tif": lambda path: save(path, (IMAGE / 255).astype(np.float32)),
    "rgb.png": lambda path: save(path, np.dstack([IMAGE] * 3)),
    "rgba.png": lambda path: save(path, np.dstack([IMAGE] * 3 + [OPAQUE])),
    "alpha.png": lambda path: save(path, np.dstack([IMAGE, OPAQUE])),
    "palette.png": reversed_palette,
    "still.gif": reversed_palette,
    "turned.png": turned,
    "turned.tif": turned,
    "lossless.webp": lambda path: save(path, IMAGE, lossless=True),
    "grey.pgm": lambda path: save(path, IMAGE),
    "grey.jp2": lambda path: save(path, IMAGE),
    "twelve-rgba.png": lambda path: cv2.imwrite(
        str(path), np.dstack([TWELVE_BITS] * 3 + [OPAQUE * np.uint16(257)])
    ),
    "no extension": lambda path: save(path, IMAGE, format="PNG"),
    "really-dicom.png": lambda path: write_dicom(path, IMAGE),
    "really-png.dcm": lambda path: save(path, IMAGE, format="PNG"),
    "really-png.jpg": lambda path: save(path, IMAGE, format="PNG"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_one_picture_reads_the_same_however_it_is_stored(tmp_path, name):
    WRITERS[name](tmp_path / name)
    scan, (pixels,) = frames_of(tmp_path / name)
    assert scan.kind == "image"
    assert (ResizeTransform.of(scan.geometry, IMAGE.shape, None).resize_image(pixels, 1)[0] == IMAGE).all()


def test_a_turned_jpeg_is_upright(tmp_path):
    turned(tmp_path / "a.jpg")
    scan, (pixels,) = frames_of(tmp_path / "a.jpg")
    assert scan.geometry.shape == IMAGE.shape and np.abs(pixels - IMAGE.astype(int)).mean() < 8


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp", "a.tif"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
def test_a_truncated_file_is_an_error(tmp_path, name, kept):
    whole = save(tmp_path / name, IMAGE).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(InputError):
        frames_of(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_001, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    data = bytearray(save(tmp_path / "a.png", IMAGE).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match="100 megapixels"):
        frames_of(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["clip.gif", "clip.tif", "clip%03d é.avi"])
def test_clips_heed_the_stride(tmp_path, name):
    frames = [np.full((48, 64), 30 * i, np.uint8) for i in range(7)]
    if name.endswith(".avi"):
        write_video(tmp_path / "plain.avi", frames).rename(tmp_path / name)
    else:
        save(
            tmp_path / name, frames[0], save_all=True, append_images=[Image.fromarray(f) for f in frames[1:]]
        )
    scan, read = frames_of(tmp_path / name, stride=3)
    assert scan.kind == "clip" and [frame.mean() for frame in read] == pytest.approx([0, 90, 180], abs=3)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    ("name", "options", "lossy"),
    [
        ("a.png", {}, False),
        ("a.jfif", {}, True),
        ("a.jpg", {"progressive": True, "subsampling": 1}, True),
        ("a.webp", {}, True),
        ("a.webp", {"lossless": True}, False),
    ],
)
def test_the_fast_decoders_give_the_pixels_of_pillow(tmp_path, name, options, lossy, mode):
    colour = Image.fromarray(np.dstack([IMAGE, IMAGE // 2, 255 - IMAGE])[:95, :109])
    path = save(tmp_path / name, colour.convert(mode), **options)
    scan, (pixels,) = frames_of(path)
    with open_image(path) as picture:
        assert is_lossy(picture) == lossy and np.array_equal(pixels, picture)
    assert np.array_equal(next(scan.frames(1)).load(), pixels)


def test_a_tiny_file_of_deep_colour_is_refused_from_its_header(tmp_path):
    data = bytearray(cv2.imencode(".png", np.dstack([TWELVE_BITS] * 3))[1])
    data[16:24] = struct.pack(">II", 9000, 9000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match="486 MB, over the limit"):
        frames_of(tmp_path / "a.png")


def test_a_tiny_gif_of_many_huge_frames_is_refused(tmp_path):
    dots = [Image.new("L", (1, 1), value) for value in range(200)]
    data = bytearray(save(tmp_path / "a.gif", dots[0], save_all=True, append_images=dots[1:]).read_bytes())
    data[6:10] = struct.pack("<HH", 9999, 9999)
    (tmp_path / "a.gif").write_bytes(data)
    with pytest.raises(InputError, match="pixels for a byte"):
        frames_of(tmp_path / "a.gif")


def test_a_video_that_ends_early_says_so(tmp_path):
    path = write_video(tmp_path / "a.avi", [IMAGE] * 40)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="of its 40 frames"):
        frames_of(path)
