import shutil
import subprocess

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from tests.support import small_phantom, write_dicom

IMAGE = small_phantom(1)[0]
CINE = np.stack([small_phantom(seed)[0] for seed in (1, 2, 3, 5, 6, 7)])
ITK_AXES = np.diag([-0.3, -0.3, 1, 1])


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def difference(first, second):
    """The mean, in grey levels. Grey counts as RGB."""
    first, second = (np.atleast_3d(np.asarray(pixels, int)) for pixels in (first, second))
    return np.abs(first - second).mean()


def ffmpeg(*arguments, frames=None):
    command = ["ffmpeg", "-y", "-v", "error"]
    if frames is not None:
        command += f"-f rawvideo -pix_fmt gray -s {frames.shape[2]}x{frames.shape[1]} -r 25 -i -".split()
    subprocess.run(
        [*command, *map(str, arguments)], input=frames.tobytes() if frames is not None else b"", check=True
    )
    return arguments[-1]


def write_itk(path, values, spacing=None, like=None, colour=False, compressed=True):
    image = sitk.GetImageFromArray(values, isVector=colour)
    if like:
        image.CopyInformation(like)
    if spacing:
        image.SetSpacing(spacing)
    sitk.WriteImage(image, path, compressed)
    return path


def write_nifti(path, values, affine=ITK_AXES):
    nibabel.save(nibabel.Nifti1Image(values, affine), path)
    return path


def write_coded(path, fragments, syntax, like=IMAGE, colour="MONOCHROME2", **tags):
    """A DICOM file with the header that `like` would get, around frames that are already compressed."""
    data = pydicom.dcmread(write_dicom(path, like, colour if like.ndim == 2 else "RGB"))
    data.update({"PhotometricInterpretation": colour, **tags})
    data.file_meta.TransferSyntaxUID = syntax
    data.PixelData = encapsulate([bytes(fragment) for fragment in fragments], has_bot=False)
    data.save_as(path)
    return path


def dataset(**tags):
    data = Dataset()
    data.update(tags)
    return data


def write_series(folder, slices, heights=None, orientation=(1, 0, 0, 0, 1, 0), prefix="IM", **tags):
    """MR slices 3 mm apart. Their names are in no useful order."""
    shared = {"SeriesInstanceUID": uid.generate_uid(), "StudyInstanceUID": uid.generate_uid()}
    shared |= {"FrameOfReferenceUID": uid.generate_uid(), "SOPClassUID": uid.MRImageStorage, "Modality": "MR"}
    normal = np.cross(orientation[:3], orientation[3:])
    numbers = np.random.default_rng(0).permutation(len(slices))
    return [
        write_dicom(
            folder / f"{prefix}{numbers[index]}",
            slices[index],
            InstanceNumber=index + 1,
            ImagePositionPatient=(np.array([-10, -20, 30]) + normal * height).round(4).tolist(),
            ImageOrientationPatient=list(orientation),
            PixelSpacing=[0.5, 0.4],
            **shared | tags,
        )
        for index, height in enumerate(heights or range(0, 3 * len(slices), 3))
    ]


def write_enhanced(path, frames, heights=None, **groups):
    shared = dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[0.5, 0.4])], **groups)
    per_frame = [dataset() for _ in frames]
    if heights:
        shared.PlaneOrientationSequence = [dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])]
        for group, height in zip(per_frame, heights, strict=True):
            group.PlanePositionSequence = [dataset(ImagePositionPatient=[-10, -20, 30 + height])]
    return write_dicom(
        path,
        frames,
        frames=len(frames),
        SOPClassUID=uid.EnhancedMRImageStorage,
        Modality="MR",
        FrameOfReferenceUID=uid.generate_uid(),
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=per_frame,
    )
