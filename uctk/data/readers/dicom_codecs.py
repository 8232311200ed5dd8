"""A pydicom decoder plugin for the lossless JPEG syntaxes, on imagecodecs.

Of pydicom's own plugins for them, GDCM aborts the process on some damaged files and
pylibjpeg-libjpeg is under the GPL.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

NAME = "uctk"
_LOSSLESS = (uid.JPEGLossless, uid.JPEGLosslessSV1)
SYNTAXES = (*_LOSSLESS, uid.JPEGLSLossless, uid.JPEGLSNearLossless)
DECODER_DEPENDENCIES = dict.fromkeys(SYNTAXES, ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in SYNTAXES


def decode_frame(source: bytes, runner: Any) -> bytes:
    """The samples as stored, pixel by pixel. pydicom converts the colours."""
    if b"\xff\xd9" not in source[-16:]:  # libjpeg would make up the missing rows.
        raise ValueError("the frame is truncated")
    if runner.transfer_syntax in _LOSSLESS:
        space = "RGB" if runner.samples_per_pixel == 3 else None  # The same in and out: no conversion.
        pixels = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space)
    else:
        pixels = imagecodecs.jpegls_decode(source)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    return bytes(pixels.astype(f"<u{runner.bits_allocated // 8}").tobytes())


def register() -> None:
    for syntax in SYNTAXES:
        get_decoder(syntax).add_plugin(NAME, (__name__, decode_frame.__name__))
