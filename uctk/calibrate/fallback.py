"""What a model keeps where a calibration certifies nothing: never a looser rule, and no guarantee."""

from msgspec.structs import replace

from uctk.core.calibration import Calibration, QualityFit
from uctk.settings.scoring import DEFAULT_REVIEW_ENTROPY


def entropy_limit(fit: QualityFit | None) -> float:
    if fit is None or fit.threshold is None or fit.accept_on != "segment_entropy":
        return DEFAULT_REVIEW_ENTROPY
    return fit.threshold


def no_looser(fit: QualityFit | None, earlier: QualityFit | None) -> QualityFit | None:
    """`fit`, or else `earlier`, with the strictest of their thresholds and the default one."""
    if earlier and earlier.threshold is not None and earlier.accept_on == "predicted_dice":
        return replace(earlier, basis="uncertified")  # Its threshold means nothing under other weights.
    kept = fit or earlier
    if kept is None:
        return None
    limit = min(entropy_limit(fit), entropy_limit(earlier))
    threshold = limit if limit < DEFAULT_REVIEW_ENTROPY else None
    return replace(kept, accept_on="segment_entropy", threshold=threshold, basis="uncertified")


def carried_over(adaptive: Calibration, full: Calibration, draws: int) -> Calibration:
    """An earlier fit for `--adaptive`, beside a new one for all passes. It was not tested on the new data."""
    fits = {}
    for name, fit in adaptive.quality.items():
        limit = min(entropy_limit(fit), entropy_limit(full.quality.get(name)))
        fits[name] = replace(fit, accept_on="segment_entropy", threshold=limit, basis="uncertified")
    return replace(adaptive, quality=fits, passes=draws)


def for_one_pass(full: Calibration | None) -> Calibration | None:
    """The checks of a fit to all passes that one pass can apply too: not its predicted Dice."""
    if full is None:
        return None
    fits = {
        name: QualityFit("segment_entropy", (), (), None, "segment_entropy", entropy_limit(fit), fit.cases)
        for name, fit in full.quality.items()
    }
    return replace(full, quality=fits)
