"""How large an input may be. Readers check these from the header, before they take any memory."""

from uctk.core.errors import InputError

MAX_PIXELS = 100_000_000
MAX_FRAMES = 1_000_000
MAX_VOXELS = 1_000_000_000
MAX_HEADER_BYTES = 1_000_000
"""Of a deflated DICOM file, whose header could unpack to millions of elements."""
MAX_INFLATED_BYTES = 500_000_000
MAX_PACKING = 100
"""Real scans pack to between a half and a twentieth of their size."""
SMALL_BYTES = 100_000_000
"""Up to this size, any packing is allowed."""


def size_error(height: int, width: int) -> InputError:
    if height < 1 or width < 1:
        return InputError(f"the image is {width}x{height}: it has no pixels")
    return InputError(f"the image is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels")


def check_size(height: int, width: int) -> None:
    if height < 1 or width < 1 or height * width > MAX_PIXELS:
        raise size_error(height, width)


def check_frames(count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"the clip has {count} frames, over the limit of {MAX_FRAMES}")


def check_voxels(count: int) -> None:
    if count > MAX_VOXELS:
        raise InputError(f"the volume has {count} voxels, over the limit of {MAX_VOXELS}")


def check_packing(unpacked_bytes: int, stored_bytes: int) -> None:
    """For data that is held in memory whole."""
    if unpacked_bytes > max(SMALL_BYTES, MAX_PACKING * stored_bytes):
        raise InputError(
            f"the file would unpack from {stored_bytes / 1e6:.1f} MB to {unpacked_bytes / 1e6:.0f} MB, over "
            f"the limit of {MAX_PACKING} times its size. If it is not damaged, store it uncompressed"
        )
