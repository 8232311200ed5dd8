"""The run-length code of Label Studio's brush: a stream of bits over an RGBA image.

A header gives the count of values (32 bits), their width less one (5) and four widths of a length,
each less one (4). A block has a bit for `repeat`, two that pick a width, its length less one, and
then one value or that many.
"""

import numpy as np

from uctk.core.errors import InputError
from uctk.core.records import Array
from uctk.data.shapes import to_runs

_WIDTHS = (3, 4, 8, 16)
_LONGEST = 1 << _WIDTHS[-1]


def encode(mask: Array) -> list[int]:
    bits = [f"{4 * mask.size:032b}{7:05b}", *(f"{width - 1:04b}" for width in _WIDTHS)]
    for index, pixels in enumerate(to_runs(mask.ravel())):
        for left in range(4 * pixels, 0, -_LONGEST):
            length = min(left, _LONGEST) - 1
            choice = 2 if length < 1 << _WIDTHS[2] else 3
            bits.append(f"1{choice:02b}{length:0{_WIDTHS[choice]}b}{index % 2 * 255:08b}")
    text = "".join(bits)
    text += "0" * (-len(text) % 8)
    return list(int(text, 2).to_bytes(len(text) // 8))


def decode(code: list[int], shape: tuple[int, int]) -> Array:
    """Where the brush is at least half opaque."""
    bits, position = f"{int.from_bytes(bytes(code)):0{8 * len(code)}b}", 0

    def take(count: int) -> int:
        nonlocal position
        if (position := position + count) > len(bits):
            raise InputError("a brush mask is cut short")
        return int(bits[position - count : position], 2)

    total, value_width, widths = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    if total != 4 * shape[0] * shape[1]:
        raise InputError(f"a brush mask has {total // 4} pixels, and its image is {shape[1]}x{shape[0]}")
    values, ends = list[int](), [0]
    while ends[-1] < total:
        repeat, length = take(1), take(widths[take(2)]) + 1
        for _ in range(1 if repeat else length):
            values.append(take(value_width))
            ends.append(ends[-1] + (length if repeat else 1))
    alphas = np.diff(np.minimum(ends, total) // 4)  # Every fourth value is an alpha.
    opacity = np.array(values)
    return np.repeat(opacity > opacity[alphas > 0].max() / 2, alphas).reshape(shape)
