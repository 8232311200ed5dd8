"""Frames in any order, from readers that give them one after another."""

import threading
from collections import OrderedDict
from collections.abc import Iterator

from uctk.core.errors import InputError
from uctk.core.records import UInt8Array
from uctk.data.datasets.item import Item
from uctk.data.readers.scan import Frame
from uctk.data.readers.scans import open_scan

_MOST_OPEN = 4
_WINDOW_PIXELS = 100_000_000
"""Of the frames that each open scan holds on to, so that a step back seldom decodes it again."""


class _OpenScan:
    def __init__(self, item: Item) -> None:
        self._scan = open_scan(item)
        height, width = self._scan.geometry.shape
        self._window_length = max(1, _WINDOW_PIXELS // (height * width))
        self._window: OrderedDict[int, Frame] = OrderedDict()
        self._frames: Iterator[Frame] = self._scan.frames(1)
        self._lock = threading.Lock()

    def load(self, index: int) -> UInt8Array:
        with self._lock:
            if self._window and index < next(iter(self._window)):
                self._window.clear()
                self._frames = self._scan.frames(1)
            while index not in self._window:
                if (frame := next(self._frames, None)) is None:
                    raise InputError(f"it has no frame {index}")
                self._window[frame.index] = frame
                if len(self._window) > self._window_length:
                    self._window.popitem(last=False)
            return self._window[index].load()


class FrameReader:
    """Keeps the latest clips and volumes open. Threads may share it."""

    def __init__(self) -> None:
        self._open: OrderedDict[Item, _OpenScan] = OrderedDict()
        self._lock = threading.Lock()

    def load(self, item: Item, index: int | None) -> UInt8Array:
        """`index` is None for a still image."""
        if index is None:
            return _OpenScan(item).load(0)
        with self._lock:
            if item not in self._open:
                self._open[item] = _OpenScan(item)
            self._open.move_to_end(item)
            scan = self._open[item]
            if len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)
        return scan.load(index)
