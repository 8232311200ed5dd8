"""Whether a video file is shorter than its container says.

FFmpeg plays such a file without complaint. Frame counts and durations cannot tell: they are too high
in valid files that drop frames, have longer sound, or were cut without re-encoding.
"""

import os
from typing import BinaryIO
from uuid import UUID

_ASF_HEADER = UUID("75B22630-668E-11CF-A6D9-00AA0062CE6C").bytes_le
_ASF_FILE_PROPERTIES = UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_MATROSKA = bytes.fromhex("1a45dfa3")
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_MP4_VITAL_BOXES = (b"moov", b"moof", b"mdat")
_RIFF_UNKNOWN_SIZE = 0xFFFFFFFF


def _mp4_end(file: BinaryIO, file_size: int) -> int:
    position = end = 0
    while position + 8 <= file_size:
        file.seek(position)
        box = file.read(16)
        size = int.from_bytes(box[:4])
        if size == 1:
            size = int.from_bytes(box[8:])
        if size < 8:  # Zero means "up to the end of the file".
            break
        position += size
        if box[4:8] in _MP4_VITAL_BOXES:
            end = position
    return end


def _avi_end(file: BinaryIO) -> int:
    """A large AVI is several RIFF chunks in a row."""
    end = file.seek(0)
    while (chunk := file.read(8)).startswith(b"RIFF"):
        size = int.from_bytes(chunk[4:], "little")
        if size == _RIFF_UNKNOWN_SIZE:
            break
        end = file.seek(end + end % 2 + 8 + size)
    return end


def _matroska_end(start: bytes) -> int:
    before, _, segment = start.partition(_MATROSKA_SEGMENT)
    if not segment:
        return 0
    # The position of the first set bit gives the size's own length. All ones mean a live recording.
    length = 9 - segment[0].bit_length()
    all_ones = (1 << 7 * length) - 1
    size = int.from_bytes(segment[:length]) & all_ones
    return 0 if size == all_ones else len(before) + len(_MATROSKA_SEGMENT) + length + size


def _asf_end(start: bytes) -> int:
    properties = start.partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = int.from_bytes(properties[72:73]) & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def is_truncated(file: BinaryIO) -> bool:
    """False for MPEG streams and the other containers that state no length."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(4096)
    end = 0
    if start[4:8] in _MP4_FIRST_BOXES:
        end = _mp4_end(file, file_size)
    elif start.startswith(b"RIFF"):
        end = _avi_end(file)
    elif start.startswith(_MATROSKA):
        end = _matroska_end(start)
    elif start.startswith(_ASF_HEADER):
        end = _asf_end(start)
    return end > file_size
