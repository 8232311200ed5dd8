"""The step that trains the next pre-annotator on all that has been reviewed."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from uctk.annotate.annotators import Annotator, open_annotator
from uctk.annotate.compare import compare, write_comparison
from uctk.annotate.detection import confidence, hits
from uctk.annotate.project import MODEL, Project, Trained, save
from uctk.annotate.status import write_status
from uctk.core.errors import InputError, UctkError
from uctk.core.files import PathLike, write_bytes
from uctk.core.parallel import Progress, ordered_map, silent
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.write import write_labels
from uctk.data.datasets.item import Item
from uctk.data.datasets.patients import independent_groups, named_patients
from uctk.data.readers.scans import open_scan
from uctk.data.tables import read_table, write_table
from uctk.settings import GroupSettings, InputSettings, RetrainSettings, RuntimeSettings

log = logging.getLogger(__name__)

SETTINGS = "settings.toml"
_USUAL_THRESHOLD = 0.25
_NETWORK = ("annotator", "yolo_scale", "arch", "encoder", "decoder_channels", "channels", "members", "gate")


def _patients(project: Project, images: Sequence[Labelled]) -> list[str]:
    """From the project's pattern or table, or else from DICOM, or else one for each input."""
    if project.about.groups != GroupSettings():
        names = [item.name for item in project.archive]
        named = dict(zip(names, named_patients(names, project.about.groups) or names, strict=True))
        return [named.get(str(image.source), str(image.source)) for image in images]

    def stated(name: str) -> str:
        try:
            return open_scan(Item(Path(project.about.archive), name)).patient or name
        except InputError:
            return name

    return [stated(str(image.source)) for image in images]


def _split(
    project: Project, images: list[Labelled], settings: RetrainSettings, progress: Progress
) -> dict[str, str]:
    """Each model starts from the last, so what any of them trained on can never be held out."""
    everything = [*images, *project.about.test]
    groups = independent_groups(
        [Item(project.images, image.name) for image in everything], _patients(project, everything), progress
    )
    tested, members = set(groups[len(images) :].tolist()), dict[int, list[str]]()
    for image, group in zip(images, groups.tolist(), strict=False):
        if group not in tested:
            members.setdefault(group, []).append(image.name)
    if (left_out := len(images) - sum(map(len, members.values()))) > 0:
        log.warning(
            "%d image(s) share a patient or scan with the test set, and are not trained on.", left_out
        )
    earlier = {
        name.removeprefix("./"): side
        for folder in project.models()
        for _, (name, side) in read_table(folder / "split.csv", ("path", "split"))
    }
    sides, wanted = dict[str, str](), settings.validation * (len(images) - left_out)
    shuffled = [members[group] for group in np.random.default_rng(settings.seed).permutation(list(members))]
    for names in sorted(shuffled, key=lambda names: not any(name in earlier for name in names)):
        before = {earlier[name] for name in names if name in earlier}
        held = before == {"val"} if before else wanted >= len(names) / 2
        wanted -= held * len(names)
        sides |= dict.fromkeys(names, "val" if held else "train")
    if len(set(sides.values())) < 2:
        raise UctkError(f"{len(members)} independent image(s) are reviewed, too few to train on.")
    return dict(sorted(sides.items()))


def _proposed(
    annotator: Annotator, project: Project, truth: Sequence[Labelled]
) -> list[tuple[Labelled, Labelled]]:
    def propose(image: Labelled) -> tuple[Labelled, Labelled]:
        scan = open_scan(Item(project.images, image.name))
        return replace(image, shapes=tuple(annotator(next(scan.frames(1)).load(), scan.geometry)[0])), image

    return list(ordered_map(propose, truth, annotator.workers))


def best_threshold(images: Sequence[tuple[Labelled, Labelled]]) -> float:
    """The score from which proposals find the most objects for the fewest false ones, by F1."""
    ranked = [(sorted(a.shapes, key=confidence, reverse=True), b.shapes) for a, b in images]
    scores = np.array([confidence(shape) for found, _ in ranked for shape in found])
    right = np.concatenate([hits(*pair)[:, 0] for pair in ranked])[
        np.argsort(-scores, kind="stable")
    ].cumsum()
    if not right.any():
        return _USUAL_THRESHOLD
    f1 = right / (np.arange(1, len(right) + 1) + sum(len(true) for _, true in ranked))
    return float(np.sort(scores)[::-1][f1.argmax()])


def retrain(
    project: PathLike, settings: RetrainSettings | None = None, *, progress: Progress = silent
) -> Path:
    """Gives the new model's folder. Without `settings`, those of the last time hold. It can resume."""
    from uctk.train.pipeline import train_model

    with Project.open(project) as opened:
        reviewed, stored = opened.reviewed(), opened.root / SETTINGS
        settings = settings or (_stored(stored) if stored.exists() else RetrainSettings())
        if settings.split or settings.classes or settings.spacing:
            raise UctkError("A project sets its own split and classes, and its images have no spacing.")
        typed = msgspec.toml.encode(
            {key: value for key, value in msgspec.to_builtins(settings).items() if value is not None}
        )
        digest = hashlib.sha256(msgspec.json.encode(reviewed) + typed).hexdigest()
        latest, trained = next(reversed(opened.models().items()), (None, None))
        if latest and trained and trained.labels_hash == digest:
            log.info("No label or setting has changed since the last model.")
            return latest
        sides, folder = (
            _split(opened, list(reviewed.values()), settings, progress),
            opened.next_folder("models", MODEL),
        )
        if not (folder / f".{digest}").exists():  # Any work here was begun on other labels or settings.
            shutil.rmtree(folder, ignore_errors=True)
            write_labels(
                Labels(list(opened.about.classes), [reviewed[name] for name in sides]),
                folder / "labels.json",
                "coco",
            )
            write_table(
                folder / "split.csv", ("path", "split"), ({"path": n, "split": s} for n, s in sides.items())
            )
            write_bytes(folder / SETTINGS, typed)
            write_bytes(folder / f".{digest}", b"")
        start = settings.init
        if latest and all(
            getattr(settings, key) == getattr(_stored(latest / SETTINGS), key) for key in _NETWORK
        ):
            start = str(latest / "run")
        elif latest:
            log.warning("The network has changed, so it does not start from the last model's weights.")
        table = str(folder / "split.csv")
        learn = train_model
        if settings.annotator == "yolo":
            from uctk.train.yolo import train_detector as learn  # type: ignore[assignment]
        own = replace(settings, split=table, classes=opened.about.classes, init=start)
        learn(
            opened.images,
            folder / "run",
            own,
            masks=folder / "labels.json",
            inputs=InputSettings(files=table),
            progress=progress,
        )

        annotator = open_annotator(
            folder / "run" / "model.onnx", opened.about.classes, RuntimeSettings(device=settings.device)
        )
        held = _proposed(annotator, opened, [reviewed[name] for name, side in sides.items() if side == "val"])
        min_score = best_threshold(held)
        write_comparison(compare(held, opened.about.classes, min_score), folder / "validation")
        if opened.about.test:
            write_comparison(
                compare(_proposed(annotator, opened, opened.about.test), opened.about.classes, min_score),
                folder / "test",
            )
        write_bytes(stored, typed)
        save(folder / MODEL, Trained(settings.annotator, len(sides), digest, min_score))
        write_status(opened)
    return folder


def _stored(path: Path) -> RetrainSettings:
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=RetrainSettings)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UctkError(f"{path} cannot be read: {error}") from error
