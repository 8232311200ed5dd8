"""Finds each input's file in folders of predictions, which mirror the inputs by stem."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from uctk.core.errors import UctkError, some
from uctk.data.datasets.item import Item
from uctk.data.datasets.pairing import neutral
from uctk.data.readers.scans import split_name

SUFFIXES = (".npz", ".npy", ".nii.gz", ".nii", ".nrrd", ".mha", ".png", ".tif", ".tiff")
"""The first that exists is taken: nnU-Net writes its hard mask beside its probabilities."""
_FIRST_CHANNEL = re.compile(r"_0000$")


def _stems(name: str) -> Iterator[str]:
    """The closest first: a.jpg may have a.jpg.npy, a.npy or, from images/, a file at the top."""
    stem = split_name(name)[0]
    folder, _, file = stem.rpartition("/")
    yield name
    for path in (stem, f"{neutral(folder)}/{file}".lstrip("/"), re.sub(r"^images(Tr|Ts|Val)/", "", stem)):
        yield path
        yield _FIRST_CHANNEL.sub("", path)


def files_by_stem(folder: Path) -> dict[str, str]:
    """Paths from the folder. A clip's folder of frames stands under its own name."""
    ranked: dict[str, tuple[int, str]] = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        inside = Path(parent).relative_to(folder)
        for file in files:
            for rank, suffix in enumerate(SUFFIXES):
                if file.lower().endswith(suffix) and not file.startswith("."):
                    path = (inside / file).as_posix()
                    stem = path[: -len(suffix)]
                    ranked[stem] = min(ranked.get(stem, (rank, path)), (rank, path))
                    ranked.setdefault(inside.as_posix(), (len(SUFFIXES), inside.as_posix()))
    return {stem: path for stem, (_, path) in ranked.items()}


def _match(items: Sequence[Item], folder: Path) -> list[str | None]:
    files = files_by_stem(folder)
    matches = [next((files[stem] for stem in _stems(item.name) if stem in files), None) for item in items]
    if not any(matches):
        expected = split_name(items[0].name)[0]
        raise UctkError(
            f"{folder} has no prediction for {some([item.name for item in items], 3)}. "
            f"It must mirror the inputs by stem, as in {expected}.npy, .npz, .nii.gz or .png."
        )
    return matches


def with_predictions(items: Sequence[Item], folders: Sequence[Path]) -> list[Item]:
    """An input without a file of its own in each folder gets a problem. Predictions are no inputs."""
    for folder in folders:
        if not folder.is_dir():
            raise UctkError(f"The folder of predictions {folder} does not exist.")
        if folder.samefile(items[0].root):
            raise UctkError(
                f"{folder} is INPUT too. Give the images as INPUT, and keep the predictions apart."
            )
    inner = [os.path.relpath(folder.resolve(), items[0].root.resolve()) for folder in folders]
    prefixes = tuple(f"{Path(path).as_posix()}/" for path in inner)
    inputs = [item for item in items if not item.name.startswith(prefixes)]
    if not inputs:
        raise UctkError(f"{items[0].root} holds only predictions. Give the images as INPUT.")
    for folder in folders:
        matches = _match(inputs, folder)
        uses = Counter(matches)
        for index, (item, match) in enumerate(zip(inputs, matches, strict=True)):
            if match is None:
                problem = f"{folder.name} has no prediction named {split_name(item.name)[0]}"
                inputs[index] = dataclasses.replace(item, problem=item.problem or problem)
            elif uses[match] > 1:
                problem = (
                    f"the prediction {match} fits another input too. Name it {item.name}.npy or the like"
                )
                inputs[index] = dataclasses.replace(item, problem=item.problem or problem)
            else:
                inputs[index] = dataclasses.replace(
                    item, predictions=(*item.predictions, str(folder / match))
                )
    return inputs
