"""Tells the user how a member's images are prepared, and which of those steps nobody confirmed."""

import logging
from typing import Any

from uctk.core.errors import some
from uctk.core.spec import Member
from uctk.export.members import Prepared
from uctk.settings import ExportSettings
from uctk.settings.export import PREPROCESSING

log = logging.getLogger(__name__)


def _numbers(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.4g}" for value in (values if len(set(values)) > 1 else values[:1]))


def steps_in_words(member: Member) -> dict[str, str]:
    """By the setting that changes each."""
    assert member.input is not None
    size, steps = member.input.size, member.input.preprocessing

    def when(step: str) -> str:
        return " before the resize" if step in steps.before_resize else ""

    words = {
        "size": f"{size[0]}x{size[1]}",
        "resize": f"{steps.resize} resizing" + (" with antialiasing" if steps.antialias else ""),
        "pad": "no padding" if steps.pad == "none" else f"padding around the {steps.pad}{when('pad')}",
        "clahe": f"CLAHE at {steps.clahe:g}{when('clahe')}" if steps.clahe else "no CLAHE",
    }
    if member.in_channels == 3:
        colour = "BGR" if steps.bgr else "RGB"
        words["grey"] = "grey" if member.input.channels == 1 else colour
    if steps.normalise != "fixed":
        words["normalise"] = (
            f"{'z-score' if steps.normalise == 'zscore' else 'min-max'} of each image{when('normalise')}"
        )
    if steps.normalise == "fixed" or any(member.mean) or set(member.std) != {1}:
        words["mean"] = f"mean {_numbers(member.mean)} and std {_numbers(member.std)} on a scale of 0 to 1"
    return words


def as_options(settings: ExportSettings) -> str:
    """The preprocessing, as it would be typed."""
    options = []
    for name in PREPROCESSING:
        value: Any = getattr(settings, name)
        if value == getattr(ExportSettings(), name):
            continue
        options.append(f"--{name.replace('_', '-')}")
        if isinstance(value, tuple):
            options.append(",".join(value) if name == "before_resize" else _numbers(value))
        elif value is not True:
            options.append(str(value))
    return " ".join(options)


def _report_preprocessing(prepared: Prepared) -> None:
    source, settings = prepared.source, prepared.settings
    words = steps_in_words(prepared.member)
    if figures := source.provenance.get("match"):
        log.info(
            "%s gives your masks (mean Dice %.4f on %d images) with: %s. Without --match, that is: %s",
            source.name,
            figures["mean_dice"],
            figures["images"],
            ", ".join(words.values()),
            as_options(settings),
        )
        return
    known = {name for name in words if getattr(settings, name)}
    if source.size:
        known.add("size")
    if settings.bgr:
        known.add("grey")
    if source.statistics:
        known.add("mean")
    if assumed := [step for name, step in words.items() if name not in known]:
        log.warning(
            "%s does not say how its images were prepared. Assumed: %s. "
            "--match finds and proves your own steps.",
            source.name,
            ", ".join(assumed),
        )


def report_assumptions(prepared: Prepared) -> None:
    """What uctk trained itself needs none."""
    if prepared.source.spec:
        return
    _report_preprocessing(prepared)
    if prepared.other_heads and prepared.settings.head is None:
        log.info("Taking its output %s. --head picks others: %s.", prepared.head, some(prepared.other_heads))
    reading = prepared.traced.reading
    if reading.channels > 1 and not reading.is_probability:
        log.info("Its %d channels are read as a softmax, background first.", reading.channels)
