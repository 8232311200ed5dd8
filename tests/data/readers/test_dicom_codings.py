"""DICOM as archives hold it."""

import io
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.pixels import convert_color_space

from tests.data.readers.support import CINE, IMAGE, dataset, difference, ffmpeg, needs, write_coded
from tests.support import frames_of, write_dicom
from uctk import InputError
from uctk.data.readers.scans import sniff

GREY = np.dstack([IMAGE] * 3)
TINTED = (GREY * (1, 0.85, 0.65)).astype(np.uint8)
DOPPLER = GREY.copy()
DOPPLER[20:50, 30:60] = 220, 30, 10
DOPPLER[50:70, 30:60] = 10, 60, 230
PICTURES = pytest.mark.parametrize("picture", [GREY, TINTED, DOPPLER], ids=["grey", "tinted", "doppler"])
TWELVE_BITS = {"like": IMAGE.astype(np.uint16), "BitsStored": 12, "HighBit": 11}


def ybr(picture):
    return convert_color_space(picture, "RGB", "YBR_FULL")


@PICTURES
@pytest.mark.parametrize("tagged_planar", [0, 1])
@pytest.mark.parametrize("tag", ["RGB", "YBR_FULL", "YBR_FULL_422"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, ybr])
def test_uncompressed_colour_is_read_whatever_its_tags(
    tmp_path, picture, convert, planar, tag, tagged_planar
):
    stored = convert(picture).transpose(2, 0, 1) if planar else convert(picture)
    tags = {"PhotometricInterpretation": tag, "PlanarConfiguration": tagged_planar}
    path = write_dicom(tmp_path / "a.dcm", picture, "RGB", PixelData=stored.tobytes(), **tags)
    assert difference(frames_of(path)[1][0], picture) < 0.6


def jpeg(picture, **options):
    """With no JFIF or Adobe segment, as is usual in DICOM."""
    coded = io.BytesIO()
    Image.fromarray(picture).save(coded, "JPEG", quality=97, **options)
    data = coded.getvalue()
    return data[:2] + data[4 + int.from_bytes(data[4:6]) :]


@PICTURES
@pytest.mark.parametrize("tag", ["RGB", "YBR_FULL", "YBR_FULL_422", "YBR_PARTIAL_422"])
@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"keep_rgb": True}], ids=str)
def test_jpeg_colour_is_read_whatever_its_tags(tmp_path, picture, tag, options):
    coded = [jpeg(picture, **options)]
    path = write_coded(tmp_path / "a.dcm", coded, uid.JPEGBaseline8Bit, picture, tag, PlanarConfiguration=1)
    (still,) = frames_of(path)[1]
    clip = write_coded(tmp_path / "b.dcm", coded * 2, uid.JPEGBaseline8Bit, picture, tag)
    assert difference(still, picture) < 2.5 and difference(frames_of(clip)[1][1], still) < 0.01


@PICTURES
@pytest.mark.parametrize("tag", ["RGB", "YBR_FULL"])
@pytest.mark.parametrize("convert", [np.asarray, ybr])
@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda samples: imagecodecs.jpeg2k_encode(samples, codecformat="j2k")),
        (
            uid.JPEGLosslessSV1,
            lambda samples: imagecodecs.jpeg8_encode(
                samples, lossless=True, colorspace="RGB", outcolorspace="RGB"
            ),
        ),
    ],
)
def test_lossless_colour_is_read_whatever_its_tags(tmp_path, picture, tag, convert, syntax, encode):
    path = write_coded(tmp_path / "a.dcm", [encode(convert(picture))], syntax, picture, tag)
    assert difference(frames_of(path)[1][0], picture) < 0.6


@pytest.mark.parametrize("seed", range(12))
def test_right_tags_stand_in_a_colourful_picture(tmp_path, seed):
    random = np.random.default_rng(seed)
    blocks = random.integers(
        0, 256, (*[(1, 1), (8, 1), (1, 8), (3, 8), (16, 16), (64, 96)][seed % 6], 3), np.uint8
    )
    picture = np.asarray(Image.fromarray(blocks).resize((96, 64), Image.Resampling.NEAREST))
    for planar, stored in enumerate([picture, picture.transpose(2, 0, 1)]):
        path = write_dicom(
            tmp_path / "a.dcm", picture, "RGB", PixelData=stored.tobytes(), PlanarConfiguration=planar
        )
        assert (frames_of(path)[1][0] == picture).all()


@pytest.mark.parametrize(
    "name", ["US1_UNCR.dcm", "color-px.dcm", "examples_rgb_color.dcm", "examples_palette.dcm"]
)
def test_real_doppler_is_read_whatever_its_tags(shared, tmp_path, name):
    picture = frames_of(shared / "data/formats/dicom" / name)[1][0]
    for samples in (picture, ybr(picture)):
        for stored in (samples, samples.transpose(2, 0, 1)):
            for colour, planar in [("RGB", 0), ("YBR_FULL", 1)]:
                tags = {"PixelData": stored.tobytes(), "PlanarConfiguration": planar}
                assert (
                    difference(
                        frames_of(write_dicom(tmp_path / "a.dcm", picture, colour, **tags))[1][0], picture
                    )
                    < 0.6
                )


def test_subsampled_colour_is_filled_in(tmp_path):
    samples = ybr(TINTED)
    stored = np.dstack([samples[:, ::2, 0], samples[:, 1::2, 0], samples[:, ::2, 1:]])
    tags = {"PhotometricInterpretation": "YBR_FULL_422", "PixelData": stored.tobytes()}
    assert difference(frames_of(write_dicom(tmp_path / "a.dcm", TINTED, "RGB", **tags))[1][0], TINTED) < 1.5


@pytest.mark.parametrize(
    ("syntax", "coded", "tags", "error"),
    [
        (uid.HTJ2KLossless, imagecodecs.htj2k_encode(IMAGE, reversible=True), {}, 0),
        (
            uid.JPEGExtended12Bit,
            imagecodecs.jpeg8_encode(IMAGE * np.uint16(16), 95, bitspersample=12),
            TWELVE_BITS,
            1,
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode(IMAGE * np.uint16(16)), TWELVE_BITS, 0),
        (uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode(IMAGE, 97) + bytes(100), {}, 1.5),
    ],
    ids=["htj2k", "12-bit jpeg", "12-bit jpeg-ls", "padded jpeg"],
)
def test_rare_codings(tmp_path, syntax, coded, tags, error):
    assert (
        difference(frames_of(write_coded(tmp_path / "a.dcm", [coded], syntax, **tags))[1][0], IMAGE) <= error
    )


@pytest.mark.parametrize(("bits", "stream"), [(8, np.uint8), (12, np.uint16), (16, np.uint16)])
def test_signed_jpeg_ls_keeps_its_sign(tmp_path, bits, stream):
    signed = IMAGE.astype(np.int16) - 128
    coded = imagecodecs.jpegls_encode((signed.view(np.uint16) & (2**bits - 1)).astype(stream))
    tags = {"BitsStored": bits, "WindowCenter": 0, "WindowWidth": 256}
    assert (
        frames_of(write_coded(tmp_path / "a.dcm", [coded], uid.JPEGLSLossless, signed, **tags))[1] == IMAGE
    ).all()


@pytest.mark.parametrize("stated", [None, 1, 6])
def test_frames_are_counted_from_the_data(tmp_path, stated):
    native = write_dicom(tmp_path / "a.dcm", IMAGE, PixelData=CINE.tobytes(), NumberOfFrames=stated)
    coded = [bytes(imagecodecs.jpegls_encode(frame)) for frame in CINE]
    halves = [half for frame in coded for half in (frame[:1000], frame[1000:])]
    for path in (native, write_coded(tmp_path / "b.dcm", halves, uid.JPEGLSLossless, NumberOfFrames=stated)):
        scan, frames = frames_of(path)
        assert scan.kind == "clip" and (frames == CINE).all()


def test_a_truncated_cine_says_how_far_it_got(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", CINE, frames=6)
    path.write_bytes(path.read_bytes()[: -IMAGE.size - 10])
    with pytest.raises(InputError, match="ends after 4 of 6 frames"):
        frames_of(path)


@pytest.mark.parametrize("kept", ["nothing", "meta", "prefix and meta", "preamble"])
@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian]
)
def test_the_preamble_and_file_meta_may_be_missing(tmp_path, syntax, kept):
    data = pydicom.dcmread(write_dicom(tmp_path / "IM1", IMAGE, region=(10, 20, 99, 79)))
    data.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(tmp_path / "IM1", data, enforce_file_format=True)
    whole = (tmp_path / "IM1").read_bytes()
    body = whole[144 + int.from_bytes(whole[140:144], "little") :]
    variants = {
        "nothing": body,
        "meta": whole[132:],
        "prefix and meta": whole[128:],
        "preamble": whole[:132] + body,
    }
    (tmp_path / "IM1").write_bytes(variants[kept])
    scan, frames = frames_of(tmp_path / "IM1")
    assert sniff(tmp_path / "IM1") == "dicom" and (frames == IMAGE).all()
    assert scan.geometry.spacing == pytest.approx((0.5, 0.2))


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.jpegls_encode,
        imagecodecs.jpeg2k_encode,
        lambda frame: imagecodecs.jpeg8_encode(frame, 100),
        lambda frame: imagecodecs.jpeg8_encode(frame, lossless=True),
    ],
)
def test_compressed_frames_need_no_file_meta(tmp_path, encode):
    path = write_coded(tmp_path / "IM1", map(encode, CINE), uid.JPEG2000, NumberOfFrames=6)
    whole = path.read_bytes()
    path.write_bytes(whole[144 + int.from_bytes(whole[140:144], "little") :])
    assert difference(frames_of(path)[1], CINE) < 0.2


@needs("ffmpeg")
@pytest.mark.parametrize(
    ("syntax", "name", "options"),
    [
        (uid.MPEG4HP41, "a.mp4", "-crf 10"),
        (uid.MPEG4HP41F, "a.ts", "-c:v libx264 -crf 10"),
        (uid.MPEG2MPML, "a.m2v", "-q:v 1 -qmin 1 -flags +ildct+ilme"),
    ],
)
def test_video_in_dicom_is_a_clip(tmp_path, syntax, name, options):
    coded = ffmpeg(*options.split(), "-pix_fmt", "yuv420p", tmp_path / name, frames=CINE).read_bytes()
    tags = {"NumberOfFrames": 6, "PixelSpacing": [0.5, 0.2]}
    path = write_coded(
        tmp_path / "a.dcm", [coded[:2000], coded[2000:]], syntax, GREY, "YBR_PARTIAL_420", **tags
    )
    scan, frames = frames_of(path)
    assert (scan.kind, scan.format, scan.geometry.spacing, scan.patient) == (
        "clip",
        "dicom",
        (0.5, 0.2),
        "SECRET-ID",
    )
    assert max(difference(*pair) for pair in zip(frames, CINE, strict=True)) < 4
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"truncated|damaged"):
        frames_of(path)


def test_an_unknown_coding_names_the_remedy(tmp_path):
    path = write_coded(tmp_path / "a.dcm", [b"frame!"], uid.JPEGLSLossless)
    path.write_bytes(path.read_bytes().replace(b"1.2.840.10008.1.2.4.80", b"1.2.840.10008.1.2.4.99"))
    with pytest.raises(InputError, match="Export it again"):
        frames_of(path)


def write_deflated(path, tail, megabytes, **tags):
    """After the header come the bytes `tail`, and then so many megabytes of zeros."""
    data = pydicom.dcmread(write_dicom(path, IMAGE, **tags))
    del data.PixelData
    data.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    data.save_as(path)
    whole = path.read_bytes()
    start = 144 + int.from_bytes(whole[140:144], "little")
    packer = zlib.compressobj(wbits=-15)
    head = packer.compress(zlib.decompress(whole[start:], -15) + tail) + packer.flush(zlib.Z_FULL_FLUSH)
    megabyte = packer.compress(bytes(10**6)) + packer.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(whole[:start] + head + megabyte * megabytes + packer.flush())
    return path


def element(tag, length):
    return tag + b"OB\0\0" + length.to_bytes(4, "little")


@pytest.mark.parametrize(
    ("tail", "megabytes", "tags"),
    [
        (element(b"\xe0\x7f\x10\x00", 3600 * 10**6), 3600, {"Rows": 60000, "Columns": 60000}),
        (
            element(b"\xe0\x7f\x10\x00", 3000 * 10**6),
            3000,
            {"Rows": 1000, "Columns": 1000, "NumberOfFrames": 3000},
        ),
        (element(b"\xe0\x7f\x10\x00", 400 * 10**6), 400, {}),
        (element(b"\x29\x00\x10\x10", 3000 * 10**6), 3000, {}),
    ],
    ids=["frame", "frames", "excess", "private element"],
)
def test_a_deflated_file_is_refused_before_it_is_unpacked(tmp_path, tail, megabytes, tags):
    path = write_deflated(tmp_path / "a.dcm", tail, megabytes, **tags)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit"):
            frames_of(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_what_follows_the_pixels_is_never_unpacked(tmp_path):
    tail = (
        element(b"\xe0\x7f\x10\x00", IMAGE.size)
        + IMAGE.tobytes()
        + element(b"\xfc\xff\xfc\xff", 4000 * 10**6)
    )
    assert (frames_of(write_deflated(tmp_path / "a.dcm", tail, 4000))[1] == IMAGE).all()


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode),
    ],
)
def test_a_frame_larger_than_its_header_is_an_error(tmp_path, syntax, encode):
    with pytest.raises(InputError):
        frames_of(write_coded(tmp_path / "a.dcm", [encode(np.zeros((600, 600), np.uint8))], syntax))


def test_an_icon_is_not_taken_for_the_image(tmp_path):
    icon = dataset(Rows=8, Columns=8)
    icon.add_new("PixelData", "OB", bytes(64))
    icon.is_undefined_length_sequence_item = True
    assert (frames_of(write_dicom(tmp_path / "a.dcm", IMAGE, IconImageSequence=[icon]))[1] == IMAGE).all()
