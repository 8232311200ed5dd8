import csv
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from uctk.cli import main
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import open_scan
from uctk.data.simulate import phantom

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
ENCODER = "tu-test_resnet"
TINY = {"encoder": ENCODER, "encoder_weights": "none", "decoder_channels": (32, 16, 16, 8, 8)}


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def small_phantom(seed):
    image, mask = phantom(seed, degraded=seed % 4 == 0)
    return np.asarray(Image.fromarray(image).reduce(4)), np.ascontiguousarray(mask[2::4, 2::4])


def write_phantoms(folder, seeds):
    for seed in seeds:
        image, mask = small_phantom(seed)
        save(folder / f"p{seed}.png", image)
        save(folder / f"p{seed}_mask.png", mask * 255)
    return folder


def random_smp(arch="unet", encoder=ENCODER, seed=0, size=64, **options):
    """An smp model whose BatchNorm layers are far from the identity, so that folding them matters."""
    import segmentation_models_pytorch as smp
    import torch

    torch.manual_seed(seed)
    model = smp.create_model(arch, encoder, None, **options)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(0, 0.3)
        model(torch.randn(4, options.get("in_channels", 3), size, size))
    return model.eval()


def cli(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def frames_of(path, stride=1):
    scan = open_scan(Item(path.parent, path.name))
    return scan, [frame.load() for frame in scan.frames(stride)]


def outputs(folder):
    """Every result file's contents. run.json holds times, so it differs between runs."""
    files = (path for path in folder.rglob("*") if path.is_file() and ".uctk" not in path.parts)
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in files if path.name != "run.json"
    }


def write_dicom(path, pixels, colour="MONOCHROME2", frames=None, bits=None, region=None, **tags):
    from pydicom import Dataset, uid
    from pydicom.dataset import FileMetaDataset

    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    data.SOPClassUID = uid.UltrasoundMultiFrameImageStorage if frames else uid.UltrasoundImageStorage
    data.SOPInstanceUID, data.StudyInstanceUID, data.SeriesInstanceUID = (
        uid.generate_uid() for _ in range(3)
    )
    data.Modality, data.PatientName, data.PatientID = "US", "SECRET^NAME", "SECRET-ID"
    if pixels is not None:
        data.set_pixel_data(pixels, colour, bits or pixels.itemsize * 8)
    if region:
        item = Dataset()
        item.RegionSpatialFormat, item.PhysicalUnitsXDirection, item.PhysicalUnitsYDirection = 1, 3, 3
        (
            item.RegionLocationMinX0,
            item.RegionLocationMinY0,
            item.RegionLocationMaxX1,
            item.RegionLocationMaxY1,
        ) = region
        item.PhysicalDeltaX, item.PhysicalDeltaY = 0.02, 0.05
        data.SequenceOfUltrasoundRegions = [item]
    for keyword, value in tags.items():
        setattr(data, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def write_video(path, frames):
    import cv2

    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR))
    writer.release()
    return path


def write_volume(path, slices, steps=(0.5, 0.5, 3.0), dtype=np.int16):
    """`slices` is (slices, rows, columns), stored the usual way: x first, left, posterior, superior."""
    import nibabel

    path.parent.mkdir(parents=True, exist_ok=True)
    affine = np.diag([-steps[0], -steps[1], steps[2], 1])
    affine[:3, 3] = 10, 20, 30
    nibabel.save(nibabel.Nifti1Image(np.asarray(slices).T.astype(dtype), affine), path)
    return path
