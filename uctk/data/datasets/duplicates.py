"""Finds near-duplicate images, and the groups that must stay on one side of a split."""

import logging
import re
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from uctk.core.errors import InputError, some
from uctk.core.files import PathLike
from uctk.core.parallel import Progress, ordered_map, silent
from uctk.core.records import Array
from uctk.data.datasets.discover import discover
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import open_scan
from uctk.settings import InputSettings

log = logging.getLogger(__name__)

SIMILARITY, _FINE_SIMILARITY = 0.7, 0.4
_SIDE, _FINE_SIDE = 16, 32
_COARSE, _LENGTH = _SIDE**2, _SIDE**2 + _FINE_SIDE**2
_BRIGHTEST_FRAME = 24
_EXHAUSTIVE, _LEAF, _TREES = 4096, 128, 32
_VOLUME_PHASE = re.compile(r"(.+)_frame\d+\.nii(?:\.gz)?")


def _structure(pixels: Array, side: int) -> Array:
    """A unit vector that gain, size, compression and callipers barely move."""
    small = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)
    small = small.reshape(side, side, -1).mean(2, dtype=np.float32)
    # A scanner's black frame is the same in all its images, so it and its edge must not count.
    black = min(float(small.min()), _BRIGHTEST_FRAME) + 4
    shown = cv2.erode((small >= black).astype(np.float32), np.ones((3, 3), np.uint8))
    local = cv2.GaussianBlur(small * shown, (0, 0), 1.5) / (cv2.GaussianBlur(shown, (0, 0), 1.5) + 1e-6)
    detail = (small - local) * shown
    detail = np.tanh(detail / max(float(np.abs(detail).sum() / (shown.sum() + 1)), 0.1) / 2)
    return np.asarray(detail.ravel() / max(float(np.linalg.norm(detail)), 1), np.float32)


def signature(pixels: Array) -> Array:
    """Coarse structure, to find candidates by, then finer structure to confirm them."""
    return np.hstack([_structure(pixels, _SIDE), _structure(pixels, _FINE_SIDE)])


def _leaves(signatures: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Halve the set along random directions until the parts are small. Twins tend to stay together."""
    depth = int(np.ceil(np.log2(len(signatures) / _LEAF)))
    along = signatures @ rng.standard_normal((signatures.shape[1], depth), np.float32)
    parts = [np.arange(len(signatures))]
    for level in range(depth):
        parts = [half for p in parts for half in np.array_split(p[np.argsort(along[p, level])], 2)]
    return map(np.sort, parts)


def _near_duplicates(signatures: Array) -> Iterator[tuple[Array, Array]]:
    """Sets of rows, each with its matrix of similarities, which is 0 where two are not twins.

    Large sets cost n log n, not n squared.
    """
    coarse, rng = signatures[:, :_COARSE].astype(np.float32), np.random.default_rng(0)
    leaves: Iterator[Array] = iter([np.arange(len(coarse))])
    if len(coarse) > _EXHAUSTIVE:
        leaves = (leaf for _ in range(_TREES) for leaf in _leaves(coarse, rng))
    for leaf in leaves:
        block = coarse[leaf]
        similarity = np.triu(block @ block.T, 1)
        alike = similarity > SIMILARITY
        if (has_match := alike.any(0) | alike.any(1)).any():
            fine, part = (
                signatures[leaf[has_match], _COARSE:].astype(np.float32),
                np.ix_(has_match, has_match),
            )
            yield leaf[has_match], similarity[part] * (alike[part] & (fine @ fine.T > _FINE_SIMILARITY))


def similar_pairs(signatures: Array) -> dict[tuple[int, int], float]:
    """Pairs of rows (i < j) with their similarity."""
    pairs: dict[tuple[int, int], float] = {}
    for rows, similarity in _near_duplicates(signatures):
        i, j = np.nonzero(similarity)
        pairs.update(
            zip(zip(rows[i].tolist(), rows[j].tolist(), strict=True), similarity[i, j].tolist(), strict=True)
        )
    return pairs


class SignatureSet:
    """A growing set of signatures."""

    def __init__(self) -> None:
        self._rows, self._count = np.empty((64, _LENGTH), np.float32), 0

    def add(self, own: Array) -> None:
        if self._count == len(self._rows):
            self._rows = np.vstack([self._rows, np.empty_like(self._rows)])
        self._rows[self._count] = own
        self._count += 1

    def has_near_duplicate(self, own: Array) -> bool:
        alike = np.flatnonzero(self._rows[: self._count, :_COARSE] @ own[:_COARSE] > SIMILARITY)
        return bool((self._rows[alike, _COARSE:] @ own[_COARSE:] > _FINE_SIMILARITY).any())


def describe(item: Item) -> tuple[Array, str | None]:
    """An input's signature (a clip's is that of its first frame) and its patient, if it says."""
    scan = open_scan(item)
    if scan.kind == "volume":  # Slices of different people look alike, so only the name counts.
        phase = _VOLUME_PHASE.fullmatch(item.name)
        return np.zeros(_LENGTH), phase[1] if phase else None
    return signature(next(scan.frames(1)).load()), scan.patient


def _described(items: Sequence[Item], progress: Progress) -> tuple[Array, list[str | None]]:
    def attempt(item: Item) -> tuple[Array, str | None] | None:
        try:
            return describe(item)
        except InputError:
            return None

    signatures, unread = np.zeros((len(items), _LENGTH), np.float16), []
    patients: list[str | None] = [None] * len(items)
    for index, found in enumerate(ordered_map(attempt, items)):
        if found is None:
            unread.append(items[index].name)
        else:
            signatures[index], patients[index] = found
        progress("comparing", index + 1, len(items))
    if unread:
        log.warning("%d file(s) could not be read and were not compared: %s", len(unread), some(unread))
    return signatures, patients


def find_duplicates(
    source: PathLike, inputs: InputSettings = InputSettings(), progress: Progress = silent
) -> list[tuple[str, str, float]]:
    """Pairs of paths that show the same scan, with their similarity, most alike first."""
    items = discover(source, inputs).items
    pairs = similar_pairs(_described(items, progress)[0])
    return [
        (items[i].name, items[j].name, pairs[i, j]) for i, j in sorted(pairs, key=lambda p: (-pairs[p], p))
    ]
