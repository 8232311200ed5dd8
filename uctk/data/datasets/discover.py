"""Finds the inputs under a folder, and their masks."""

import dataclasses
import logging
import os
import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path

from uctk.core.errors import NoMasksError, UctkError, some
from uctk.core.files import PathLike
from uctk.core.parallel import ordered_map
from uctk.data.datasets.appearance import is_scan_file, is_too_small_for_a_scan
from uctk.data.datasets.item import Item
from uctk.data.datasets.pairing import Matcher, Pairs, folder_of, is_mask_folder, neutral
from uctk.data.datasets.walk import walk
from uctk.data.readers.formats import VOLUME_FORMATS
from uctk.data.readers.scans import data_files, group_series, split_name
from uctk.data.tables import read_by_path
from uctk.settings import InputSettings

log = logging.getLogger(__name__)

_FIRST_CHANNEL = re.compile(r"(.*)_0000(\.[A-Za-z.]+)")
_NNUNET_FOLDER = re.compile(r"images(Tr|Ts|Val)")


@dataclass
class Listing:
    items: list[Item]
    left_out: Counter[str]
    """Files that are not inputs, by reason."""
    stray_masks: list[str]
    """Files in the folder of masks that belong to no image."""
    classes: tuple[str, ...] = ()
    """Their names, where the labels give them."""
    mask_root: Path = Path()
    """The folder that was searched for masks."""


class NoInputsError(UctkError):
    """A folder holds nothing that can be segmented."""


def only_listed(listing: Listing, settings: InputSettings) -> Listing:
    """The inputs that the table of `--files` names, if there is one."""
    if not settings.files:
        return listing
    names = [item.name for item in listing.items]
    listed = read_by_path(Path(settings.files), names, root=listing.items[0].root)
    if not listed:
        raise UctkError(f"{settings.files} lists no file.")
    listing.left_out["not listed"] = len(names) - len(listed)
    return dataclasses.replace(listing, items=[i for i in listing.items if i.name in listed], stray_masks=[])


def warn_of_unpaired(items: list[Item]) -> None:
    if names := [item.name for item in items if not (item.labelled or item.problem)]:
        log.warning(
            "%d input(s) have no mask and are not compared: %s. If they show nothing, pass --unpaired empty.",
            len(names),
            some(names),
        )


def sibling_masks(root: Path) -> Path | None:
    """`masks` for `images`."""
    root = Path(os.path.abspath(root))
    for name in sorted(next(os.walk(root.parent), ("", [], []))[1]):
        if name != root.name and is_mask_folder(name) and neutral(name) == neutral(root.name):
            return root.parent / name
    return None


def _channel_groups(root: Path, names: list[str], channels: int | None) -> dict[str, tuple[str, ...]]:
    """nnU-Net's case_0000, case_0001, ...: the later channels of each first file."""
    volumes = {name for name in names if "_0" in name and split_name(name)[1] in VOLUME_FORMATS}
    groups = {}
    for first in filter(None, map(_FIRST_CHANNEL.fullmatch, volumes)):
        rest: list[str] = []
        while (name := f"{first[1]}_{len(rest) + 1:04d}{first[2]}") in volumes:
            rest.append(name)
        # Elsewhere such numbers may count patients, so the model has to agree.
        if _NNUNET_FOLDER.fullmatch((root / first[0]).parent.name) or len(rest) + 1 == channels:
            groups[first[0]] = tuple(rest)
    return groups


def _scans_among(root: Path, names: Iterable[str]) -> set[str]:
    """Of files that are named like masks. One that cannot be read may be a scan, and gets an error row."""
    doubtful = [name for name in names if not is_too_small_for_a_scan(f"{root}/{name}")]
    verdicts = ordered_map(lambda name: is_scan_file(root / name), doubtful)
    return {name for name, is_scan in zip(doubtful, verdicts, strict=True) if is_scan is not False}


class _Search:
    """The files under a root, sorted step by step into inputs, their other files and their masks."""

    def __init__(self, source: Path, settings: InputSettings, channels: int | None, alone: bool) -> None:
        """With `alone`, a file is listed with its own channels only, and nothing that might be its mask."""
        self.settings = settings
        self.root = (source if source.is_dir() else source.parent).absolute()
        self.left_out = Counter[str]()
        self.problems: dict[str, str] = {}
        if source.is_dir():
            names = sorted(walk(self.root, self.left_out, self.problems))
            if "" in self.problems:
                raise UctkError(f"{source}: {self.problems['']}.")
        else:
            start = split_name(source.name)[0].removesuffix("_0000") if alone else ""
            beside = (name for name in os.listdir(self.root) if name.startswith(start) and name[0] != ".")
            names = sorted({source.name, *(name for name in beside if split_name(name)[1])})
        self.channels = _channel_groups(self.root, names, channels)
        self.series = group_series(self.root, names) if source.is_dir() else {}
        self.data_files = {name: files for name in names if (files := data_files(self.root, name))}
        held_apart = {file for files in self.data_files.values() for file in files}
        if source.is_dir():
            self.left_out["other files"] -= len(held_apart.difference(names))
        later = held_apart.union(*self.channels.values(), *self.series.values())
        self.names = [name for name in names if name not in later]
        self.pairs = Pairs()
        self.stray_masks: list[str] = []
        self.misnamed_scans: list[str] = []

    @property
    def images(self) -> list[str]:
        return [name for name in self.names if name not in self.pairs.taken]

    def _matcher(self, names: list[str]) -> Matcher:
        return Matcher(names, self.settings, list(self.series))

    def pair_by_name(self, scans: Container[str] = ()) -> None:
        """`scans` are no masks, whatever they are called."""
        matcher = self._matcher(self.names)
        self.pairs = Pairs()
        for name in self.names:
            if name not in scans:
                matcher.add(self.pairs, name)

    def keep_scans(self, suspects: Iterable[str]) -> None:
        """A name alone never makes a file a mask."""
        if scans := _scans_among(self.root, suspects):
            self.misnamed_scans = sorted(scans)
            self.pair_by_name(scans)

    def take_stray_masks(self) -> None:
        """Those that lie among other masks, in a folder of masks, and whose image is gone."""
        folders = {folder for folder in map(folder_of, self.pairs.taken) if is_mask_folder(folder)}
        folders -= set(map(folder_of, self.pairs.masks))
        unpaired = [name for name in self.images if folder_of(name) in folders] if folders else []
        self.stray_masks = sorted(set(unpaired) - _scans_among(self.root, unpaired))
        self.pairs.taken.update(self.stray_masks)

    def pair_with_folder(self, folder: Path) -> Path:
        if folder.resolve().is_relative_to(self.root.resolve()):
            inside = folder.resolve().relative_to(self.root.resolve()).as_posix() + "/"
            self.pairs.taken.update(name for name in self.names if name.startswith(inside))
        matcher = self._matcher(self.images)
        mask_tree = f"{folder}/"
        self.pairs = Pairs(taken=self.pairs.taken)
        self.stray_masks = []
        problems: dict[str, str] = {}
        for name in sorted(walk(folder, Counter(), problems)):
            matcher.add(self.pairs, name, mask_tree)
            if mask_tree + name not in self.pairs.taken:
                self.stray_masks.append(mask_tree + name)
        self.refuse_missing_masks({mask_tree + name: cause for name, cause in problems.items()})
        return folder

    def refuse_missing_masks(self, problems: dict[str, str]) -> None:
        """An image whose mask could not be listed must not pass for one that shows nothing."""
        for folder, cause in problems.items():
            if self.settings.unpaired == "empty" and not folder.endswith("lost+found"):
                raise UctkError(f"Masks may lie in {folder}, and {cause}.")

    def item(self, name: str, labelled: bool) -> Item:
        masks = tuple(self.pairs.masks.get(name, ())) if labelled else ()
        problem = self.problems.get(name, "")
        if labelled and name in self.pairs.ambiguous:
            problem = f"its mask {Path(self.pairs.ambiguous[name]).name} fits another image too"
        blank = labelled and not (masks or problem) and self.settings.unpaired == "empty"
        channels = self.channels.get(name, ())
        return Item(
            self.root,
            name,
            channels,
            masks,
            blank,
            problem,
            more_slices=self.series.get(name, ()),
            data_files=tuple(
                file for header in (name, *channels) for file in self.data_files.get(header, ())
            ),
        )


def _no_masks(items: list[Item], scans: list[str]) -> NoMasksError:
    misnamed = f" {some(scans, 3)} are named like masks, and look like scans." if scans else ""
    return NoMasksError(
        f"No masks were found for {some([item.name for item in items], 3)}.{misnamed} Give their folder or "
        "annotations with --masks, or say how they are named with --mask-pattern, such as 'bus_*=roi_*'."
    )


def _pair(search: _Search, source: Path, masks: PathLike | None, labelled: bool) -> Path:
    """Gives the folder that the masks were looked for in."""
    root = search.root
    is_given = masks is not None and not root.samefile(masks)
    if source.is_dir() or (labelled and not is_given):
        search.pair_by_name()
        named_as_masks = sorted(search.pairs.taken)
        if labelled and not is_given and not all(is_scan_file(root / name) for name in named_as_masks):
            # The others are looked at when they are read as masks.
            named_as_masks = [name for name in named_as_masks if name in search.pairs.masks]
        search.keep_scans(named_as_masks)
    if source.is_dir():
        search.take_stray_masks()
    has_masks = bool(search.pairs.masks) if source.is_dir() else source.name in search.pairs.masks
    if masks is not None and is_given:
        return search.pair_with_folder(Path(masks).absolute())
    if labelled and masks is None and not has_masks and (sibling := sibling_masks(root)):
        return search.pair_with_folder(sibling)
    if labelled:
        search.refuse_missing_masks({n: cause for n, cause in search.problems.items() if is_mask_folder(n)})
    return root


def discover(
    source: PathLike,
    settings: InputSettings,
    masks: PathLike | None = None,
    *,
    labelled: bool = False,
    channels: int | None = None,
) -> Listing:
    """List a folder, or take one file. Only with `labelled` do the items carry their masks."""
    source = Path(source)
    if not source.exists():
        raise UctkError(f"{source} does not exist.")
    if masks is not None and not Path(masks).is_dir():
        raise UctkError(f"The folder of masks {masks} does not exist.")
    search = _Search(source, settings, channels, alone=not labelled)
    mask_root = _pair(search, source, masks, labelled)

    images = search.images if source.is_dir() else [source.name]
    if not images:
        unread = "".join(f" {name}: {cause}." for name, cause in list(search.problems.items())[:1])
        raise NoInputsError(f"{source} holds no images (pictures, DICOM, video, NIfTI, MHA or NRRD).{unread}")
    items = [search.item(name, labelled) for name in sorted([*images, *search.problems])]
    listing = Listing(items, search.left_out, [], mask_root=mask_root)
    if source.is_dir():
        listing.left_out["masks"] = len(search.names) - len(images)
        listing.stray_masks = search.stray_masks
    listing = only_listed(listing, settings)
    if labelled:
        paired = [item for item in listing.items if item.masks]
        if not paired:
            raise _no_masks(listing.items, search.misnamed_scans)
        if settings.unpaired == "skip":
            listing.left_out["with no mask"] = len(listing.items) - len(paired)
            listing.items = paired
    listing.left_out = +listing.left_out
    return listing
