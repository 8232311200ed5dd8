"""Finds the inputs under a folder, and their masks."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from uctk.core.errors import NoMasksError, UctkError, some
from uctk.core.files import CURVES, GENERATED_FOLDERS, REVIEW_FOLDER, STATE_FOLDER, PathLike
from uctk.data.datasets import pairing
from uctk.data.datasets.item import Item
from uctk.data.readers.scans import is_dicom, split_name
from uctk.data.tables import read_by_path
from uctk.settings import InputSettings

_FIRST_CHANNEL = re.compile(r"(.*)_0000(\.nii(?:\.gz)?)")
_NNUNET_FOLDER = re.compile(r"images(Tr|Ts|Val)")


log = logging.getLogger(__name__)


@dataclass
class Listing:
    items: list[Item]
    left_out: Counter[str]
    """Files that are not inputs, by reason."""
    stray_masks: list[str]
    """Files in the folder of masks that belong to no image."""
    classes: tuple[str, ...] = ()
    """Their names, where the labels give them."""


def warn_of_unpaired(items: list[Item]) -> None:
    if names := [item.name for item in items if not item.labelled]:
        log.warning(
            "%d input(s) have no mask and are not compared: %s. If they show nothing, pass --unpaired empty.",
            len(names),
            some(names),
        )


def _is_input(entry: os.DirEntry[str]) -> bool:
    known = split_name(entry.name)[1] is not None
    try:
        if entry.is_file():
            return known or is_dicom(entry)
        return known and entry.is_symlink() and not os.path.exists(entry)
    except OSError:
        return known or not entry.is_symlink()  # It becomes an error row that names the cause.


def walk(root: Path, left_out: Counter[str]) -> Iterator[str]:
    """Names of the readable kinds of file. Links are followed, each folder once and real ones first."""
    folders, links, seen = [""], list[str](), set()
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        status = (root / folder).stat()
        if (status.st_dev, status.st_ino) in seen:
            continue
        seen.add((status.st_dev, status.st_ino))
        generated = (
            (*GENERATED_FOLDERS, CURVES, REVIEW_FOLDER) if (root / folder / STATE_FOLDER).is_dir() else ()
        )
        with os.scandir(root / folder) as entries:
            for entry in entries:
                if entry.name == STATE_FOLDER or entry.name in generated:
                    continue
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    left_out["hidden"] += 1
                elif os.path.isdir(entry):
                    if not entry.is_symlink():
                        folders.append(f"{folder}{entry.name}/")
                    elif not root.resolve().is_relative_to(Path(entry).resolve()):
                        links.append(f"{folder}{entry.name}/")
                elif _is_input(entry):
                    yield folder + entry.name
                else:
                    left_out["other files"] += 1
        links.sort()


def _channel_groups(root: Path, names: list[str], channels: int | None) -> dict[str, tuple[str, ...]]:
    """nnU-Net's case_0000, case_0001, ...: the later channels of each first file."""
    volumes = {name for name in names if split_name(name)[1] == "nifti"}
    groups = {}
    for first in filter(None, map(_FIRST_CHANNEL.fullmatch, volumes)):
        rest: list[str] = []
        while (name := f"{first[1]}_{len(rest) + 1:04d}{first[2]}") in volumes:
            rest.append(name)
        # Elsewhere such numbers may count patients, so the model has to agree.
        if _NNUNET_FOLDER.fullmatch((root / first[0]).parent.name) or len(rest) + 1 == channels:
            groups[first[0]] = tuple(rest)
    return groups


def sibling_masks(root: Path) -> Path | None:
    """`masks` for `images`."""
    root = root.absolute()
    for other in sorted(root.parent.iterdir()):
        twin = pairing.neutral(other.name) == pairing.neutral(root.name)
        if twin and other != root and pairing.is_mask_folder(other.name) and other.is_dir():
            return other
    return None


def discover(
    source: PathLike,
    settings: InputSettings,
    masks: PathLike | None = None,
    *,
    labelled: bool = False,
    channels: int | None = None,
) -> Listing:
    """List a folder, or take one file. Only with `labelled` do the items carry their masks."""
    source, left_out = Path(source), Counter[str]()
    if not source.exists():
        raise UctkError(f"{source} does not exist.")
    root = (source if source.is_dir() else source.parent).absolute()
    if source.is_dir():
        names = sorted(walk(root, left_out))
    else:
        stem = re.sub("_0000$", "", split_name(source.name)[0])
        names = sorted(
            {source.name, *(n for n in os.listdir(root) if n.startswith(stem) and split_name(n)[1])}
        )
    groups = _channel_groups(root, names, channels)
    later = {name for rest in groups.values() for name in rest}
    names = [name for name in names if name not in later]

    matcher, pairs, stray = pairing.Matcher(names, settings.mask_suffix), pairing.Pairs(), []
    for name in names:
        matcher.add(pairs, name)
    if labelled and masks is None and not pairs.masks:
        masks = sibling_masks(root)
    if masks is not None:
        folder = Path(masks).absolute()
        if not folder.is_dir():
            raise UctkError(f"The folder of masks {masks} does not exist.")
        if not folder.samefile(root):
            if folder.resolve().is_relative_to(root.resolve()):
                inside = folder.resolve().relative_to(root.resolve()).as_posix() + "/"
                pairs.taken.update(name for name in names if name.startswith(inside))
            images = [name for name in names if name not in pairs.taken]
            matcher = pairing.Matcher(images, settings.mask_suffix)
            pairs, prefix = pairing.Pairs(taken=pairs.taken), f"{folder}/"
            for name in sorted(walk(folder, Counter())):
                matcher.add(pairs, name, prefix)
                if prefix + name not in pairs.taken:
                    stray.append(prefix + name)

    images = [name for name in names if name not in pairs.taken] if source.is_dir() else [source.name]
    if source.is_dir() and len(images) < len(names):
        left_out["masks"] = len(names) - len(images)
    if settings.files:
        listed = read_by_path(Path(settings.files), images, root=root)
        left_out["not listed"] = len(images) - len(listed)
        images, stray = [name for name in images if name in listed], []
    if not images:
        raise UctkError(f"{source} holds no images (PNG, JPEG, BMP, TIFF, GIF, DICOM, video or NIfTI).")

    def item(name: str) -> Item:
        own, problem = tuple(pairs.masks.get(name, ())) if labelled else (), ""
        if labelled and name in pairs.ambiguous:
            problem = f"its mask {Path(own[0]).name} fits another image of the same name too"
        return Item(
            root,
            name,
            groups.get(name, ()),
            own,
            labelled and not own and settings.unpaired == "empty",
            problem,
        )

    items = [item(name) for name in images]
    if labelled and not any(item.masks for item in items):
        raise NoMasksError(
            f"No masks were found for {some(images, 3)}. Give their folder or annotations with --masks, "
            "or the ending of their names with --mask-suffix."
        )
    if labelled and settings.unpaired == "skip":
        left_out["with no mask"] = sum(not item.masks for item in items)
        items = [item for item in items if item.masks]
    return Listing(items, +left_out, stray if source.is_dir() else [])
