import io
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from uctk.core.pictures import decode_png, encode_png


@given(
    st.integers(1, 200), st.integers(1, 40), st.sampled_from([(), (2,), (3,), (4,)]), st.sampled_from([0, 1])
)
def test_pillow_reads_the_pixels_that_were_coded(width, height, channels, density):
    rng = np.random.default_rng(width)
    pixels = rng.integers(256, size=(height, width, *channels), dtype=np.uint8) * np.uint8(density)
    pixels[0, 0] = 255
    coded = encode_png(pixels[:, ::-1], by_model=True)
    Image.open(io.BytesIO(coded)).verify()
    assert np.array_equal(Image.open(io.BytesIO(coded)), pixels[:, ::-1])


def saved_by_pillow(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([(), (3,), (4,)]))
def test_the_pixels_that_pillow_saved_are_decoded(width, height, channels):
    pixels = np.random.default_rng(width).integers(256, size=(height, width, *channels), dtype=np.uint8)
    assert np.array_equal(decode_png(saved_by_pillow(pixels)), pixels)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
@pytest.mark.parametrize("shape", [(1, 1, 4), (200, 1, 4), (37, 53, 3)])
def test_an_interlaced_file_is_decoded(shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    command = "ffmpeg -v error -f png_pipe -i - -flags +ildct -c:v png -f image2pipe -"
    coded = subprocess.run(command.split(), input=saved_by_pillow(pixels), capture_output=True).stdout
    assert Image.open(io.BytesIO(coded)).info["interlace"]
    assert np.array_equal(decode_png(coded), pixels)


def test_damaged_rows_give_no_pixels():
    coded = bytearray(saved_by_pillow(np.random.default_rng(0).integers(256, size=(40, 40), dtype=np.uint8)))
    coded[500] ^= 1
    assert decode_png(bytes(coded)) is None
