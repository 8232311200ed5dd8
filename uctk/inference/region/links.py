"""Runs a link tile by tile, from one map of all passes to the next."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from uctk.core.records import Array
from uctk.inference.region.chain import Axis, Link
from uctk.inference.region.tiles import Tile


class Call(NamedTuple):
    """A compiled graph with buffers of its own: fill `inputs`, `run`, and read `outputs`."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    run: Callable[[], Any]


def _as_runs(values: Array) -> Array:
    """Each run of the last axis as one item, which numpy copies several times as fast as its numbers."""
    return values.view(f"V{values.shape[-1] * values.itemsize}")[..., 0]


class PaddedMap(NamedTuple):
    """A tensor of all passes, channels last, within a margin. Only the last tiles are up to date."""

    values: Array
    margin: int

    def clear_margin(self) -> None:
        for edge in (slice(self.margin), slice(-self.margin, None)):
            self.values[:, edge] = 0
            self.values[:, :, edge] = 0


def _margin(size: Sequence[int], before: Sequence[Axis], after: Sequence[Axis]) -> int:
    """Room for what the link before a map crops, and for the padding of the link after it."""
    cropped = [axis.cells * axis.scale - axis.size for axis in before]
    padding = [
        axis.input_size(axis.cells) - axis.padding - side for axis, side in zip(after, size, strict=False)
    ]
    return max(1, *cropped, *padding, *(axis.padding for axis in after))


def padded_maps(links: Sequence[Link], source: Array, calls: Sequence[Call]) -> list[PaddedMap]:
    """The chain's source, and each link's result. Every other map takes the same memory."""
    sizes = [source.shape[1:3], *((link.axes[0].size, link.axes[1].size) for link in links)]
    examples = [*(call.inputs[0] for call in calls), calls[-1].outputs[0]]
    axes = [(), *(link.axes for link in links), ()]
    margins = [_margin(size, axes[index], axes[index + 1]) for index, size in enumerate(sizes)]
    shapes = [
        (len(example), height + 2 * margin, width + 2 * margin, example.shape[-1])
        for example, (height, width), margin in zip(examples, sizes, margins, strict=True)
    ]
    kinds = [(index % 2, example.dtype) for index, example in enumerate(examples)]
    lengths = dict(sorted(zip(kinds, map(math.prod, shapes), strict=True), key=lambda pair: pair[1]))
    memory = {kind: np.zeros(longest, kind[1]) for kind, longest in lengths.items()}
    return [
        PaddedMap(memory[kind][: math.prod(shape)].reshape(shape), margin)
        for kind, shape, margin in zip(kinds, shapes, margins, strict=True)
    ]


class TiledLink:
    def __init__(
        self, link: Link, call: Call, source: PaddedMap, result: PaddedMap, skips: Sequence[Array]
    ) -> None:
        rows, columns = link.axes
        self._call = call
        self._source = source
        self._skips = skips
        self._strides = rows.stride, columns.stride
        self._padded = source.values[:, source.margin - rows.padding :, source.margin - columns.padding :]
        # Both are seen as (passes, row of cells, row in the cell, column of cells): a copy then shuffles.
        passes, height, width, _ = call.outputs[0].shape
        in_graph = rows.scale // link.shuffle
        uncropped = result.values[:, result.margin - rows.crop :, result.margin - columns.crop :]
        uncropped = uncropped[:, : rows.cells * rows.scale, : columns.cells * columns.scale]
        self._cells = _as_runs(uncropped.reshape(passes, rows.cells, rows.scale, columns.cells, -1))
        computed = call.outputs[0].reshape(passes, height, width, link.shuffle, -1).swapaxes(2, 3)
        self._computed = _as_runs(
            computed.reshape(passes, height // in_graph, rows.scale, width // in_graph, -1)
        )

    def run(self, tiles: Sequence[Tile]) -> None:
        self._source.clear_margin()
        window, *skip_tiles = self._call.inputs
        _, window_height, window_width, _ = window.shape
        _, height, _, width = self._computed.shape
        for row, column in tiles:
            top, left = row * self._strides[0], column * self._strides[1]
            window[:] = self._padded[:, top : top + window_height, left : left + window_width]
            for tile, skip in zip(skip_tiles, self._skips, strict=True):
                tile[:] = skip[:, row : row + height, column : column + width]
            self._call.run()
            self._cells[:, row : row + height, :, column : column + width] = self._computed
