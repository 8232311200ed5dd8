import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from uctk.core.pictures import encode_png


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
