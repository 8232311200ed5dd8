"""Looks at all of a data set's masks before any work: settles what they mean, and stops for faults."""

import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from uctk.core.errors import InputError, UctkError, some
from uctk.core.parallel import ordered_map
from uctk.data.classes import IGNORED
from uctk.data.datasets.appearance import looks_like_outline, looks_like_scan
from uctk.data.datasets.class_lists import ClassList, ClassLists
from uctk.data.datasets.discover import Listing
from uctk.data.datasets.item import Item
from uctk.data.datasets.legend import LegendMaker, ValuesInUse, is_by_colour, mapped_values
from uctk.data.datasets.mask_files import frame_files, open_mask
from uctk.data.datasets.mask_values import StoredMask
from uctk.data.datasets.masks import StoredLegend, scale_of
from uctk.data.model_masks import is_model_mask
from uctk.data.readers.scans import open_scan, reading
from uctk.settings import InputSettings

log = logging.getLogger(__name__)


@dataclass
class _Findings:
    """Of one input's masks, or of a data set's. The lists name masks."""

    in_use: ValuesInUse = field(default_factory=ValuesInUse)
    scans: list[str] = field(default_factory=list)
    outlines: list[str] = field(default_factory=list)
    by_border_value: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    beside_border_value: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    has_wrong_size: bool = False

    def update(self, other: "_Findings") -> None:
        self.in_use.update(other.in_use)
        self.scans += other.scans
        self.outlines += other.outlines
        for value, names in other.by_border_value.items():
            self.by_border_value[value] += names
            self.beside_border_value[value] |= other.beside_border_value[value]

    def add(self, mask: StoredMask, name: str) -> None:
        is_frame = mask.levels.ndim == 2
        if looks_like_scan(mask.levels if is_frame else mask.levels[len(mask.levels) // 2]):
            self.scans.append(name)
            return
        self.in_use.add(mask)
        if border_value := mask.border_value():
            self.by_border_value[border_value].append(name)
            self.beside_border_value[border_value] |= mask.values
        elif is_frame and looks_like_outline(mask.marked()):
            self.outlines.append(name)


def _look_at(item: Item, inputs: InputSettings, by_colour: bool) -> _Findings:
    findings = _Findings()
    scan = functools.cache(lambda: open_scan(item))
    try:
        for name in item.masks:
            with reading():
                for mask in open_mask(item.root / name, scan, by_colour):
                    if inputs.unpaired == "skip" and not scale_of(
                        mask.levels.shape[-2:], scan().geometry.shape
                    ):
                        return _Findings(has_wrong_size=True)
                    findings.add(mask, name)
    except InputError:
        pass  # The input gets an error row, which names the cause, when its turn comes.
    return findings


def _some_masks(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return f"The mask(s) {some(names, 3)}"


def _refuse_faults(findings: _Findings, maker: LegendMaker, inputs: InputSettings, ignored: set[str]) -> None:
    if findings.scans:
        raise UctkError(
            f"{_some_masks(findings.scans)} look like scans. If they are, say how the real masks are named "
            "with --mask-pattern, such as '*_mask', or give their folder with --masks."
        )
    for value, names in findings.by_border_value.items():
        if not maker.states(value) and value not in ignored:
            others = sorted(findings.beside_border_value[value] - {value}) or ["0"]
            raise UctkError(
                f"{_some_masks(names)} have no clear background: the value {value}, not 0, runs along their "
                "border. List each label's value with --mask-values, background first: "
                f"'{','.join([value, *others[:8]])}' if {value} is the background, '0,{value}' if it is not."
            )
    if findings.outlines and not inputs.outlines:
        raise UctkError(
            f"{_some_masks(findings.outlines)} are only a thin closed line. Pass --outlines fill if it is "
            "the outline of the object, or --outlines keep if the line is the object."
        )


def _settle(
    items: list[Item], class_list: ClassList | None, inputs: InputSettings, classes: Sequence[str]
) -> tuple[str, list[str], list[str]]:
    """For masks that share a class list: their legend, its classes, and the inputs that they do not fit."""
    source = items[0].root
    maker = LegendMaker(classes, inputs, class_list, source)
    by_colour = is_by_colour(inputs, class_list)
    findings = _Findings()
    misfits = []
    each = ordered_map(lambda item: _look_at(item, inputs, by_colour), items)
    for item, of_item in zip(items, each, strict=True):
        findings.update(of_item)
        if of_item.has_wrong_size:
            misfits.append(item.name)
    ignored = findings.in_use.to_ignore(classes)
    _refuse_faults(findings, maker, inputs, ignored)
    legend, names = maker.make(findings.in_use)
    if values := sorted(value for value in ignored if legend.get(value) == IGNORED):
        log.warning(
            "Pixels of the value %s are ignored: they count as neither right nor wrong.", some(values)
        )
    return msgspec.json.encode(StoredLegend(legend, by_colour), order="sorted").decode(), names, misfits


def _only_entries_for_values(inputs: InputSettings, class_list: ClassList) -> InputSettings:
    entries = tuple(f"{value}={target}" for value, target in mapped_values(inputs, class_list).items())
    return msgspec.structs.replace(inputs, label_map=entries)


def with_legends(
    listing: Listing, inputs: InputSettings, classes: Sequence[str], own_names: bool = False
) -> Listing:
    """`classes` are the model's. With none, the listing gets the data set's own, if it names any.

    With `own_names` a data set's names stay as they are, and `classes` are only for masks that have none.
    """
    lists = ClassLists(listing.mask_root)
    groups: dict[Path | None, list[Item]] = defaultdict(list)
    class_lists: dict[Path | None, ClassList | None] = {}
    for item in (item for item in listing.items if item.masks):
        class_list = lists[(item.root / item.masks[0]).parent]
        path = class_list.path if class_list else None
        groups[path].append(item)
        class_lists[path] = class_list

    legends: dict[str, str] = {}
    names_by_list: list[list[str]] = []
    misfits: set[str] = set()
    for path, items in groups.items():
        if (class_list := class_lists[path]) and own_names:
            legend, names, wrong_size = _settle(
                items, class_list, _only_entries_for_values(inputs, class_list), ()
            )
        else:
            legend, names, wrong_size = _settle(items, class_list, inputs, classes)
        legends |= {item.name: legend for item in items}
        names_by_list.append(names)
        misfits.update(wrong_size)
    if any(names_by_list) and not all(names_by_list):
        raise UctkError(
            f"{some([str(path) for path in groups if path], 2)} names the classes of only some of the masks. "
            "Name the classes, in the order of the other masks' numbers, with --classes."
        )
    if misfits:
        log.warning("Left out for a mask of another size: %s.", some(sorted(misfits)))
        listing.left_out["with a mask of another size"] = len(misfits)
    kept = [item for item in listing.items if item.name not in misfits]
    if not kept:
        raise UctkError(f"No mask in {listing.items[0].root} has the size of its image.")
    return dataclasses.replace(
        listing,
        items=[dataclasses.replace(item, legend=legends.get(item.name)) for item in kept],
        classes=tuple(dict.fromkeys(name for names in names_by_list for name in names)),
    )


def model_made(item: Item) -> list[bool]:
    """For each of an input's mask files, whether it is as a model wrote it."""
    files: list[Path] = []
    for path in (item.root / name for name in item.masks):
        try:
            files += frame_files(path).values() if path.is_dir() else [path]
        except (InputError, OSError):  # It becomes the input's error row.
            continue
    return list(map(is_model_mask, files))


def _refuse_unreviewed(names: list[str], inputs: InputSettings, source: object, are_all: bool) -> None:
    """`names` are the images whose labels are a model's untouched output."""
    if not names or inputs.unreviewed == "accept" or (inputs.unreviewed == "skip" and not are_all):
        return
    skip = "" if are_all else " Leave them out with --unreviewed skip."
    raise UctkError(
        f"In {source}, the labels of {len(names)} image(s) are a model's output, which no person has changed "
        f"or accepted: {some(names, 3)}.{skip} Review them with `uctk review` or a labelling tool or, "
        "if a person has checked them all, pass --unreviewed accept."
    )


def without_model_output(listing: Listing, inputs: InputSettings) -> Listing:
    """An input that is left out for it does not count as showing nothing."""
    items = []
    unreviewed = []
    for item in listing.items:
        made = model_made(item)
        if any(made):
            unreviewed.append(item.name)
        if not any(made):
            items.append(item)
        elif inputs.unreviewed == "accept":
            items.append(dataclasses.replace(item, review="accepted"))
        elif not all(made) and all((item.root / name).is_dir() for name in item.masks):
            items.append(dataclasses.replace(item, review="corrected"))  # GroundTruth skips the other frames.
    _refuse_unreviewed(unreviewed, inputs, listing.mask_root, not any(item.masks for item in items))
    if count := len(listing.items) - len(items):
        listing.left_out["not reviewed"] = count
    return dataclasses.replace(listing, items=items)
