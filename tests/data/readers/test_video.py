import numpy as np
import pytest

from tests.data.readers.support import CINE, difference, ffmpeg, needs
from tests.support import frames_of
from uctk import InputError
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import open_scan, sniff

pytestmark = needs("ffmpeg")
LONG = np.tile(CINE, (8, 1, 1))
H264 = ("-pix_fmt", "yuv420p", "-g", 12, "-crf", 10, "-preset", "veryfast")
SOUND = ("-f", "lavfi", "-i", "sine=duration=3")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.wmv", "-q:v 2"),
        ("a.mkv", "-c:v ffv1"),
        ("a.webm", "-c:v libvpx -crf 4 -b:v 5M -pix_fmt yuv420p"),
        ("a.mpg", "-q:v 2"),
        ("a.ts", "-q:v 2"),
        ("a.h264", "-crf 10 -pix_fmt yuv420p"),
        ("a.flv", "-q:v 2"),
        ("interlaced.mpg", "-c:v mpeg2video -q:v 2 -flags +ildct+ilme -vf setfield=tff"),
        ("interlaced.mp4", "-crf 10 -pix_fmt yuv420p -flags +ildct+ilme -vf setfield=tff"),
        ("fragmented.mp4", "-crf 10 -pix_fmt yuv420p -movflags frag_keyframe+empty_moov"),
        ("live.mkv", "-c:v ffv1 -live 1"),
        ("piped.avi", "-c:v ffv1 -seekable 0"),
        ("no extension", "-c:v rawvideo -pix_fmt bgr24 -f avi"),
        ("latin-1 \udce9.mov", "-c:v png -metadata title=\udce9"),
    ],
)
def test_whatever_ffmpeg_plays_is_a_clip(tmp_path, name, options):
    scan, frames = frames_of(ffmpeg(*options.split(), tmp_path / name, frames=CINE))
    assert (scan.kind, scan.format) == ("clip", "video")
    assert max(difference(*pair) for pair in zip(frames, CINE, strict=True)) < 4


def test_a_clip_that_was_cut_without_re_encoding_is_whole(tmp_path):
    whole = ffmpeg(*H264, tmp_path / "a.mp4", frames=LONG)
    _, frames = frames_of(ffmpeg("-ss", 0.4, "-i", whole, "-c", "copy", tmp_path / "cut.mp4"))
    assert max(difference(*pair) for pair in zip(frames, LONG[10:], strict=True)) < 4


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.wmv"])
def test_longer_sound_and_dropped_frames_are_not_truncation(tmp_path, name):
    gaps = ("-vf", "select='lt(n,10)+gt(n,39)'", "-vsync", "vfr")
    assert len(frames_of(ffmpeg(*SOUND, *gaps, tmp_path / name, frames=LONG))[1]) == 18


@pytest.mark.parametrize("kept", [0.6, 0.97])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.wmv"])
def test_a_truncated_clip_keeps_its_frames_and_says_so(tmp_path, name, kept):
    path = ffmpeg("-q:v", 2, "-movflags", "faststart", tmp_path / name, frames=LONG)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    frames = []
    with pytest.raises(InputError, match="truncated: it ends after"):
        frames.extend(open_scan(Item(tmp_path, name)).frames(1))
    assert len(frames) > 15 and difference(frames[10].load(), LONG[10]) < 15


def test_an_mp4_that_lost_its_index_is_called_truncated(tmp_path):
    path = ffmpeg(*H264, tmp_path / "a.mp4", frames=LONG)
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(InputError, match="it is truncated"):
        frames_of(path)


@pytest.mark.parametrize("place", [0.02, 0.33])
def test_damage_is_an_error_until_the_next_key_frame(tmp_path, place):
    path = ffmpeg("-g", 12, "-q:v", 2, "-threads", 1, tmp_path / "a.mpg", frames=LONG)
    data = bytearray(path.read_bytes())
    start = int(place * len(data))
    data[start : start + 300] = bytes(300)
    path.write_bytes(data)
    errors = []
    for frame in open_scan(Item(tmp_path, "a.mpg")).frames(1):
        try:
            assert min(difference(frame.load(), original) for original in CINE) < 4
        except InputError:
            errors.append(frame.index)
    # The damage may take a frame's own header with it.
    assert errors == list(range(errors[0], errors[-1] + 1)) and len(errors) <= 12 and frame.index >= 46


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_turned_clip_is_seen_as_a_player_shows_it(tmp_path, degrees):
    plain = ffmpeg(*H264, tmp_path / "plain.mp4", frames=CINE)
    data = bytearray(plain.read_bytes())
    cosine, sine = {90: (0, 1), 180: (-1, 0), 270: (0, -1)}[degrees]
    matrix = data.rindex(b"tkhd") + 44
    data[matrix : matrix + 20] = (np.array([cosine, sine, 0, -sine, cosine]) << 16).astype(">i4").tobytes()
    (tmp_path / "a.mp4").write_bytes(data)
    shown = frames_of(ffmpeg("-i", tmp_path / "a.mp4", "-frames:v", 1, tmp_path / "a.png"))[1][0]
    scan, frames = frames_of(tmp_path / "a.mp4")
    assert scan.geometry.shape == shown.shape[:2] and difference(frames[0], shown) < 1 < difference(
        shown[:96, :96], CINE[0][:, :96]
    )


def test_a_playlist_opens_no_other_file(tmp_path):
    ffmpeg(tmp_path / "other.avi", frames=CINE)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    with pytest.raises(InputError, match="cannot be opened"):
        frames_of(tmp_path / "a.mp4")


def test_sound_alone_is_no_clip(tmp_path):
    assert sniff(ffmpeg(*SOUND, tmp_path / "memo.m4a")) is None
    with pytest.raises(InputError, match="has no video"):
        frames_of(ffmpeg(*SOUND, tmp_path / "a.mp4"))
