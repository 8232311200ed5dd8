"""The one answer to "which class is this label", whatever format the label came in."""

import logging
import re
import shlex
from collections.abc import Iterable, Sequence

from uctk.core.errors import UctkError, some
from uctk.core.records import IGNORE
from uctk.data.names import tidy

log = logging.getLogger(__name__)

BACKGROUND = "_background_"
IGNORED = "__ignore__"
"""What `match_classes` gives for a label that is no class. Both are spelled as LabelMe spells them."""
ANY_OTHER = "*"
MAX_CLASSES = IGNORE - 1

_RESERVED = {
    **dict.fromkeys(("background", "bg", "unlabeled", "unlabelled"), BACKGROUND),
    **dict.fromkeys(("ignore", "ignored", "void"), IGNORED),
}
_LESION = r"lesion|tumou?r|nodule|mass"
_ANY_LESION = re.compile(rf"foreground|((breast|thyroid) )?({_LESION})s?")
_KIND_OF_LESION = re.compile(rf"(benign|malignant)( ({_LESION}))?|[bt]i ?rads ?[2-6][abc]?")


def _key(name: str) -> str:
    """Case, and the choice of space, hyphen or underscore, do not tell labels apart."""
    return re.sub(r"[\s_-]+", " ", tidy(name).casefold()).strip() or name


def reserved(label: str) -> str | None:
    """BACKGROUND or IGNORED for a label that tools reserve, such as `_background_` or `void`."""
    return _RESERVED.get(_key(label))


def parse_label_map(entries: Sequence[str] | None) -> dict[str, str]:
    """The `--label-map` option: what each label is to count as."""
    targets: dict[str, str] = {}
    for entry in entries or ():
        label, _, target = map(tidy, entry.partition("="))
        if not (label and target):
            raise UctkError(f"label-map takes LABEL=CLASS, LABEL=background or LABEL=ignore, not {entry!r}.")
        if targets.setdefault(label, target) != target:
            raise UctkError(f"label-map makes {label!r} both {targets[label]!r} and {target!r}.")
    return targets


class _Spellings:
    """Looks a name up as it is spelled or, where that tells it from the others, loosely."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._loose: dict[str, str | None] = {}
        for name in self._exact:
            self._loose[_key(name)] = None if _key(name) in self._loose else name

    def get(self, name: str) -> str | None:
        return name if name in self._exact else self._loose.get(_key(name))


def find_class(name: str, classes: Sequence[str]) -> str | None:
    """A typed name as `classes` spells it."""
    return _Spellings(classes).get(name)


def classes_of(labels: Iterable[str], label_map: Sequence[str] | None = None) -> list[str]:
    """The classes that a data set's own labels make, in their order, where no model names any."""
    targets = parse_label_map(label_map)
    mapped = _Spellings(targets)
    named_as_target = _Spellings(targets.values())
    classes: dict[str, str] = {}
    for label in labels:
        if entry := mapped.get(label):
            name = targets[entry]
        elif reserved(label) or named_as_target.get(label):
            name = label
        else:
            name = targets.get(ANY_OTHER, label)
        if not reserved(name):
            classes.setdefault(_key(name), name)
    return list(classes.values())


def match_classes(
    labels: Iterable[str],
    classes: Sequence[str],
    source: object,
    label_map: Sequence[str] | None = None,
    declared: Iterable[str] = (),
) -> dict[str, str]:
    """For each label in use, its class as `classes` spells it, or BACKGROUND, or IGNORED.

    `declared` are the labels that the data set lists, used or not. `source` names it in messages.
    """
    known, targets = _Spellings(classes), parse_label_map(label_map)
    mapped = _Spellings(targets)

    def meaning(label: str) -> str | None:
        if (entry := mapped.get(label)) is None:
            if name := known.get(label) or reserved(label):
                return name
            entry = ANY_OTHER
        if entry not in targets:
            return None
        if name := known.get(targets[entry]) or reserved(targets[entry]):
            return name
        raise UctkError(
            f"label-map makes {entry!r} {targets[entry]!r}, which is not background, ignore or a class. "
            f"The classes are: {some(list(classes), 20)}."
        )

    matched = {label: meaning(label) for label in labels}
    unknown = [label for label, name in matched.items() if name is None]
    if unknown:
        listed = {label: meaning(label) for label in declared if label not in matched} | matched
        if len(classes) != 1 or not _are_the_one_class(unknown, listed, classes[0]):
            raise unknown_labels(unknown, classes, source)
        log.info("The label(s) %s count as %r.", some(list(map(repr, unknown))), classes[0])
    return {label: name or classes[0] for label, name in matched.items()}


def _are_the_one_class(unknown: Sequence[str], listed: dict[str, str | None], name: str) -> bool:
    """A data set's only label is the model's only class. `benign` and `malignant` are both a lesion."""
    rivals = {_key(label) for label, meaning in listed.items() if meaning not in (BACKGROUND, IGNORED)}
    are_lesions = all(_KIND_OF_LESION.fullmatch(_key(label)) for label in unknown)
    return len(rivals) == 1 or (are_lesions and bool(_ANY_LESION.fullmatch(_key(name))))


def unknown_labels(labels: Sequence[str], classes: Sequence[str], source: object) -> UctkError:
    examples = [f"{labels[0]}={target}" for target in (*classes[:1], "background", "ignore")]
    merge = f" {shlex.quote(f'*={classes[0]}')} makes them all that class." if len(classes) == 1 else ""
    return UctkError(
        f"{source} has the label(s) {some(list(map(repr, labels)), 20)}, and the classes are: "
        f"{some(list(classes), 20)}. Say what each is with --label-map, such as "
        f"{' or '.join(map(shlex.quote, examples))}.{merge}"
    )


def class_number(name: str, classes: Sequence[str]) -> int:
    """A matched name as the value that its pixels have."""
    if name in classes:
        return classes.index(name) + 1
    if meaning := reserved(name):
        return 0 if meaning == BACKGROUND else IGNORE
    raise unknown_labels([name], classes, "The data")
