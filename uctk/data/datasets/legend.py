"""What each value in a data set's masks means. It is settled once, for all of them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from uctk.core.errors import UctkError, some
from uctk.core.spec import default_classes
from uctk.data.classes import (
    ANY_OTHER,
    BACKGROUND,
    IGNORED,
    MAX_CLASSES,
    classes_of,
    match_classes,
    parse_label_map,
    reserved,
    unknown_labels,
)
from uctk.data.datasets.class_lists import ClassList
from uctk.data.datasets.mask_values import MAX_LABEL, SEGMENT, StoredMask, colour_of, value_of
from uctk.settings import InputSettings

Legend = dict[str, str | int]
"""For each value a class's name, BACKGROUND or IGNORED, or else a class's number where none has a name."""

_VALUE = re.compile(r"-?\d+|#[0-9a-fA-F]{6}")
_PLAIN_FOREGROUND = {"1", "65535", *map(str, range(240, 256))}
_ALWAYS_IGNORED = {"-1", "#e0e0c0"}
"""As LabelMe numbers such pixels, and as VOC colours them."""
_BENIGN_AND_MALIGNANT = {"#00ff00", "#ff0000"}
"""Breast data sets such as BUS-UCLM colour their lesions so."""


def _canonical(value: str) -> str:
    return value_of(colour_of(value))


def listed_values(inputs: InputSettings) -> list[str]:
    """Those of `--mask-values`, background first."""
    try:
        values = [_canonical(value) for value in inputs.mask_values]
    except ValueError as error:
        raise UctkError(f"mask-values takes grey levels or #rrggbb colours: {error}") from error
    if len(set(values)) < len(values):
        raise UctkError(f"mask-values lists a value twice: {','.join(inputs.mask_values)}")
    return values


def mapped_values(inputs: InputSettings, class_list: ClassList | None) -> dict[str, str]:
    """The entries of `--label-map` that name a value. A class may be called `2` too, and then that counts."""
    names = class_list.classes if class_list else ()
    entries = parse_label_map(inputs.label_map).items()
    return {_canonical(label): to for label, to in entries if _VALUE.fullmatch(label) and label not in names}


def is_by_colour(inputs: InputSettings, class_list: ClassList | None) -> bool:
    """Whether a palette's colours count, and not its indices."""
    given = [*listed_values(inputs), *mapped_values(inputs, class_list)]
    return any(value.startswith("#") for value in given) or bool(class_list and class_list.is_by_colour)


def _is_label_number(value: str) -> bool:
    return value.isdecimal() and int(value) <= MAX_LABEL


def _in_order(values: Iterable[str]) -> list[str]:
    return sorted(values, key=lambda value: (len(value), value))


@dataclass
class ValuesInUse:
    """What some masks hold, taken together."""

    exact: set[str] = field(default_factory=set)
    approximate: set[str] = field(default_factory=set)
    """Those of lossy files."""
    beside_others: set[str] = field(default_factory=set)
    """Those that share a mask with another value."""
    has_255_beside_labels: bool = False
    has_faint_mask: bool = False
    """One is all soft edge, with no value of its own."""

    def add(self, mask: StoredMask) -> None:
        values = mask.values
        (self.approximate if mask.lossy else self.exact).update(values)
        if len(values) > 1:
            self.beside_others |= values
        self.has_faint_mask |= mask.is_soft and not values
        if "255" in values and not mask.is_soft and any(map(_is_label_number, values)):
            self.has_255_beside_labels = True

    def update(self, other: "ValuesInUse") -> None:
        self.exact |= other.exact
        self.approximate |= other.approximate
        self.beside_others |= other.beside_others
        self.has_255_beside_labels |= other.has_255_beside_labels
        self.has_faint_mask |= other.has_faint_mask

    def are_one_label(self, values: set[str]) -> bool:
        """Whether they are ways in which different masks mark the same thing."""
        are_alike = values <= _PLAIN_FOREGROUND or values <= _BENIGN_AND_MALIGNANT
        return len(values) == 1 or (are_alike and len(values & self.beside_others) < 2)

    def to_ignore(self, classes: Sequence[str]) -> set[str]:
        """255 among label numbers marks pixels that nobody judged. Elsewhere it is white."""
        has_several_labels = any(_is_label_number(value) and value != "1" for value in self.exact)
        ignores_255 = self.has_255_beside_labels or (has_several_labels and len(classes) != 1)
        return self.exact & (_ALWAYS_IGNORED | {"255"} if ignores_255 else _ALWAYS_IGNORED)


class LegendMaker:
    """`classes` are the model's. Without any, the data set's own names or numbers are the classes."""

    def __init__(
        self, classes: Sequence[str], inputs: InputSettings, class_list: ClassList | None, source: object
    ) -> None:
        self._classes = classes
        self._inputs = inputs
        self._class_list = class_list
        self._source = source
        self._listed = listed_values(inputs)
        self._mapped = mapped_values(inputs, class_list)
        self._has_any_other = ANY_OTHER in parse_label_map(inputs.label_map)

    def states(self, value: str) -> bool:
        """Whether the user, or the data set's list, has said if this value is the background."""
        name = self._class_list.by_value.get(value, "") if self._class_list else ""
        return bool(self._listed or value in self._mapped or reserved(name))

    def _own_labels(self) -> Legend:
        """What the data set calls each value."""
        if not self._listed:
            by_value: Legend = dict(self._class_list.by_value) if self._class_list else {}
            has_black = not any(reserved(str(name)) == BACKGROUND for name in by_value.values())
            return ({"0": BACKGROUND} if has_black else {}) | by_value
        names = self._class_list.classes if self._class_list else ()
        background, *values = self._listed
        if names and len(values) > len(names):
            raise UctkError(f"mask-values lists {len(values)} labels, and {self._source} has {len(names)}.")
        labels: Legend = {background: BACKGROUND}
        for index, value in enumerate(values):
            labels[value] = names[index] if names else index + 1
        return labels

    def _name_the_rest(self, rest: set[str], legend: Legend, used: set[str], are_one: bool) -> Legend:
        """For values that nothing lists."""
        names = self._class_list.classes if self._class_list else []
        others = [self._mapped.get(value, str(legend[value])) for value in used - rest]
        is_alone = are_one and all(map(reserved, others))
        if self._listed or self._class_list:
            if is_alone and not self._listed and len(names) == 1:
                return dict.fromkeys(rest, names[0])
            if is_alone and not self._listed and len(self._classes) == 1 and rest <= _PLAIN_FOREGROUND:
                return dict.fromkeys(rest, 1)
            return {}
        are_numbers = all(map(_is_label_number, rest))
        if is_alone and (len(self._classes) == 1 or not (self._classes or are_numbers)):
            return dict.fromkeys(rest, 1)
        if len(self._classes) == 1:
            return {}
        highest = len(self._classes) or MAX_LABEL
        return {value: int(value) for value in rest if value.isdecimal() and int(value) <= highest}

    def _refuse(self, values: set[str], used: set[str]) -> UctkError:
        shown = some(_in_order(values), 8)
        remedy = f"with --label-map, such as '{_in_order(values)[-1]}=ignore'"
        if self._listed or self._class_list:
            lister = self._class_list.path if self._class_list and not self._listed else "--mask-values"
            return UctkError(
                f"The masks of {self._source} hold the value(s) {shown}, which {lister} does not list. "
                f"List each label's value with --mask-values, background first, or say what it is {remedy}."
            )
        if len(self._classes) == 1:
            return unknown_labels(_in_order(values), self._classes, self._source)
        return UctkError(
            f"The masks of {self._source} hold the value(s) {shown}, not the labels 0 to "
            f"{len(self._classes) or 'K'}. List each label's value, background first, such as "
            f"--mask-values '{','.join(['0', *_in_order(used)[:8]])}', or say what it is {remedy}."
        )

    def make(self, in_use: ValuesInUse) -> tuple[Legend, list[str]]:
        """The legend, and the names of the classes if they have any."""
        # Where shades are listed, each pixel of a lossy file takes the nearest.
        lists_shades = bool(self._listed or (self._class_list and self._class_list.is_by_colour))
        used = in_use.exact if lists_shades else in_use.exact | in_use.approximate
        if in_use.has_faint_mask and not lists_shades and (not used or len(self._classes) > 1):
            used = used | {"255"}

        labels = self._own_labels()
        labels |= {value: value.removeprefix(SEGMENT) for value in used if value.startswith(SEGMENT)}
        labels |= dict.fromkeys(in_use.to_ignore(self._classes) - labels.keys(), IGNORED)
        labels |= {value: value for value in self._mapped}
        if rest := used - labels.keys():
            labels |= self._name_the_rest(rest, labels, used, in_use.are_one_label(rest))
        if rest := used - labels.keys():
            if not self._has_any_other:
                raise self._refuse(rest, used)
            labels |= {value: value for value in _in_order(rest)}

        declared = [label for label in labels.values() if isinstance(label, str)]
        if not (lists_shades and (in_use.approximate or in_use.has_faint_mask)):
            labels = {v: label for v, label in labels.items() if v in used or self._is_background(v, label)}
        return self._matched(labels, declared)

    def _is_background(self, value: str, label: str | int) -> bool:
        return value == "0" or reserved(self._mapped.get(value, str(label))) == BACKGROUND

    def _label_map(self) -> list[str]:
        entries = [*(self._inputs.label_map or ()), *(f"{v}={to}" for v, to in self._mapped.items())]
        names = self._class_list.classes if self._class_list else []
        is_unnamed = tuple(self._classes) == default_classes(len(names))
        if is_unnamed and not entries and set(names).isdisjoint(self._classes):
            # The model's classes have no names, so numbers are all that it shares with the masks.
            return [f"{name}={numbered}" for name, numbered in zip(names, self._classes, strict=True)]
        return entries

    def _matched(self, labels: Legend, declared: list[str]) -> tuple[Legend, list[str]]:
        """With the data set's own labels replaced by the classes that they are."""
        label_map = self._label_map()
        classes = list(self._classes) or classes_of(declared, label_map)
        names = {value: label for value, label in labels.items() if isinstance(label, str)}
        highest = len(self._classes) if classes else MAX_CLASSES
        numbers = {value: label for value, label in labels.items() if isinstance(label, int)}
        if beyond := [value for value, number in numbers.items() if number > highest]:
            raise unknown_labels(_in_order(beyond), classes, self._source)
        source = self._class_list.path if self._class_list else self._source
        matched = match_classes(dict.fromkeys(names.values()), classes, source, label_map, declared)
        return labels | {value: matched[name] for value, name in names.items()}, classes
