"""Tells images from masks by their names, as public data sets lay them out. Reads no file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from uctk.core.errors import UctkError
from uctk.data.readers.formats import VOLUME_FORMATS
from uctk.data.readers.scans import split_name
from uctk.settings import InputSettings

SUFFIXES = ("_mask", "_tumor", "_other", "_annotation", "_gt", "_segmentation", "_label", "-label", ".seg")
_PREFIXED = re.compile(r"(?:mask|gt|label|annotation|segmentation)[ _-](.+)", re.IGNORECASE)
_IMAGE_PREFIX = re.compile(r"^\D*[ _-]")
"""What stands where a mask has its prefix, as in `bus_0001` and `mask_0001`. It numbers no patient."""

_MASK_WORD = r"masks?|labels?|annotations?|ground[ _-]?truths?|gts?|segmentation(?:class|object|s)?|segs?"
_IMAGE_WORD = r"(?:jpeg)?images?|imgs?|scans?|originals?"
_SPLIT = r"(?=(?:tr|ts|val)?(?![a-z]))"  # nnU-Net's imagesTr, labelsTs
_MASK_FOLDER = re.compile(rf"(?<![a-z])(?:{_MASK_WORD}){_SPLIT}")
_ROLE = re.compile(rf"(?<![a-z])(?:{_MASK_WORD}|{_IMAGE_WORD}){_SPLIT}")
_MASK_STEM = re.compile(_MASK_WORD, re.IGNORECASE)
_MASK_FORMATS = ("image", *VOLUME_FORMATS)
_INSTANCE_FOLDER = "SegmentationObject"
"""VOC's masks there number objects, not classes."""


@lru_cache(maxsize=1024)
def _mask_words(folder: str) -> int:
    """A count, since the images too may lie under a folder such as `segmentation`."""
    return len(_MASK_FOLDER.findall(folder.lower()))


def is_mask_folder(folder: str) -> bool:
    return _mask_words(folder) > 0


@lru_cache(maxsize=1024)
def neutral(folder: str) -> str:
    """A folder's path without the words for its role: `test-image` and `test-mask` give `test`."""
    parts = (_ROLE.sub("", part).strip(" _-") for part in folder.lower().split("/"))
    return "/".join(part for part in parts if part)


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def _stem(name: str) -> str:
    return split_name(name.rpartition("/")[2])[0]


@dataclass(frozen=True)
class _Pattern:
    """A way to get from a mask's stem to its image's."""

    mask: re.Pattern[str]
    before: str = ""
    after: str = ""

    @staticmethod
    def parse(text: str) -> "_Pattern":
        """`roi_*`, or `bus_*=roi_*`. A second * in the mask's name stands for anything."""
        image, _, mask = (split_name(part.strip())[0] for part in text.rpartition("="))
        image = image or "*"
        if image.count("*") != 1 or "*" not in mask or "/" in text:
            raise UctkError(
                f"mask-pattern takes a file name with * for what image and mask share, such as roi_* "
                f"or bus_*=roi_*, not {text!r}. Give a folder of masks with --masks."
            )
        first, *others = map(re.escape, mask.split("*"))
        before, after = image.split("*")
        return _Pattern(re.compile(f"{first}(.+?){'.*'.join(others)}", re.IGNORECASE), before, after)

    @staticmethod
    def of_suffixes(suffixes: Sequence[str]) -> "_Pattern":
        return _Pattern(
            re.compile(rf"(.+?)(?:{'|'.join(map(re.escape, suffixes))})(?:_?\d+)?", re.IGNORECASE)
        )

    def image_stem(self, mask_stem: str) -> str | None:
        match = self.mask.fullmatch(mask_stem)
        return match and self.before + match[1] + self.after


@dataclass
class Pairs:
    masks: dict[str, list[str]] = field(default_factory=dict)
    """The masks of each image that has any."""
    taken: set[str] = field(default_factory=set)
    """The files that are masks."""
    ambiguous: dict[str, str] = field(default_factory=dict)
    """Images that share a mask with another image, and that mask."""


_Index = dict[tuple[str, str], list[str]]
"""Names by their neutral folder and their stem in lower case."""


class Matcher:
    """`series` are those of `names` that stand for a folder of slices, whose masks are named after it."""

    def __init__(self, names: Sequence[str], settings: InputSettings, series: Sequence[str] = ()) -> None:
        self._names = names
        self._series = series
        self._patterns = [_Pattern.parse(text) for text in settings.mask_pattern or ()]
        self._takes_usual_names = not self._patterns
        if suffixes := settings.mask_suffix if self._patterns else (*settings.mask_suffix, *SUFFIXES):
            self._patterns.append(_Pattern.of_suffixes(suffixes))
        if self._takes_usual_names:
            self._patterns.append(_Pattern(_PREFIXED))
        any_name = [_MASK_WORD, *(pattern.mask.pattern for pattern in self._patterns)]
        self._names_a_mask = re.compile("|".join(any_name), re.IGNORECASE)

    @cached_property
    def _by_stem(self) -> _Index:
        """An archive with no masks never needs it."""
        index: _Index = defaultdict(list)
        for name in self._names:
            index[neutral(folder_of(name)), _stem(name).lower()].append(name)
        for name in self._series:
            parent, _, last = folder_of(name).rpartition("/")
            index[neutral(parent), last.lower()].append(name)
        return index

    @cached_property
    def _by_stem_without_prefix(self) -> _Index:
        index: _Index = defaultdict(list)
        for (folder, stem), names in self._by_stem.items():
            if not self._names_a_mask.fullmatch(stem):
                index[folder, _IMAGE_PREFIX.sub("", stem)] += names
        return index

    @cached_property
    def _by_folder(self) -> dict[str, list[str]]:
        """Without the files whose whole name is a word for a mask."""
        index = defaultdict(list)
        for name in self._names:
            if not _MASK_STEM.fullmatch(_stem(name)):
                index[folder_of(name)].append(name)
        return index

    def _images(self, folder: str, stem: str) -> Iterator[list[str]]:
        """The files that a mask of this name could belong to, the closest match first."""
        key, stem = neutral(folder), stem.lower()
        yield self._by_stem.get((key, stem), [])
        for ending in ("_0000", "_image", "_img"):
            yield self._by_stem.get((key, stem + ending), [])
        # uctk's own masks keep the image's extension: a.jpg.png
        same_stem = self._by_stem.get((key, split_name(stem)[0]), [])
        yield [name for name in same_stem if name.lower().rpartition("/")[2] == stem]

    def _candidates(self, folder: str, stem: str, in_mask_tree: bool) -> Iterator[tuple[str, list[str]]]:
        """Each stem that a mask's image could have, with the images that have it. The best come first."""

        def is_apart(other: str) -> bool:
            return in_mask_tree or _mask_words(other) < _mask_words(folder)

        def is_beside(other: str) -> bool:
            return other == folder or (bool(self._series) and other != "" and folder_of(other) == folder)

        def within(names: list[str], fits: Callable[[str], bool]) -> list[str]:
            return [name for name in names if fits(folder_of(name)) and (in_mask_tree or _stem(name) != stem)]

        if in_mask_tree or is_mask_folder(folder):
            for names in self._images(folder, stem):
                yield stem, [name for name in names if is_apart(folder_of(name))]
        for pattern in self._patterns:
            if image_stem := pattern.image_stem(stem):
                for fits in (is_beside, is_apart):
                    yield from (
                        (image_stem, within(names, fits)) for names in self._images(folder, image_stem)
                    )
        if self._takes_usual_names and (prefixed := _PREFIXED.fullmatch(stem)):
            names = self._by_stem_without_prefix.get((neutral(folder), prefixed[1].lower()), [])
            yield from ((prefixed[1], within(names, fits)) for fits in (is_beside, is_apart))
        if self._takes_usual_names and _MASK_STEM.fullmatch(stem):  # case1/scan.png and case1/mask.png
            names = self._by_folder.get(folder, [])
            yield stem, names if len(names) == 1 else []

    def _owners(self, folder: str, stem: str, in_mask_tree: bool) -> list[str]:
        if not (in_mask_tree or is_mask_folder(folder) or self._names_a_mask.fullmatch(stem)):
            return []
        for image_stem, names in self._candidates(folder, stem, in_mask_tree):
            if len(names) > 1:  # Case counts where it tells two images apart.
                names = [n for n in names if image_stem in (_stem(n), n.rpartition("/")[2])] or names
                shared = [len(set(folder_of(n).split("/")) & set(folder.split("/"))) for n in names]
                names = [name for name, count in zip(names, shared, strict=True) if count == max(shared)]
            if names:
                return names
        return []

    def add(self, pairs: Pairs, name: str, mask_tree: str = "") -> None:
        """Record `name` if it is some image's mask. It runs from `mask_tree`, if the masks have their own."""
        folder, _, file = name.rpartition("/")
        stem, file_format = split_name(file)
        if file_format not in _MASK_FORMATS:
            return
        mask = name
        owners = self._owners(folder, stem, bool(mask_tree))
        if (
            not owners and folder and file_format == "image"
        ):  # a clip's masks: a folder named after it, with a file per frame
            parent, _, last = folder.rpartition("/")
            mask = folder
            owners = self._owners(parent, last, bool(mask_tree))
        if not owners:
            return
        pairs.taken.add(mask_tree + name)
        if _INSTANCE_FOLDER in folder:
            return
        for owner in owners:
            if len(owners) > 1:
                pairs.ambiguous[owner] = mask
            if mask_tree + mask not in (masks := pairs.masks.setdefault(owner, [])):
                masks.append(mask_tree + mask)
