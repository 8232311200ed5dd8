"""Which tiles of each convolution a part of the image needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from uctk.core.records import Array
from uctk.core.uncertainty import argmax
from uctk.inference.region.chain import Axis, Chain, Link

BLOCK = 16
"""The side of the squares of pixels that get all passes, or do not."""
_TILES_IN_IMAGE = 32
_ROOM_FOR_HALO = 17 / 16
_FEWEST_CELLS, _LEAST_WORK = 12, 2_000_000
"""For one pass of a tile. Less would not pay for the call."""

Tile = tuple[int, int]
"""Its first row and column of cells."""


def doubtful_blocks(probabilities: Array, level: float) -> Array:
    """Those that touch a mask, or have a pixel whose foreground classes have more than `level` together.

    A mask's sure pixels count, because its segment entropy decides its status. The likeliest pixel always
    counts, so that the passes' spread is measured in every image.
    """
    background = probabilities[0]
    near_mask = cv2.dilate(argmax(probabilities), np.ones((3, 3), np.uint8)) > 0
    doubtful = ((background < 1 - level) | near_mask).view(np.uint8)
    doubtful.flat[background.argmin()] = 1
    return np.asarray(
        cv2.dilate(doubtful, np.ones((BLOCK, BLOCK), np.uint8), anchor=(0, 0))[::BLOCK, ::BLOCK] > 0
    )


def block_pixels(blocks: Array, size: tuple[int, ...]) -> Array:
    """As flat indices."""
    return np.flatnonzero(blocks.repeat(BLOCK, 1).repeat(BLOCK, 0)[: size[0], : size[1]])


def tile_size(link: Link) -> tuple[int, int]:
    """In cells. It is twice as wide as high, since a CPU's kernels run along the rows."""
    rows, columns = (axis.cells for axis in link.axes)
    cells = max(rows * columns / _TILES_IN_IMAGE, _FEWEST_CELLS, _LEAST_WORK / link.cell_work)
    width = round(math.sqrt(2 * cells))
    if 2 * width > columns:  # A band would nearly always need two.
        width = columns
    return min(max(round(cells / width * _ROOM_FOR_HALO), 1), rows), width


class _Dependence(NamedTuple):
    """Along one axis, which blocks depend on which of a link's cells."""

    blocks: Array
    """(groups, blocks) booleans. Cells on which the same blocks depend form a group."""
    group_of_cell: Array


def _dependencies(axes: Sequence[Axis]) -> list[_Dependence]:
    """For each link."""
    size = axes[-1].size
    first = np.arange(0, size, BLOCK)
    last = np.minimum(first + BLOCK, size) - 1
    dependencies = []
    for axis in reversed(axes):
        first, last = ((end.clip(0, axis.size - 1) + axis.crop) // axis.scale for end in (first, last))
        cells = np.arange(axis.cells)[:, None]
        depends = (first <= cells) & (cells <= last)
        starts_group = np.r_[True, (depends[1:] != depends[:-1]).any(1)]
        dependencies.append(_Dependence(depends[starts_group], starts_group.cumsum() - 1))
        first = first * axis.stride - axis.padding
        last = last * axis.stride - axis.padding + axis.kernel - 1
    return dependencies[::-1]


def _starts(needed: Array, length: int) -> list[int]:
    """The fewest runs of one length that cover the needed places, and stay within the array."""
    flags = needed.tobytes()
    starts = []
    start = flags.find(1)
    while start >= 0:
        starts.append(min(start, len(flags) - length))
        start = flags.find(1, start + length)
    return starts


def cover(needed: Array, size: tuple[int, int]) -> list[Tile]:
    """Tiles in bands. They follow no lattice, on which a halo of one pixel could cost a whole tile."""
    height, width = size
    return [
        (row, column)
        for row in _starts(needed.max(1), height)
        for column in _starts(needed[row : row + height].max(0), width)
    ]


class Tiler:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self.sizes = [tile_size(link) for link in chain.links]
        self._rows = _dependencies([link.axes[0] for link in chain.links])
        self._columns = _dependencies([link.axes[1] for link in chain.links])

    def tiles(self, blocks: Array) -> list[list[Tile]]:
        """For each link."""
        tiles = []
        for rows, columns, size in zip(self._rows, self._columns, self.sizes, strict=True):
            # A product of floats would wake BLAS, whose threads then spin on the cores.
            groups = rows.blocks @ blocks @ columns.blocks.T
            tiles.append(cover(groups.take(columns.group_of_cell, 1)[rows.group_of_cell], size))
        return tiles

    def work_share(self, blocks: Array) -> float:
        """Of a whole pass's multiply-adds."""
        chain = self._chain
        work = sum(
            len(tiles) * math.prod(size) * link.cell_work
            for link, size, tiles in zip(chain.links, self.sizes, self.tiles(blocks), strict=True)
        )
        return (chain.other_work + work) / (chain.other_work + sum(link.work for link in chain.links))
