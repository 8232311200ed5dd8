"""Finds near-duplicate images."""

import logging
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from uctk.core.errors import InputError, some
from uctk.core.files import PathLike
from uctk.core.parallel import Progress, ordered_map, silent
from uctk.core.records import Array
from uctk.data.datasets.discover import discover
from uctk.data.datasets.item import Item
from uctk.data.readers.scan import Scan
from uctk.data.readers.scans import open_scan
from uctk.settings import InputSettings

log = logging.getLogger(__name__)

SIMILARITY = 0.7
_FINE_SIMILARITY = 0.4
MAX_MATCHES = 20
"""Pairs that are listed for one image. The frames of a clip would otherwise make millions."""
_SIDE = 16
_FINE_SIDE = 32
_COARSE = _SIDE**2
SIGNATURE_LENGTH = _SIDE**2 + _FINE_SIDE**2
_BRIGHTEST_FRAME = 24
_EXHAUSTIVE = 4096
_LEAF = 128
_TREES = 32
_BLOCK_ROWS = 256


def _structure(small: Array) -> Array:
    """A unit vector that gain, size, compression and callipers barely move."""
    # A scanner's black frame is the same in all its images, so it and its edge must not count.
    black = min(float(small.min()), _BRIGHTEST_FRAME) + 4
    shown = cv2.erode((small >= black).astype(np.float32), np.ones((3, 3), np.uint8))
    local = cv2.GaussianBlur(small * shown, (0, 0), 1.5) / (cv2.GaussianBlur(shown, (0, 0), 1.5) + 1e-6)
    detail = (small - local) * shown
    detail = np.tanh(detail / max(float(np.abs(detail).sum() / (shown.sum() + 1)), 0.1) / 2)
    return np.asarray(detail.ravel() / max(float(np.linalg.norm(detail)), 1), np.float32)


def signature(pixels: Array) -> Array:
    """Coarse structure, to find candidates by, then finer structure to confirm them."""
    fine = cv2.resize(pixels, (_FINE_SIDE, _FINE_SIDE), interpolation=cv2.INTER_AREA)
    fine = fine.reshape(_FINE_SIDE, _FINE_SIDE, -1).mean(2, dtype=np.float32)
    coarse = cv2.resize(fine, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return np.hstack([_structure(coarse), _structure(fine)])


def scan_signature(scan: Scan, first_frame: Array | None = None) -> Array:
    """That of its first frame. A volume's matches nothing, since slices of different people look alike."""
    if scan.kind == "volume":
        return np.zeros(SIGNATURE_LENGTH, np.float32)
    return signature(next(scan.frames(1)).load() if first_frame is None else first_frame)


def _leaves(signatures: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Halve the set along random directions until the parts are small. Like rows tend to stay together."""
    depth = int(np.ceil(np.log2(len(signatures) / _LEAF)))
    along = signatures @ rng.standard_normal((signatures.shape[1], depth), np.float32)
    parts = [np.arange(len(signatures))]
    for level in range(depth):
        parts = [half for p in parts for half in np.array_split(p[np.argsort(along[p, level])], 2)]
    return map(np.sort, parts)


def similarity_blocks(signatures: Array) -> Iterator[tuple[Array, Array]]:
    """Sorted sets of indices, each with the similarities of its first few to those that follow them.

    A similarity is 0 where two are not near-duplicates. Large sets cost n log n, not n squared.
    """
    coarse = signatures[:, :_COARSE].astype(np.float32)
    leaves: Iterator[Array] = iter([np.arange(len(coarse))])
    if len(coarse) > _EXHAUSTIVE:
        rng = np.random.default_rng(0)
        leaves = (leaf for _ in range(_TREES) for leaf in _leaves(coarse, rng))
    for leaf in leaves:
        vectors = coarse[leaf]
        alike = np.triu(vectors @ vectors.T > SIMILARITY, 1)
        has_match = alike.any(0) | alike.any(1)
        indices = leaf[has_match]
        vectors = vectors[has_match]
        fine = signatures[indices, _COARSE:].astype(np.float32)
        for start in range(0, len(indices), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            similarity = vectors[rows] @ vectors[start:].T
            confirmed = (similarity > SIMILARITY) & (fine[rows] @ fine[start:].T > _FINE_SIMILARITY)
            yield indices[start:], similarity * np.triu(confirmed, 1)


def similar_pairs(signatures: Array) -> dict[tuple[int, int], float]:
    """Pairs of rows (i < j) with their similarity: for each i, the MAX_MATCHES most alike."""
    partners = np.full((len(signatures), MAX_MATCHES), -1)
    similarities = np.zeros(partners.shape, np.float32)
    for columns, block in similarity_blocks(signatures):
        rows = columns[: len(block)]
        # A pair that an earlier block held must not take a second place.
        places = np.searchsorted(columns, partners[rows]).clip(max=len(columns) - 1)
        row, column = np.nonzero(columns[places] == partners[rows])
        block[row, places[row, column]] = 0
        merged = np.hstack([similarities[rows], block])
        best = np.argpartition(-merged, MAX_MATCHES - 1)[:, :MAX_MATCHES]
        kept = np.take_along_axis(partners[rows], best.clip(max=MAX_MATCHES - 1), 1)
        similarities[rows] = np.take_along_axis(merged, best, 1)
        chosen = np.where(best < MAX_MATCHES, kept, columns[(best - MAX_MATCHES).clip(0)])
        partners[rows] = np.where(similarities[rows] > 0, chosen, -1)
    first, place = np.nonzero(similarities)
    pairs = zip(first.tolist(), partners[first, place].tolist(), strict=True)
    return dict(zip(pairs, similarities[first, place].tolist(), strict=True))


class SignatureSet:
    """A growing set of signatures."""

    def __init__(self) -> None:
        self._rows = np.empty((64, SIGNATURE_LENGTH), np.float32)
        self._count = 0

    def add(self, signature: Array) -> None:
        if self._count == len(self._rows):
            self._rows = np.vstack([self._rows, np.empty_like(self._rows)])
        self._rows[self._count] = signature
        self._count += 1

    def has_near_duplicate(self, signature: Array) -> bool:
        alike = np.flatnonzero(self._rows[: self._count, :_COARSE] @ signature[:_COARSE] > SIMILARITY)
        return bool((self._rows[alike, _COARSE:] @ signature[_COARSE:] > _FINE_SIMILARITY).any())


def read_signatures(items: Sequence[Item], progress: Progress) -> Array:
    """A row for each item. That of a file that cannot be read matches nothing."""

    def attempt(item: Item) -> Array | None:
        try:
            return scan_signature(open_scan(item))
        except InputError:
            return None

    signatures = np.zeros((len(items), SIGNATURE_LENGTH), np.float16)
    unread = []
    for index, row in enumerate(ordered_map(attempt, items)):
        if row is None:
            unread.append(items[index].name)
        else:
            signatures[index] = row
        progress("comparing", index + 1, len(items))
    if unread:
        log.warning("%d file(s) could not be read and were not compared: %s", len(unread), some(unread))
    return signatures


def find_duplicates(
    source: PathLike, inputs: InputSettings = InputSettings(), progress: Progress = silent
) -> list[tuple[str, str, float]]:
    """Pairs of paths that show the same scan, with their similarity, most alike first."""
    items = discover(source, inputs).items
    pairs = similar_pairs(read_signatures(items, progress))
    ranked = sorted((-similarity, i, j) for (i, j), similarity in pairs.items())
    return [(items[i].name, items[j].name, -negated) for negated, i, j in ranked]
