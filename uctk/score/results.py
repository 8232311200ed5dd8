"""A finished OUT, opened without its model. It holds no lock, so it may stay open while others work."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.ownership import Ledger
from uctk.core.records import Row, Status, UInt8Array
from uctk.data.datasets.item import Item
from uctk.metrics.calibration import Reliability
from uctk.score.journal import hashed, stamp
from uctk.score.layout import JOURNAL
from uctk.score.output import open_output
from uctk.score.summaries import score_columns, segment_columns, write_run_record, write_summaries


def read_mask(path: Path, classes: int) -> UInt8Array:
    """The labels in a PNG file of OUT/masks, which a user's editor may have saved again."""
    with Image.open(path) as picture:
        if classes == 1:
            return (np.asarray(picture.convert("L")) > 127).view(np.uint8)
        return np.asarray(picture if picture.mode == "P" else picture.convert("L"))


class Results:
    """It is safe to share between threads."""

    def __init__(self, root: PathLike) -> None:
        self.root = Path(root).absolute()
        if not (self.root / JOURNAL).is_file():
            raise UctkError(f"{root} holds no results. Give the OUT of `uctk score` or `uctk evaluate`.")
        with open_output(self.root) as output:
            journal = output.journal
            self.run: dict[str, Any] = self._finished_run(journal.note("run"))
            self.metrics: dict[str, Any] | None = journal.note("metrics")
            self.patient_groups: dict[str, int] = journal.note("groups") or {}
            """From `evaluate`: by path, a number that one patient's inputs and near-duplicates share."""
            self.input_folder = Path(journal.note("identity")["input folder"])
            self.rows = list(journal.rows(worst_first=True))
            """Worst first. `status` has the overrides, and `rule_status` has not."""
            self._inputs = journal.inputs()
        self.classes: tuple[str, ...] = tuple(self.run["model"]["classes"])

    def _finished_run(self, run: dict[str, Any] | None) -> dict[str, Any]:
        if run is None:
            raise UctkError(f"The run in {self.root} is not finished. Run its command again first.")
        return run

    def scores(self) -> list[dict[str, Any]]:
        """The rows of scores.csv as numbers, text and None, for `pandas.DataFrame`."""
        columns = score_columns(self.run["model"]["calibrated"], self.metrics is not None)
        ranked = (row.to_dict() | {"rank": rank} for rank, row in enumerate(self.rows, start=1))
        return [{column: values[column] for column in columns} for values in ranked]

    def segments(self) -> list[dict[str, Any]]:
        """The same for segments.csv."""
        columns = segment_columns(self.run["model"]["calibrated"])
        with open_output(self.root) as output:
            return [
                {column: values.get(column) for column in columns} for values in output.journal.segments()
            ]

    def pixel_counts(self) -> Iterator[tuple[str, dict[str, Reliability]]]:
        """The path of each frame that was compared with the truth, and the counts behind its ECE."""
        with open_output(self.root) as output:
            yield from output.journal.counts()

    def item(self, path: str) -> Item:
        stored = self._inputs[path][1]
        if stored is None:
            return Item(self.input_folder, path)
        return msgspec.convert(json.loads(stored), Item, dec_hook=lambda kind, value: kind(value))

    def mask(self, row: Row) -> UInt8Array:
        """The labels in the row's mask file: (H, W), or (slices, H, W) in the order of the scan's frames."""
        path = self.root / str(row.mask)
        if row.volume_mm3 is not None:
            from uctk.data.readers.scans import read_volume_result

            return read_volume_result(path)[0]
        return read_mask(path, len(self.classes))

    def changes(self, rows: Iterable[Row]) -> dict[str, str]:
        """By key, why each row's mask or image on disk is no longer the one that was scored.

        An image that is out of reach has not changed.
        """
        changed = {}
        is_same_image: dict[str, bool] = {}
        with Ledger(self.root) as ledger:
            for row in rows:
                if row.path not in is_same_image:
                    is_same_image[row.path] = self._is_same_image(row.path)
                state = ledger.state(row.mask) if row.mask else "intact"
                if not is_same_image[row.path]:
                    changed[row.key] = "its image has changed since it was scored"
                elif state != "intact":
                    changed[row.key] = "its mask is missing" if state == "missing" else "its mask was edited"
        return changed

    def _is_same_image(self, path: str) -> bool:
        item = self.item(path)
        before = self._inputs[path][0]
        if stamp(item)[:2] == before[:2]:
            return True
        return hashed(item).image_hash in (before.image_hash, "")

    def set_statuses(
        self, overrides: Mapping[str, tuple[Status, str]], others: str | None = None, note: str | None = None
    ) -> None:
        """Lay statuses and their reasons over the rule's, by `Row.key`, and write the tables again.

        They replace all earlier ones, and outlast a rerun for as long as the mask and the image stay
        the same. With `others`, any further `ok` row becomes `review` for that reason. `note` stands
        in for the description of the rule.
        """
        records = [(key, status, reason) for key, (status, reason) in overrides.items()]
        if others is not None:
            records.append(("", "review", others))
        with open_output(self.root) as output:
            run = self._finished_run(output.journal.note("run"))
            output.journal.set_overrides(records)
            output.journal.set_note("overrides", note)
            output.journal.commit()
            self.run, _ = write_summaries(output, run, output.journal.note("metrics"))
            write_run_record(output, self.run)
            self.rows = list(output.journal.rows(worst_first=True))
            self._inputs = output.journal.inputs()
