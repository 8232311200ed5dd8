"""Tells images from masks by their names, as public datasets lay them out. Reads no file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from uctk.data.readers.scans import format_of, split_name

SUFFIXES = ("_mask", "_tumor", "_other", "_annotation", "_gt", "_segmentation", "_label")

_MASK_WORD = r"masks?|labels?|annotations?|ground[ _-]?truths?|gts?|segmentation(?:class|s)?|segs?"
_IMAGE_WORD = r"(?:jpeg)?images?|imgs?|scans?|originals?"
_SPLIT = r"(?=(?:tr|ts|val)?(?![a-z]))"  # nnU-Net's imagesTr, labelsTs
_MASK_FOLDER = re.compile(rf"(?<![a-z])(?:{_MASK_WORD}){_SPLIT}")
_ROLE = re.compile(rf"(?<![a-z])(?:{_MASK_WORD}|{_IMAGE_WORD}){_SPLIT}")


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


@dataclass
class Pairs:
    masks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The masks of each image that has any."""
    taken: set[str] = field(default_factory=set)
    """The files that are masks."""
    ambiguous: set[str] = field(default_factory=set)
    """Images that share a mask with another image."""


class Matcher:
    def __init__(self, names: Iterable[str], suffixes: Sequence[str]) -> None:
        endings = "|".join(re.escape(suffix.lower()) for suffix in (*suffixes, *SUFFIXES))
        self._suffixed = re.compile(rf"(.+?)(?:{endings})(?:_?\d+)?")
        self._names = names
        self._index: dict[tuple[str, str], list[str]] | None = None

    def base(self, stem: str) -> str | None:
        """`a` for `a_mask_1`."""
        found = self._suffixed.fullmatch(stem.lower())
        return found[1] if found else None

    def _images(self, folder: str, stem: str) -> Iterator[list[str]]:
        """The files that a mask of this name could belong to, the closest match first."""
        if self._index is None:  # An archive with no masks never needs it.
            self._index = defaultdict(list)
            for name in self._names:
                parent, _, file = name.rpartition("/")
                self._index[neutral(parent), split_name(file)[0].lower()].append(name)
        key, stem = neutral(folder), stem.lower()
        yield self._index.get((key, stem), [])
        yield self._index.get((key, f"{stem}_0000"), [])
        # uctk's own masks keep the image's extension: a.jpg.png
        same_stem = self._index.get((key, split_name(stem)[0]), [])
        yield [name for name in same_stem if name.lower().rpartition("/")[2] == stem]

    def _owners(self, folder: str, stem: str, is_mask: bool) -> list[str]:
        def first(stem: str, fits: Callable[[str], bool]) -> list[str]:
            options = (
                [n for n in names if fits(n.rpartition("/")[0])] for names in self._images(folder, stem)
            )
            return next(filter(None, options), [])

        def apart(other: str) -> bool:
            return is_mask or _mask_words(other) < _mask_words(folder)

        base, in_mask_folder = self.base(stem), is_mask or is_mask_folder(folder)
        if in_mask_folder and (owners := first(stem, apart)):
            return owners
        return (first(base, folder.__eq__) or first(base, apart)) if base else []

    def add(self, pairs: Pairs, name: str, prefix: str = "") -> None:
        """Record `name` if it is some image's mask. With a prefix, it lies in a tree of masks."""
        if format_of(name) not in ("image", "nifti"):
            return
        folder, _, file = name.rpartition("/")
        mask, owners = name, self._owners(folder, split_name(file)[0], bool(prefix))
        if not owners and folder:  # a clip's masks: a folder named after it, with a file per frame
            parent, _, last = folder.rpartition("/")
            owners = self._owners(parent, last, bool(prefix))
            mask, owners = folder, [o for o in owners if format_of(o) != "nifti"]
        if owners:
            pairs.taken.add(prefix + name)
        if len(owners) > 1:
            pairs.ambiguous.update(owners)
        for owner in owners:
            if prefix + mask not in pairs.masks[owner]:
                pairs.masks[owner].append(prefix + mask)
