"""NIfTI, MetaImage and NRRD. ITK writes the inputs and reads the results."""

import gzip
import tracemalloc
import zlib

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from tests.data.readers.support import CINE, IMAGE, ITK_AXES, write_itk, write_nifti
from tests.support import frames_of, save, write_dicom
from uctk import InputError
from uctk.data.readers.scans import data_files, read_volume_mask, read_volume_result

SUFFIXES = [".nii.gz", ".mha", ".mhd", ".nrrd", ".nhdr"]
COLOUR = np.dstack([IMAGE, IMAGE // 2, 255 - IMAGE])
MASKS = (CINE < 60).astype(np.uint8)


def placed_volume(seed):
    random = np.random.default_rng(seed)
    image = sitk.GetImageFromArray(CINE.astype(np.int16) * 7 - 300)
    image.SetSpacing(random.permutation([0.5, 0.55, 3.0]).tolist())
    image.SetOrigin(random.uniform(-90, 90, 3).tolist())
    image.SetDirection((Rotation.random(rng=random).as_matrix() * random.choice([-1, 1], 3)).ravel().tolist())
    return image


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (IMAGE, IMAGE),
        (IMAGE[None], IMAGE),
        (IMAGE.astype("f4"), IMAGE),
        (IMAGE * np.uint16(257), IMAGE),
        (COLOUR, COLOUR),
    ],
    ids=["2d", "one slice", "float", "16-bit", "rgb"],
)
def test_a_picture_is_read_as_from_a_png(tmp_path, suffix, stored, shown):
    spacing = (0.2, 0.5, 1) if len(stored) == 1 else (0.2, 0.5)
    scan, (pixels,) = frames_of(write_itk(tmp_path / f"a{suffix}", stored, spacing, colour=stored is COLOUR))
    assert scan.kind == "image" and (pixels == shown).all() and scan.geometry.thickness is None
    assert scan.geometry.spacing == pytest.approx((0.5, 0.2))


@pytest.mark.parametrize(
    ("values", "affine"),
    [
        (IMAGE.T, np.eye(4)),
        (IMAGE.T, np.diag([0.3, -0.3, 1, 1])),
        (IMAGE[None], np.eye(4)),
        (IMAGE.T[:, None], np.eye(4)),
        (IMAGE.T[::-1, ::-1], nibabel.affines.from_matvec(np.eye(3), [-111, -95, 0])),
    ],
)
def test_a_picture_is_upright(tmp_path, values, affine):
    scan, (pixels,) = frames_of(write_nifti(tmp_path / "a.nii", values, affine))
    assert (pixels == IMAGE).all() and (scan.geometry.spacing is None) == (affine[0, 0] == 1)


def write_nrrd(path, values, **header):
    nrrd.write(str(path), values, {key.replace("_", " "): value for key, value in header.items()})
    return path


def write_tracked(path):
    image = sitk.GetImageFromArray(CINE)
    image.SetMetaData("Seq_Frame0000_Timestamp", "0.1")
    sitk.WriteImage(image, path)
    return path


SLICER = {"space": "left-posterior-superior", "space_directions": np.vstack([[np.nan] * 3, np.eye(3)])}
CLIPS = {
    "seconds.nii": lambda path: write_nifti(path, CINE.T, np.diag([-0.3, -0.3, 0.033, 1])),
    "milliseconds.mha": lambda path: write_itk(path, CINE, (0.3, 0.3, 33.3)),
    "fourth axis.nii": lambda path: write_nifti(path, CINE.T[:, :, None], np.eye(4)),
    "fourth axis.mha": lambda path: write_itk(path, CINE[:, None]),
    "patient0001_2CH_sequence.mhd": lambda path: write_itk(path, CINE, (0.308, 0.154, 1.54)),
    "tracked.igs.mha": write_tracked,
    "time.nrrd": lambda path: write_nrrd(path, CINE.T, kinds=["domain", "domain", "time"], encoding="bzip2"),
    "list.nrrd": lambda path: write_nrrd(path, CINE.T, kinds=["domain", "domain", "list"], encoding="ascii"),
    "slicer.seq.nrrd": lambda path: write_nrrd(
        path, CINE.transpose(0, 2, 1)[..., None], kinds=["list", "domain", "domain", "domain"], **SLICER
    ),
}


@pytest.mark.parametrize("name", CLIPS)
def test_a_series_in_time_is_a_clip(tmp_path, name):
    scan, frames = frames_of(CLIPS[name](tmp_path / name), stride=2)
    assert scan.kind == "clip" and (frames == CINE[::2]).all()
    for mask in (MASKS.T, MASKS.T[:, :, None]):
        assert (
            read_volume_mask(write_nifti(tmp_path / "mask.nii", mask), scan).values[..., 0] == MASKS
        ).all()


@pytest.mark.parametrize(
    "spacing", [(1, 1, 1), (0.3, 0.3, 10), (0.1, 0.1, 0.1), (0.5, 0.5, 0.3), (1.5, 1.5, 20)]
)
def test_real_slices_are_no_clip(tmp_path, spacing):
    assert frames_of(write_itk(tmp_path / "a.nii", CINE, spacing))[0].kind == "volume"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_volume_is_the_same_in_each_format_and_so_is_its_result(tmp_path, suffix, seed):
    image = placed_volume(seed)
    sitk.WriteImage(image, tmp_path / "reference.nii")
    sitk.WriteImage(image, tmp_path / f"a{suffix}", bool(seed))
    scan, slices = frames_of(tmp_path / f"a{suffix}")
    assert scan.kind == "volume" and np.array_equal(slices, frames_of(tmp_path / "reference.nii")[1])
    assert scan.grid.voxel_mm3 == pytest.approx(0.825, rel=1e-5)

    turned = sitk.DICOMOrient(image < 100, ["RAS", "PIL", "SLA"][seed])
    sitk.WriteImage(turned, tmp_path / "mask.mha")
    mask = read_volume_mask(tmp_path / "mask.mha", scan).values[..., 0]
    path = tmp_path / f"result{suffix}{scan.grid.suffix}"
    scan.grid.write(mask, path, "a note")
    written = sitk.ReadImage(path)
    assert (sitk.GetArrayFromImage(written) == sitk.GetArrayFromImage(image < 100)).all()
    for getter in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert getter(written) == pytest.approx(getter(image), abs=1e-4)
    labels, description = read_volume_result(path)
    assert (labels == mask).all() and description == "a note"


def test_a_mask_elsewhere_in_space_is_an_error(tmp_path):
    image = placed_volume(0)
    sitk.WriteImage(image, tmp_path / "a.mha")
    scan, _ = frames_of(tmp_path / "a.mha")
    with pytest.raises(InputError, match="affines differ"):
        read_volume_mask(write_itk(tmp_path / "mask.mha", MASKS, like=image, spacing=(9, 9, 9)), scan)
    sitk.WriteImage(image[2:], tmp_path / "mask.mha")
    with pytest.raises(InputError, match="has shape"):
        read_volume_mask(tmp_path / "mask.mha", scan)


def test_a_segmentation_of_3d_slicer_has_names_and_layers_and_may_be_cropped(tmp_path):
    image = placed_volume(1)
    sitk.WriteImage(image, tmp_path / "a.nrrd")
    scan, _ = frames_of(tmp_path / "a.nrrd")
    layers = np.zeros((*CINE.shape, 2), np.uint8)
    layers[1:4, 20:50, 30:70] = 2, 1
    segmentation = sitk.GetImageFromArray(layers, isVector=True)
    segmentation.CopyInformation(image)
    cropped = segmentation[25:80, 20:60, 1:5]
    for number, (name, layer, value) in enumerate([("Läsion", 0, 2), ("gland", 1, 1)]):
        for key, text in {"Name": name, "Layer": layer, "LabelValue": value}.items():
            cropped.SetMetaData(f"Segment{number}_{key}", str(text))
    sitk.WriteImage(cropped, tmp_path / "a.seg.nrrd")
    mask = read_volume_mask(tmp_path / "a.seg.nrrd", scan)
    assert mask.names == {(0, 2): "Läsion", (1, 1): "gland"}
    assert (scan.grid.as_stored(mask.values) == layers.transpose(2, 1, 0, 3)).all()


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_a_picture_of_any_format_may_have_its_mask_in_a_volume_file(tmp_path, suffix):
    mask = write_itk(tmp_path / f"mask{suffix}", MASKS[:1])
    for path in (write_dicom(tmp_path / "a.dcm", IMAGE), save(tmp_path / "a.png", IMAGE)):
        assert (read_volume_mask(mask, frames_of(path)[0]).values[..., 0] == MASKS[:1]).all()


def test_nifti_is_read_by_its_content(tmp_path):
    nibabel.save(nibabel.Nifti2Image(IMAGE.T, ITK_AXES), tmp_path / "a.nii.gz")
    assert (frames_of((tmp_path / "a.nii.gz").rename(tmp_path / "a.nii"))[1] == IMAGE).all()
    assert (frames_of(write_nifti(tmp_path / "b.nii", IMAGE.T).rename(tmp_path / "b"))[1] == IMAGE).all()


def test_a_huge_header_extension_is_not_unpacked(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_offset(2**30)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    with pytest.raises(InputError, match="header is over the limit"):
        frames_of(tmp_path / "a.nii.gz")


def metaimage(sizes="112 96", element="MET_UCHAR", data="LOCAL", more=""):
    lines = [f"NDims = {len(sizes.split())}", f"DimSize = {sizes}", f"ElementType = {element}", more]
    return "\r\n".join([*lines, f"ElementDataFile = {data}", ""]).encode()


def test_a_header_finds_its_data(tmp_path):
    (tmp_path / "p/raw data").mkdir(parents=True)
    (tmp_path / "p/raw data/é.bin").write_bytes(b"junk" + (IMAGE * np.uint16(16)).astype(">u2").tobytes())
    more = "ElementByteOrderMSB = True\nHeaderSize = -1\n"
    (tmp_path / "p/A.MHD").write_bytes(metaimage(element="MET_USHORT", data="raw data\\é.bin", more=more))
    assert data_files(tmp_path, "p/A.MHD") == ("p/raw data/é.bin",)
    assert (frames_of(tmp_path / "p/A.MHD")[1] == IMAGE).all()


@pytest.mark.parametrize(
    ("data", "cause"),
    [("gone.raw", "gone.raw is missing"), ("../a.raw", "outside its folder"), ("LIST", "many files")],
)
def test_a_header_without_its_data_is_an_error(tmp_path, data, cause):
    (tmp_path / "a.mhd").write_bytes(metaimage(data=data))
    assert data_files(tmp_path, "a.mhd") == ()
    with pytest.raises(InputError, match=cause):
        frames_of(tmp_path / "a.mhd")


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_damage_is_an_error(tmp_path, suffix):
    whole = write_itk(tmp_path / f"a{suffix}", CINE).read_bytes()
    for data in (b"", whole[:60], whole[: len(whole) // 2], whole[:5000] + bytes(300) + whole[5300:]):
        (tmp_path / f"a{suffix}").write_bytes(data)
        with pytest.raises(InputError):
            frames_of(tmp_path / f"a{suffix}")


def test_no_more_is_unpacked_than_a_header_states_and_the_limits_allow(tmp_path):
    packed = zlib.compress(IMAGE.tobytes() + bytes(60 * 10**6), 1)
    (tmp_path / "excess.mha").write_bytes(metaimage(more="CompressedData = True\n") + packed)
    (tmp_path / "a.mha").write_bytes(metaimage("1000 1000 900", more="CompressedData = True\n") + packed)
    (tmp_path / "a.nrrd").write_bytes(
        b"NRRD0004\ntype: uint8\nsizes: 1000 1000 900\nencoding: gzip\n\n" + packed
    )
    header = nibabel.Nifti1Header()
    header.set_data_shape((1000, 1000, 900))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(10**6)))
    scan, _ = frames_of(save(tmp_path / "a.png", IMAGE))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="unpacks to more than"):
            frames_of(tmp_path / "excess.mha")
        for name in ("a.mha", "a.nrrd", "a.nii.gz"):
            with pytest.raises(InputError, match="100 times its size"):
                frames_of(tmp_path / name)
            with pytest.raises(InputError, match="100 times its size"):
                read_volume_mask(tmp_path / name, scan)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
