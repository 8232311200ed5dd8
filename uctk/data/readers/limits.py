"""How large an input may be. Readers check these from the header, before they take any memory."""

from uctk.core.errors import InputError

MAX_PIXELS = 100_000_000
MAX_FRAMES = 1_000_000
MAX_VOXELS = 1_000_000_000
MAX_DEFLATED_HEADER_BYTES = 1_000_000
"""A DICOM header could otherwise unpack to millions of elements."""
MAX_VOLUME_HEADER_BYTES = 20_000_000
"""Tracked sequences have several lines of header for each frame."""
MAX_INFLATED_BYTES = 500_000_000
MAX_PACKING = 100
"""Real scans pack to between a half and a twentieth of their size."""
SMALL_BYTES = 100_000_000
"""Up to this size, any packing is allowed."""
SMALL_PICTURE_BYTES = 3 * MAX_PIXELS
MAX_PIXELS_PER_BYTE = 50_000
"""Of a clip with more than MAX_VOXELS pixels in all. A frozen screen in H.264 stays well under it."""


def check_size(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise InputError(f"the image is {width}x{height}: it has no pixels")
    if height * width > MAX_PIXELS:
        raise InputError(f"the image is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels")


def check_frames(count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"the clip has {count} frames, over the limit of {MAX_FRAMES}")


def check_clip(count: int, shape: tuple[int, int], stored_bytes: int) -> None:
    """For frames that are streamed, and that may take next to no room in their file."""
    check_frames(count)
    if count * shape[0] * shape[1] > max(MAX_VOXELS, MAX_PIXELS_PER_BYTE * stored_bytes):
        raise InputError(
            f"{count} frames of {shape[1]}x{shape[0]} in {stored_bytes} bytes are over the limit of "
            f"{MAX_PIXELS_PER_BYTE} pixels for a byte. If the clip is not damaged, store it less compressed"
        )


def check_volume_header(size: int) -> None:
    if size > MAX_VOLUME_HEADER_BYTES:
        raise InputError(f"its header is over the limit of {MAX_VOLUME_HEADER_BYTES // 10**6} MB")


def check_voxels(count: int) -> None:
    if count > MAX_VOXELS:
        raise InputError(f"the volume has {count} voxels, over the limit of {MAX_VOXELS}")


def check_packing(unpacked_bytes: int, stored_bytes: int, small_bytes: int = SMALL_BYTES) -> None:
    """For data that is held in memory whole."""
    if unpacked_bytes > max(small_bytes, MAX_PACKING * stored_bytes):
        raise InputError(
            f"the file would unpack from {stored_bytes / 1e6:.1f} MB to {unpacked_bytes / 1e6:.0f} MB, over "
            f"the limit of {MAX_PACKING} times its size. If it is not damaged, store it uncompressed"
        )
