"""The run-length code of Label Studio's brush: a stream of bits over an RGBA image.

A header gives the count of values (32 bits), their width less one (5) and four widths of a length,
each less one (4). A block has a bit for `repeat`, two that pick a width, its length less one, and
then one value or that many.
"""

from collections.abc import Sequence

import numpy as np

from uctk.core.errors import InputError

_WIDTHS = (3, 4, 8, 16)
_LONGEST = 1 << _WIDTHS[-1]


def encode(runs: Sequence[int]) -> list[int]:
    """From the runs of a mask of the whole image, row by row."""
    bits = [f"{4 * sum(runs):032b}{7:05b}", *(f"{width - 1:04b}" for width in _WIDTHS)]
    for index, pixels in enumerate(runs):
        for left in range(4 * pixels, 0, -_LONGEST):
            length = min(left, _LONGEST) - 1
            choice = 2 if length < 1 << _WIDTHS[2] else 3
            bits.append(f"1{choice:02b}{length:0{_WIDTHS[choice]}b}{index % 2 * 255:08b}")
    text = "".join(bits)
    text += "0" * (-len(text) % 8)
    return list(int(text, 2).to_bytes(len(text) // 8))


def decode(code: list[int], shape: tuple[int, int]) -> list[int]:
    """The runs of where the brush is at least half opaque."""
    bits = f"{int.from_bytes(bytes(code)):0{8 * len(code)}b}"
    position = 0

    def take(count: int) -> int:
        nonlocal position
        if (position := position + count) > len(bits):
            raise InputError("a brush mask is cut short")
        return int(bits[position - count : position], 2)

    total = take(32)
    value_width = take(5) + 1
    widths = [take(4) + 1 for _ in range(4)]
    if total != 4 * shape[0] * shape[1]:
        raise InputError(f"a brush mask has {total // 4} pixels, and its image is {shape[1]}x{shape[0]}")
    values: list[int] = []
    ends = [0]
    while ends[-1] < total:
        repeat = take(1)
        length = take(widths[take(2)]) + 1
        for _ in range(1 if repeat else length):
            values.append(take(value_width))
            ends.append(ends[-1] + (length if repeat else 1))
    alphas = np.diff(np.minimum(ends, total) // 4)  # Every fourth value is an alpha.
    opacity = np.array(values)[alphas > 0]
    is_painted = opacity > opacity.max() / 2
    starts = np.cumsum(alphas[alphas > 0]) - alphas[alphas > 0]
    changes = starts[np.diff(is_painted, prepend=False)]
    return list(np.diff(changes, prepend=0, append=total // 4).tolist())
