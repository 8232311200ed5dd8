"""Video files, streamed through OpenCV's FFmpeg."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array, UInt8Array
from uctk.data.readers.pixels import check_size
from uctk.data.readers.scan import Frame, Geometry, Scan

SUFFIXES = (".mp4", ".avi", ".mov", ".m4v")
MAX_FRAMES = 1_000_000
_SLACK_SECONDS = 0.25


def check_frames(count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"the clip has {count} frames, over the limit of {MAX_FRAMES}")


@contextmanager
def _capture(path: Path) -> Iterator[cv2.VideoCapture]:
    # A file object, not a name: FFmpeg reads patterns and protocols into names.
    with path.open("rb") as file:
        capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])  # type: ignore[call-overload]
        try:
            if not capture.isOpened():
                raise InputError("the video cannot be opened: it is damaged or its codec is unknown")
            yield capture
        finally:
            capture.release()


def _rgb(pixels: Array) -> UInt8Array:
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)


def _frames(path: Path, stride: int) -> Iterator[Frame]:
    with _capture(path) as capture:
        stated, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        count, reached = 0, 0.0
        while capture.grab():
            reached = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if count % stride == 0:
                yield Frame(count, partial(_rgb, capture.retrieve()[1]))
            count += 1
            check_frames(count)
    # Sound files can state more frames than they show (dropped frames), but then the times agree.
    short = count < stated and rate > 0 and reached < (stated - 1) / rate - _SLACK_SECONDS
    if short or not count:
        raise InputError(f"the video ends after {count} of its {stated:.0f} frames")


def read(path: Path) -> Scan:
    with _capture(path) as capture:
        height = int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
        width = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH))
        check_size(height, width)
        check_frames(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
    return Scan("clip", Geometry((height, width)), partial(_frames, path))
