import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from tests.support import frames_of, small_phantom, write_dicom
from uctk.core.errors import InputError, NoImageError

IMAGE = small_phantom(1)[0]
COLOUR = np.dstack([IMAGE, IMAGE // 2, 255 - IMAGE])


def palette(segmented):
    tags = {}
    for colour in ("Red", "Green", "Blue"):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        entries = [0, 1, 65535, 1, 255, 0] if segmented else np.arange(255, -1, -1) * 257
        tags[f"{'Segmented' * segmented}{colour}PaletteColorLookupTableData"] = np.array(
            entries, "<u2"
        ).tobytes()
    return tags


@pytest.mark.parametrize(
    ("stored", "options", "shown"),
    [
        (IMAGE, {}, IMAGE),
        (255 - IMAGE, {"colour": "MONOCHROME1"}, IMAGE),
        (IMAGE.astype(np.uint16) << 4, {"bits": 12}, IMAGE),
        (COLOUR, {"colour": "RGB"}, COLOUR),
        (
            COLOUR,
            {"colour": "RGB", "PlanarConfiguration": 1, "PixelData": COLOUR.transpose(2, 0, 1).tobytes()},
            COLOUR,
        ),
        (convert_color_space(COLOUR, "RGB", "YBR_FULL"), {"colour": "YBR_FULL"}, COLOUR),
        (255 - IMAGE, {"colour": "PALETTE COLOR", **palette(False)}, np.dstack([IMAGE] * 3)),
        (255 - IMAGE, {"colour": "PALETTE COLOR", **palette(True)}, np.dstack([IMAGE] * 3)),
    ],
)
def test_each_colour_model_shows_the_same_picture(tmp_path, stored, options, shown):
    _, (pixels,) = frames_of(write_dicom(tmp_path / "IM1", stored, **options))
    assert np.abs(pixels.astype(int) - shown).max() <= (options.get("colour") == "YBR_FULL")


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.DeflatedExplicitVRLittleEndian])
def test_compressed_cine_heeds_the_stride(tmp_path, syntax):
    cine = np.stack([IMAGE // (i + 1) for i in range(5)])
    data = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", cine, frames=5))
    if syntax.is_compressed:
        data.compress(syntax)
    data.file_meta.TransferSyntaxUID = syntax
    data.save_as(tmp_path / "a.dcm")
    scan, frames = frames_of(tmp_path / "a.dcm", stride=2)
    assert scan.kind == "clip" and (np.stack(frames) == cine[::2]).all()


@pytest.mark.parametrize(("pixels", "colour"), [(IMAGE, "MONOCHROME2"), (COLOUR, "RGB")])
@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless])
def test_lossless_jpeg_is_exact_and_damage_is_an_error(tmp_path, syntax, pixels, colour):
    data = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", pixels, colour))
    data.file_meta.TransferSyntaxUID = syntax
    coded = imagecodecs.jpegls_encode(pixels)
    if syntax == uid.JPEGLosslessSV1:
        coded = imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=1)
    for name, frame in (("a.dcm", coded), ("damaged.dcm", coded[: len(coded) // 2])):
        data.PixelData = encapsulate([bytes(frame)])
        data.save_as(tmp_path / name)
    assert (frames_of(tmp_path / "a.dcm")[1][0] == pixels).all()
    with pytest.raises(InputError):
        frames_of(tmp_path / "damaged.dcm")


def test_only_a_sound_region_is_used(tmp_path):
    sound = frames_of(write_dicom(tmp_path / "a.dcm", IMAGE, region=(10, 20, 99, 79)))[0].geometry
    assert sound.region == (10, 20, 100, 80) and sound.spacing == pytest.approx((0.5, 0.2))
    for region in ((10, 20, 900, 79), (50, 50, 52, 52)):
        unsound = frames_of(write_dicom(tmp_path / "a.dcm", IMAGE, region=region))[0].geometry
        assert unsound.region is None and unsound.spacing is None


def test_a_report_has_no_image_but_a_cut_file_is_an_error(tmp_path):
    with pytest.raises(NoImageError):
        frames_of(write_dicom(tmp_path / "sr.dcm", None, SOPClassUID=uid.ComprehensiveSRStorage))
    whole = write_dicom(tmp_path / "a.dcm", IMAGE).read_bytes()
    for length in (140, 400, len(whole) // 2):
        (tmp_path / "a.dcm").write_bytes(whole[:length])
        with pytest.raises(InputError) as raised:
            frames_of(tmp_path / "a.dcm")
        assert not isinstance(raised.value, NoImageError)


@pytest.mark.parametrize("tags", [{"Rows": 60000, "Columns": 60000}, {"NumberOfFrames": 2_000_000}])
def test_limits_are_checked_from_the_header(tmp_path, tags):
    with pytest.raises(InputError, match="over the limit"):
        frames_of(write_dicom(tmp_path / "a.dcm", IMAGE, **tags))


@pytest.mark.parametrize(
    ("first", "second", "error"),
    [
        ("US1_UNCR.dcm", "US1_RLE", 0),
        ("US1_UNCR.dcm", "examples_jpeg2k.dcm", 0),
        ("US1_UNCR.dcm", "US1_J2KI.dcm", 3),
        ("color-pl.dcm", "color-px.dcm", 0),
    ],
)
def test_real_encodings_of_one_scan_agree(shared, first, second, error):
    a, b = (frames_of(shared / "data/formats/dicom" / name)[1][0].astype(int) for name in (first, second))
    assert np.abs(a - b).mean() <= error
