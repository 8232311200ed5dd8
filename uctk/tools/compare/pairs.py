"""Each row of one run beside the other's for the same image and class, and how far their masks agree."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass

from uctk.core.errors import UctkError, some
from uctk.core.ownership import Ledger
from uctk.core.parallel import Progress
from uctk.core.records import Array, Row, UInt8Array
from uctk.metrics.overlap import Confusion
from uctk.score.results import Results

AGREEING_DICE = 0.9


@dataclass
class Pair:
    a: Row
    b: Row
    agreement: float | None = None
    """The Dice between the two masks. None if a run failed here, or a mask's file was edited or lost."""

    @property
    def statuses_differ(self) -> bool:
        """As the rules gave them. An audit of one run is no difference between models."""
        return self.a.rule_status != self.b.rule_status

    @property
    def masks_differ(self) -> bool:
        return self.agreement is not None and self.agreement < AGREEING_DICE

    @property
    def has_one_error(self) -> bool:
        return (self.a.status == "error") != (self.b.status == "error")

    @property
    def disagreement(self) -> tuple[bool, float, bool, int]:
        """Higher is worse. Of masks with nothing in common, the larger come first."""
        area = max(self.a.area_px or 0, self.b.area_px or 0)
        apart = 0 if self.agreement is None else 1 - self.agreement
        return self.masks_differ or self.statuses_differ, apart, self.statuses_differ, area


def shared_classes(a: Results, b: Results) -> dict[str, str]:
    """A's name for each class of B that it has too. Lone classes are the same, whatever they are called."""
    if len(a.classes) == len(b.classes) == 1:
        return {b.classes[0]: a.classes[0]}
    if shared := {name: name for name in b.classes if name in a.classes}:
        return shared
    raise UctkError(
        f"The runs share no class: A has {some(list(a.classes))}, and B has {some(list(b.classes))}. "
        "Give them the same names with --classes, when you export the model or score saved predictions."
    )


def _paths_in_a(a: Results, b: Results) -> dict[str, str]:
    """For each input of B, A's with the same bytes: under the same path, or else under any other."""
    hashes_a, hashes_b = ({row.path: row.image_hash for row in run.rows} for run in (a, b))
    paths = {path: path for path, digest in hashes_b.items() if path in hashes_a and hashes_a[path] == digest}
    others = defaultdict(list)
    for path in sorted(hashes_a.keys() - paths.keys(), reverse=True):
        others[hashes_a[path]].append(path)
    for path in sorted(hashes_b.keys() - paths.keys()):
        if hashes_b[path] and others[hashes_b[path]]:
            paths[path] = others[hashes_b[path]].pop()
        elif path in hashes_a and not (hashes_a[path] and hashes_b[path]):  # One run could not read it.
            paths[path] = path
    return paths


def pair_rows(a: Results, b: Results) -> tuple[list[Pair], dict[str, int]]:
    """The pairs in the order of B's paths, and the rows that are left out, by the reason."""
    classes = shared_classes(a, b)
    paths = _paths_in_a(a, b)
    rows_a = {(row.path, row.frame, row.class_name): row for row in a.rows}
    paths_a = {row.path for row in a.rows}
    pairs = []
    left_out: Counter[str] = Counter()
    for row in sorted(b.rows, key=lambda row: (row.path, row.frame or 0)):
        path = paths.get(row.path)
        if other := rows_a.pop((path or "", row.frame, classes.get(row.class_name, "")), None):
            pairs.append(Pair(other, row))
        elif path is None and row.path in paths_a:
            rows_a.pop((row.path, row.frame, classes.get(row.class_name, "")), None)
            left_out["with another image under the same name"] += 1
        else:
            left_out["only in B"] += 1
    left_out["only in A"] = len(rows_a)
    if not pairs:
        raise UctkError(f"{a.root} and {b.root} have no image in common. Score the same inputs in both.")
    return pairs, dict(+left_out)


class Masks:
    """One run's masks, class by class. It keeps the latest file, which the next class needs too."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._latest: tuple[str | None, UInt8Array] | None = None

    @functools.cached_property
    def intact(self) -> set[str | None]:
        """The files that are still the model's."""
        names = {row.mask for row in self._results.rows if row.mask}
        with Ledger(self._results.root) as ledger:
            return {name for name in names if ledger.state(name) == "intact"}

    def labels(self, row: Row) -> UInt8Array:
        if self._latest is None or self._latest[0] != row.mask:
            self._latest = row.mask, self._results.mask(row)
        return self._latest[1]

    def of(self, row: Row) -> Array:
        return self.labels(row) == self._results.classes.index(row.class_name) + 1


def measure_agreement(pairs: list[Pair], masks_a: Masks, masks_b: Masks, progress: Progress) -> None:
    for done, pair in enumerate(pairs, start=1):
        if pair.a.mask_hash and pair.a.mask_hash == pair.b.mask_hash:
            pair.agreement = 1.0
        elif pair.a.mask in masks_a.intact and pair.b.mask in masks_b.intact:
            pair.agreement = Confusion.of(masks_a.of(pair.a), masks_b.of(pair.b)).dice
        progress("comparing", done, len(pairs))
