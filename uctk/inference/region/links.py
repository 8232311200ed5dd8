"""Runs a link tile by tile, from one map of all passes to the next."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from uctk.core.records import Array
from uctk.inference.region.chain import Link
from uctk.inference.region.tiles import Tile


class Call(NamedTuple):
    """A compiled graph with buffers of its own: fill `inputs`, `run`, and read `outputs`."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    run: Callable[[], Any]


def _as_runs(values: Array) -> Array:
    """Each run of the last axis as one item, which numpy copies several times as fast as its numbers."""
    return values.view(f"V{values.shape[-1] * values.itemsize}")[..., 0]


class PaddedMap:
    """A tensor of all passes, channels last, within a margin of zeros. Only some tiles are up to date."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, margin: int) -> None:
        passes, height, width, channels = shape
        self.margin = margin
        self.values = np.zeros((passes, height + 2 * margin, width + 2 * margin, channels), dtype)
        self.inside = self.values[:, margin : margin + height, margin : margin + width]

    def clear_margin(self) -> None:
        margin = self.margin
        for edge in (slice(margin), slice(-margin, None)):
            self.values[:, edge] = 0
            self.values[:, :, edge] = 0


def margin_for(links: Sequence[Link]) -> int:
    """Room for any padding, and for what any crop drops."""
    axes = [axis for link in links for axis in link.axes]
    return max(
        *(max(axis.padding, axis.kernel - 1) for axis in axes),
        *(axis.cells * axis.scale - axis.size for axis in axes),
    )


class TiledLink:
    def __init__(
        self, link: Link, call: Call, source: PaddedMap, result: PaddedMap, skips: Sequence[Array]
    ) -> None:
        rows, columns = link.axes
        self._call = call
        self._result = result
        self._skips = skips
        self._strides = rows.stride, columns.stride
        self._padded = source.values[:, source.margin - rows.padding :, source.margin - columns.padding :]
        self._overhangs = any(axis.cells * axis.scale > axis.size for axis in link.axes)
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
        if self._overhangs:
            self._result.clear_margin()
