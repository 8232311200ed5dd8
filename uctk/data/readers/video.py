"""Whatever FFmpeg plays, streamed through PyAV, whose wheel brings its own FFmpeg."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from uctk.core.errors import InputError
from uctk.core.records import UInt8Array
from uctk.data.readers.containers import is_truncated
from uctk.data.readers.limits import MAX_PIXELS, check_clip, check_frames, check_size
from uctk.data.readers.scan import Frame, Geometry, Scan

Opener = Callable[[], BinaryIO]

_UNFINISHED_AVI_FRAMES = 2**30
"""What FFmpeg states in an AVI that it wrote to a pipe."""
_OPTIONS = {
    "protocol_whitelist": "none",  # A playlist with a video's name must not open other files or addresses.
    "max_pixels": str(MAX_PIXELS),
}


@contextmanager
def _open(file: BinaryIO) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        container = av.open(file, "r", options=_OPTIONS)
    except (av.FFmpegError, OSError) as error:
        cause = "it is truncated" if is_truncated(file) else "it is empty, damaged or not a video"
        raise InputError(f"the video cannot be opened: {cause}") from error
    with container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise InputError("the file has no video that FFmpeg can decode")
        stream.codec_context.thread_count = 1  # Frames are spread over the cores later.
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        yield container, stream


def _stated_frames(stream: av.VideoStream) -> int:
    """0 if the file does not say."""
    return 0 if stream.frames == _UNFINISHED_AVI_FRAMES else stream.frames


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame | None]:
    """None for each frame that is damaged, or that builds on a damaged one."""
    started = False  # A clip that was cut without re-encoding may begin with parts of earlier frames.
    damaged = False
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            started = started or packet.is_keyframe
            damaged = started
            if started:
                yield None
            continue
        for frame in frames:
            assert isinstance(frame, av.VideoFrame)
            damaged = frame.is_corrupt or (damaged and not frame.key_frame)
            started = started or frame.key_frame or not damaged
            if started:
                yield None if damaged else frame


class _Converter(threading.local):
    """Setting up a conversion costs more than running it, so each worker keeps its own."""

    def __init__(self) -> None:
        self.reformatter = VideoReformatter()

    def rgb(self, frame: av.VideoFrame | None) -> UInt8Array:
        if frame is None:
            raise InputError("this frame of the video is damaged")
        converted = self.reformatter.reformat(frame, format="rgb24", interpolation="BICUBIC", threads=1)
        pixels = np.asarray(converted.to_ndarray(), np.uint8)
        turns = _quarter_turns(frame)
        return np.ascontiguousarray(np.rot90(pixels, turns)) if turns else pixels


def _quarter_turns(frame: av.VideoFrame) -> int:
    return round(frame.rotation / 90)


def frames(open_file: Opener, stride: int) -> Iterator[Frame]:
    converter = _Converter()
    count = 0
    with open_file() as file:
        with _open(file) as (container, stream):
            stated = _stated_frames(stream)
            for count, frame in enumerate(_decode(container, stream), start=1):
                check_frames(count)
                if (count - 1) % stride == 0:
                    yield Frame(count - 1, partial(converter.rgb, frame))
        if is_truncated(file):
            total = f"of its {stated} " if stated > count else ""
            raise InputError(f"the video is truncated: it ends after {count} {total}frames")


def read(open_file: Opener) -> Scan:
    with open_file() as file, _open(file) as (container, stream):
        codec = stream.codec_context
        check_clip(_stated_frames(stream), (codec.height, codec.width), container.size or 0)
        if codec.height and codec.width:
            check_size(codec.height, codec.width)
        first = next(filter(None, _decode(container, stream)), None)  # Only a frame says how it is turned.
        if first is None:
            raise InputError("no frame of the video can be decoded: it is damaged or truncated")
        shape = (first.width, first.height) if _quarter_turns(first) % 2 else (first.height, first.width)
        return Scan(
            "clip", Geometry(shape), partial(frames, open_file), length=_stated_frames(stream) or None
        )
