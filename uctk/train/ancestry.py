"""Which images a new model has seen through the models that it starts from or is taught by."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uctk.core.errors import UctkError
from uctk.core.parallel import ordered_map
from uctk.data.datasets.item import Item
from uctk.data.datasets.seen import UNRECORDED, file_hashes, merge_hashes
from uctk.data.tables import read_table
from uctk.nn import checkpoint
from uctk.train.tasks import Lineage


@dataclass
class Ancestry:
    training_images: bytes = b""
    unrecorded: list[str] = field(default_factory=list)
    """The ancestors whose training images are unknown. They may have seen any."""
    is_partial: bool = False
    """Some ancestor has such an ancestor itself."""


def _from_split_table(run: Path) -> bytes:
    """A run of the first release stored no hashes, but names its images. They may still be in place."""
    with contextlib.suppress(UctkError, OSError):
        root = Path(Lineage.read(run).tasks[-1].root)
        rows = read_table(run / "split.csv", ("path", "split"))
        items = [Item(root, name.removeprefix("./")) for _, (name, side) in rows if side == "train"]
        return merge_hashes(*ordered_map(file_hashes, items))
    return b""


def ancestry_of(sources: Sequence[str | Path | None]) -> Ancestry:
    """Each source is a run or a checkpoint."""
    ancestry = Ancestry()
    for source in filter(None, sources):
        specs = [member.spec for member in checkpoint.read(Path(source))]
        hashes = merge_hashes(*(spec.training_images for spec in specs if spec))
        if not hashes and all(specs):
            hashes = _from_split_table(Path(source) if Path(source).is_dir() else Path(source).parent)
        if not hashes:
            ancestry.unrecorded.append(str(source))
        ancestry.is_partial |= any(spec and UNRECORDED in spec.provenance for spec in specs)
        ancestry.training_images = merge_hashes(ancestry.training_images, hashes)
    return ancestry
