"""Finds the preprocessing with which a network gives the masks that its user's own code made."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from msgspec.structs import replace

from uctk.core.errors import InputError, NoMasksError, UctkError
from uctk.core.records import Array, UInt8Array
from uctk.core.spec import CLAHE_LIMIT, default_classes
from uctk.core.uncertainty import argmax
from uctk.data.datasets.discover import discover
from uctk.data.datasets.mask_files import open_mask
from uctk.data.datasets.masks import LabelDecoder
from uctk.data.preprocess import ResizeTransform
from uctk.data.readers.scan import Geometry
from uctk.data.readers.scans import open_scan
from uctk.export.members import Prepared, describe, normalised
from uctk.export.outputs import Reading
from uctk.export.parity import MIN_MASK_DICE
from uctk.export.preprocessing import as_options, steps_in_words
from uctk.export.sources.base import Source
from uctk.settings import ExportSettings, InputSettings

log = logging.getLogger(__name__)

_MOST_IMAGES, _FEWEST_MASKS = 20, 3
_PREDICTION_SUFFIXES = ("_pred", "_prediction", "_out", "_output")
_EXACT = 0.999
_ROUNDS = 6
_HEATS = ((2, 10), (6, 3))
"""In each round, all changes run on the hardest images, and the best few go on to more of them."""
_SIDES = (224, 256, 128, 192, 320, 384, 512, 160, 288, 352, 448, 96, 64)
_CLAHE_LIMITS = (1.0, 3.0, 4.0, 40.0)  # 40 is OpenCV's default.


@dataclass(frozen=True)
class _Example:
    pixels: UInt8Array
    geometry: Geometry
    mask: UInt8Array


def _read_examples(settings: ExportSettings, channels: int, classes: int) -> list[_Example]:
    if not settings.images:
        raise UctkError(
            "--match needs the images that the masks were made of. Give their folder with --images."
        )
    inputs = InputSettings(unpaired="skip", mask_suffix=_PREDICTION_SUFFIXES)
    decoder = LabelDecoder.of(default_classes(classes), inputs)
    try:
        items = discover(settings.images, inputs, settings.match, labelled=True, channels=channels).items
    except NoMasksError as error:
        raise UctkError(
            f"{settings.match} has no mask of the images in {settings.images}. Name each as its image, "
            "or with _mask or _pred added."
        ) from error
    examples = []
    for index in np.random.default_rng(0).permutation(len(items)):
        item = items[index]
        try:
            scan = open_scan(item)
            stored = open_mask(item.root / item.masks[0], lambda scan=scan: scan, False).frame(0)  # type: ignore[misc]
            if scan.kind == "image" and stored is not None:
                mask = stored.marked().view(np.uint8) if classes == 1 else decoder.decode(stored)
                examples.append(_Example(next(scan.frames(1)).load(), scan.geometry, mask))
        except InputError as error:
            raise UctkError(f"--match cannot use {item.name}: {error}.") from error
        if len(examples) == _MOST_IMAGES:
            break
    if (marked := sum(example.mask.any() for example in examples)) < _FEWEST_MASKS:
        raise UctkError(
            f"{settings.match} has {marked} mask(s) of still images that show anything, "
            f"and --match needs {_FEWEST_MASKS}."
        )
    return examples


def _dice(found: Array, wanted: Array) -> float:
    """Over all classes together. Two empty masks agree."""
    total = np.count_nonzero(found) + np.count_nonzero(wanted)
    return 2 * np.count_nonzero((found == wanted) & (wanted > 0)) / total if total else 1.0


def _enlargements(
    planes: Array, reading: Reading, transform: ResizeTransform, shape: Sequence[int]
) -> Iterator[Array]:
    """The ways in which users bring a mask to its size. They are no part of the preprocessing."""
    probabilities = reading.probabilities(planes)
    labels = argmax(probabilities)
    if tuple(shape) != transform.geometry.shape:
        yield cv2.resize(labels, tuple(shape[::-1]), interpolation=cv2.INTER_NEAREST_EXACT)
        return
    yield transform.restore_labels(probabilities)
    yield transform.restore_map(labels, cv2.INTER_NEAREST)
    yield transform.restore_map(labels, cv2.INTER_NEAREST_EXACT)
    if not reading.is_probability:
        yield transform.restore_labels(np.concatenate([0 * planes, planes]) if len(planes) == 1 else planes)


def _with_step(settings: ExportSettings, step: str, first: bool, **changes: Any) -> ExportSettings:
    others = {other for other in settings.before_resize if other != step}
    return replace(settings, before_resize=tuple(sorted(others | {step} if first else others)), **changes)


class _Search:
    """Changes one step at a time, and goes on from the best so far. Steps that were typed stay."""

    def __init__(self, source: Source, typed: ExportSettings) -> None:
        self._source = source
        self._typed = typed
        prepared = Prepared.of(source, typed)
        self._head = prepared.head
        self._reading = prepared.reading(activated=True)
        self.examples = _read_examples(typed, source.channels, max(self._reading.channels - 1, 1))
        self.has_colour = any(x.pixels.ndim == 3 and np.ptp(x.pixels, axis=2).any() for x in self.examples)
        self._dice: dict[tuple[Any, ...], float] = {}

    def _run(self, settings: ExportSettings, index: int) -> float:
        example, member = self.examples[index], describe(self._source, settings)
        wanted = member.input
        assert wanted is not None
        key = wanted, member.mean, member.std, index
        if key not in self._dice:
            transform = ResizeTransform.of(example.geometry, wanted.size, None, wanted.preprocessing)
            try:
                image = transform.resize_image(
                    example.pixels, wanted.channels, wanted.preprocessing.normalise
                )
                raw = self._source.run(normalised(member, image))[self._head]
            except UctkError:  # The network does not take this size.
                return 0
            masks = _enlargements(
                self._reading.planes(raw, wanted.size), self._reading, transform, example.mask.shape
            )
            self._dice[key] = max(_dice(mask, example.mask) for mask in masks)
        return self._dice[key]

    def dice(self, settings: ExportSettings, indices: Sequence[int] = ()) -> float:
        return float(np.mean([self._run(settings, index) for index in indices or range(len(self.examples))]))

    def _intensities(self, settings: ExportSettings) -> Iterator[ExportSettings]:
        typed = self._typed
        fixed: list[Any] = [(None, None), ((0.0,), (1.0,)), ((0.5,), (0.5,)), ((0.0,), (1 / 255,))]
        if typed.mean or typed.std or self._source.statistics:
            fixed = [(typed.mean, typed.std)]
        if typed.normalise in (None, "fixed"):
            for mean, std in fixed:
                yield _with_step(settings, "normalise", False, normalise=typed.normalise, mean=mean, std=std)
        for method in ("zscore", "minmax"):
            if typed.normalise in (None, method):
                for first in (False, True):
                    yield _with_step(
                        settings, "normalise", first, normalise=method, mean=typed.mean, std=typed.std
                    )

    def _sizes(self) -> list[tuple[int, ...]]:
        """A size that all masks share may be the network's."""
        shapes = {example.mask.shape for example in self.examples}
        shared = [shape for shape in shapes if len(shapes) == 1 and min(shape) >= 32 and max(shape) <= 1024]
        return [*shared, *((side,) for side in _SIDES)]

    def _changes(self, settings: ExportSettings) -> Iterator[ExportSettings]:
        typed = self._typed
        if self.has_colour and self._source.channels == 3 and not (typed.grey or typed.bgr):
            for grey, bgr in ((True, False), (False, False), (False, True)):
                yield replace(settings, grey=grey, bgr=bgr)
        for resize in [typed.resize] if typed.resize else ("area", "bilinear", "bicubic", "nearest", "pool"):
            for antialias in [True] if typed.antialias else (False, True):
                if resize != "pool" or not antialias:
                    yield replace(settings, resize=resize, antialias=antialias)
        yield from self._intensities(settings)
        yield _with_step(settings, "pad", False, pad=typed.pad, pad_at=typed.pad_at)
        yield _with_step(settings, "clahe", False, clahe=typed.clahe, clahe_limit=typed.clahe_limit)
        for first in (True, False):
            for place in ("centre", "corner"):
                yield _with_step(settings, "pad", first, pad=True, pad_at=place)
            yield _with_step(settings, "clahe", first, clahe=True)
        if settings.clahe and typed.clahe_limit == CLAHE_LIMIT:
            yield from (replace(settings, clahe_limit=limit) for limit in _CLAHE_LIMITS)
        if not (typed.size or self._source.size):
            yield from (replace(settings, size=size) for size in self._sizes())

    def _round(self, start: ExportSettings) -> list[ExportSettings]:
        """The changes that did best, or the first that is exact."""
        hardest = sorted(range(len(self.examples)), key=lambda index: self._run(start, index))
        hardest.sort(key=lambda index: not self.examples[index].mask.any())
        changes = list(dict.fromkeys(self._changes(start)))
        for images, kept in _HEATS:
            for change in changes:
                if self.dice(change, hardest[:images]) >= _EXACT and self.dice(change) >= _EXACT:
                    return [change]
            changes = sorted(changes, key=lambda change: -self.dice(change, hardest[:images]))[:kept]
        return changes

    def best(self) -> ExportSettings:
        finalists, tried = [self._typed], set()
        for _ in range(_ROUNDS):
            best = max(finalists, key=self.dice)
            if self.dice(best) >= _EXACT or (self.dice(best) >= MIN_MASK_DICE and self.dice(best) in tried):
                break
            # Settings that are spelled differently and mean the same have the same Dice.
            start = max((x for x in finalists if self.dice(x) not in tried), key=self.dice, default=None)
            if start is None:
                break
            tried.add(self.dice(start))
            finalists += self._round(start)
        return max(finalists, key=self.dice)


def match(source: Source, typed: ExportSettings) -> tuple[ExportSettings, dict[str, float]]:
    """The settings with those steps, and the figures that prove them."""
    search = _Search(source, typed)
    best = search.best()
    dice, count = search.dice(best), len(search.examples)
    if not dice >= MIN_MASK_DICE:
        steps = ", ".join(steps_in_words(describe(source, best)).values())
        raise UctkError(
            f"No preprocessing gives your masks: on {count} images the closest has a mean Dice of "
            f"{dice:.3f}, and {MIN_MASK_DICE} is required. It is {steps} "
            f"({as_options(best) or 'the defaults'}). Give the steps that you know, such as your own "
            "--mean and --std, and masks with no clean-up or threshold of their own."
        )
    if source.channels == 3 and not (search.has_colour or typed.grey or typed.bgr):
        log.warning(
            "None of these images has colour, so RGB is assumed for those that do. See --grey and --bgr."
        )
    return best, {"images": count, "mean_dice": dice}
