"""The API behind `uctk compare`."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from uctk.core.errors import UctkError, some
from uctk.core.files import STATE_FOLDER, PathLike, encode_json
from uctk.core.ownership import OwnedFolder
from uctk.core.parallel import Progress, silent
from uctk.data.tables import write_table
from uctk.score.results import Results
from uctk.settings import GroupSettings
from uctk.tools.compare.page import MOST_SHOWN, SOURCE, write_disagreements
from uctk.tools.compare.paired import case_numbers, ece_difference, row_differences
from uctk.tools.compare.pairs import AGREEING_DICE, Masks, Pair, measure_agreement, pair_rows

FORMAT_VERSION = 1
_FEWEST_PATIENTS = 6
"""Fewer all favour one of two equal models more often than 1 time in 20."""
_MARK = f"{STATE_FOLDER}/comparison"
_WRITTEN = ("comparison.json", "comparison.csv", "report.html", "previews")
_OF_EACH_RUN = ("status", "segment_entropy", "area_px", "dice")
_COLUMNS = (
    "rank", "path", "frame", "class", "agreement",
    *(f"{name}_{side}" for name in _OF_EACH_RUN for side in "ab"), "dice_difference",
)  # fmt: skip


def _check_usable(root: Path, runs: Sequence[Results]) -> None:
    if root.is_file():
        raise UctkError(f"{root} is a file. The comparison needs a folder.")
    if (root / _MARK).exists():
        return
    if any(root.resolve() == run.input_folder for run in runs):
        raise UctkError(f"{root} holds the inputs. Choose another folder for the comparison.")
    if taken := [name for name in (*_WRITTEN, STATE_FOLDER) if (root / name).exists()]:
        raise UctkError(f"{root} already has {some(taken)}, and is no comparison. Choose another folder.")


def _table_row(rank: int, pair: Pair) -> dict[str, Any]:
    values = pair.b.to_dict() | {"rank": rank, "agreement": pair.agreement}
    for side, row in (("a", pair.a), ("b", pair.b)):
        values |= {f"{name}_{side}": getattr(row, name) for name in _OF_EACH_RUN}
        values[f"status_{side}"] = row.rule_status
    if pair.a.dice is not None and pair.b.dice is not None and pair.a.true_px == pair.b.true_px:
        values["dice_difference"] = pair.b.dice - pair.a.dice
    return values


def _disagreement(pairs: Sequence[Pair]) -> dict[str, Any]:
    """Images that both runs leave empty would only inflate the mean."""
    with_masks = [pair for pair in pairs if pair.agreement is not None and (pair.a.area_px or pair.b.area_px)]
    changes = Counter(
        f"{pair.a.rule_status} to {pair.b.rule_status}" for pair in pairs if pair.statuses_differ
    )
    return {
        "mean_agreement": float(np.mean([pair.agreement or 0 for pair in with_masks]))
        if with_masks
        else None,
        "masks_differ": sum(pair.masks_differ for pair in pairs),
        "masks_unknown": sum(pair.agreement is None for pair in pairs),
        "statuses_differ": changes.total(),
        "status_changes": dict(changes.most_common()),
    }


def _against_truth(pairs: Sequence[Pair], a: Results, b: Results, groups: GroupSettings) -> dict[str, Any]:
    labelled = [pair for pair in pairs if pair.a.dice is not None and pair.b.dice is not None]
    paired = [pair for pair in labelled if pair.a.true_px == pair.b.true_px]
    counts = {"labelled_rows": len(paired), "other_truth": len(labelled) - len(paired)}
    if not (paired and b.metrics):
        return counts
    cases = case_numbers(paired, a, b, groups)
    min_dice = b.metrics["flags"]["min_dice"]
    differences = row_differences(paired, cases, min_dice) | ece_difference(paired, cases, a, b)
    by_class = {}
    for name in b.classes:
        if indices := [index for index, pair in enumerate(paired) if pair.b.class_name == name]:
            is_all = len(indices) == len(paired)
            of_class = [paired[index] for index in indices]
            by_class[name] = differences if is_all else row_differences(of_class, cases[indices], min_dice)
    return counts | {
        "patients": int(cases.max()) + 1,
        "min_dice": min_dice,
        "dice_difference": differences["dice"]["difference"],
        "dice_difference_interval": differences["dice"]["interval"],
        "differences": differences,
        "by_class": by_class,
    }


def _winner(difference: dict[str, Any] | None, patients: int) -> str | None:
    if not (difference and difference["interval"]) or patients < _FEWEST_PATIENTS:
        return None
    low, high = difference["interval"]
    if low <= 0 <= high:
        return None
    return "B" if low > 0 else "A"


def _verdict(comparison: dict[str, Any]) -> list[str]:
    patients = comparison["patients"]
    differences = comparison["differences"]
    winner = _winner(differences["dice"], patients)
    verdict = f"{winner} is better" if winner else "Neither is shown to be better"
    lines = [
        f"{verdict} in mean Dice: B less A is {comparison['dice_difference']:+.3f}, on "
        f"{comparison['labelled_rows']} labelled row(s) of {patients} patient(s)."
    ]
    if patients < _FEWEST_PATIENTS:
        lines.append(f"It takes {_FEWEST_PATIENTS} patients to tell, whatever the intervals say.")
    # Among many normal images, a model that finds nothing has a high mean Dice.
    where_present = _winner(differences.get("dice_where_present"), patients)
    if where_present != winner and "dice_where_present" in differences:
        lines.append(f"Where there is something to find, {where_present or 'neither'} is shown to be better.")
    return lines


def _summary(comparison: dict[str, Any], disagreeing: int) -> list[str]:
    """What the command prints and the page begins with."""
    lines = [f"A is {comparison['a']['output']}, and B is {comparison['b']['output']}."]
    masks = f"In {comparison['rows']} shared row(s), {comparison['masks_differ']} mask(s) differ"
    lines.append(f"{masks}, with a Dice under {AGREEING_DICE} between A and B.")
    if (mean := comparison["mean_agreement"]) is not None:
        lines.append(f"Where either has a mask, that Dice is {mean:.3f} on average.")
    if changes := comparison["status_changes"]:
        listed = ", ".join(f"{count} {change}" for change, count in changes.items())
        lines.append(f"{comparison['statuses_differ']} status(es) differ. From A to B: {listed}.")
    left_out = comparison["left_out"] | {
        "whose masks failed, were edited or are lost": comparison["masks_unknown"],
        "whose true masks differ between the runs": comparison["other_truth"],
    }
    if listed := ", ".join(f"{count} {why}" for why, count in left_out.items() if count):
        lines.append(f"Rows not compared in full: {listed}.")
    if disagreeing > MOST_SHOWN:
        lines.append(
            f"The page has the worst {MOST_SHOWN} of {disagreeing} rows, and comparison.csv has all."
        )
    if "differences" in comparison:
        lines += _verdict(comparison)
    else:
        lines.append("To learn which is better, compare two runs of `uctk evaluate` on the same labels.")
    return lines


def compare_runs(
    a: PathLike,
    b: PathLike,
    output: PathLike,
    *,
    groups: GroupSettings = GroupSettings(),
    progress: Progress = silent,
) -> dict[str, Any]:
    """Compare two finished runs on the same images. Gives the contents of comparison.json."""
    runs = Results(a), Results(b)
    root = Path(output).absolute()
    _check_usable(root, runs)
    pairs, left_out = pair_rows(*runs)
    against_truth = _against_truth(pairs, *runs, groups)
    masks = Masks(runs[0]), Masks(runs[1])
    measure_agreement(pairs, *masks, progress)
    pairs.sort(key=lambda pair: pair.disagreement, reverse=True)
    disagreeing = [pair for pair in pairs if pair.masks_differ or pair.statuses_differ]
    comparison = {
        "format_version": FORMAT_VERSION,
        "a": {"output": str(a), "model": runs[0].run["model"]["hash"]},
        "b": {"output": str(b), "model": runs[1].run["model"]["hash"]},
        "rows": len(pairs),
        "left_out": left_out,
        "dice_difference": None,
        **_disagreement(pairs),
        **against_truth,
    }
    comparison["summary"] = _summary(comparison, len(disagreeing))
    (root / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
    (root / _MARK).touch()
    with OwnedFolder(root) as folder:
        for name in folder.names(SOURCE):
            folder.remove(name)
        write_disagreements(folder, disagreeing[:MOST_SHOWN], runs, masks, comparison, progress)
        with folder.writing("comparison.csv", SOURCE) as partial:
            write_table(partial, _COLUMNS, (_table_row(*ranked) for ranked in enumerate(pairs, start=1)))
        folder.write_bytes("comparison.json", encode_json(comparison), SOURCE)
    return dict(json.loads(encode_json(comparison)))
