"""The step that trains the next pre-annotator on all of a project's labels."""

import contextlib
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from uctk.annotate.annotators import Annotator, open_annotator
from uctk.annotate.compare import compare, write_comparison
from uctk.annotate.detection import ImagePairs, best_threshold
from uctk.annotate.opening import open_project
from uctk.annotate.project import MODEL, SETTINGS, Project, Trained, save
from uctk.annotate.reports import write_reports
from uctk.core.errors import UctkError
from uctk.core.files import PathLike, new_folder
from uctk.core.ownership import OwnedFolder
from uctk.core.parallel import Progress, ordered_map, silent
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.write import write_labels
from uctk.data.datasets.item import Item
from uctk.data.datasets.patients import Patients, independent_groups
from uctk.data.datasets.split import validation_split
from uctk.data.readers.scans import open_scan
from uctk.data.tables import read_table, write_table
from uctk.settings import GroupSettings, InputSettings, RetrainSettings, RuntimeSettings

log = logging.getLogger(__name__)

_SPLIT = "split.csv"
_TRAINING_LABELS = "labels.json"
_NETWORK = (
    "annotator",
    "yolo_scale",
    "arch",
    "encoder",
    "frozen",
    "decoder_channels",
    "channels",
    "members",
    "gate",
)


def _read_settings(path: Path) -> RetrainSettings:
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=RetrainSettings)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UctkError(f"{path} cannot be read: {error}") from error


def _as_toml(settings: RetrainSettings) -> bytes:
    values = msgspec.to_builtins(settings)
    return msgspec.toml.encode({key: value for key, value in values.items() if value is not None})


def _patients(project: Project, images: Sequence[Labelled]) -> list[str]:
    """The copies in the project have no tags, so this asks the files that they were made from."""
    has_names = project.about.groups != GroupSettings()
    patients = Patients(project.archive if has_names else [], project.about.groups)
    return [patients.of(Item(Path(project.about.archive), str(image.source))) for image in images]


def _earlier_sides(project: Project) -> dict[str, str]:
    return {
        name.removeprefix("./"): side
        for folder in project.models()
        for _, (name, side) in read_table(folder / _SPLIT, ("path", "split"))
    }


def _split(
    project: Project, images: list[Labelled], settings: RetrainSettings, progress: Progress
) -> dict[str, str]:
    """Each model starts from the last, so what any of them trained on can never be held out."""
    everything = [*images, *project.about.test]
    items = [Item(project.images, image.name) for image in everything]
    groups, test_groups = np.split(
        independent_groups(items, _patients(project, everything), progress), [len(images)]
    )
    is_usable = ~np.isin(groups, test_groups)
    if not is_usable.all():
        count = np.count_nonzero(~is_usable)
        log.warning("%d image(s) share a patient or scan with the test set, and are not trained on.", count)
    names = [image.name for image, usable in zip(images, is_usable, strict=True) if usable]
    earlier = _earlier_sides(project)
    held = validation_split(
        groups[is_usable],
        settings.validation,
        settings.seed,
        trained=np.array([earlier.get(name) == "train" for name in names], bool),
        validated=np.array([earlier.get(name) == "val" for name in names], bool),
    )
    if held.all() or not held.any():
        patients = len(np.unique(groups[is_usable]))
        raise UctkError(f"{patients} independent image(s) are reviewed, too few to train on.")
    return {name: "val" if is_held else "train" for name, is_held in zip(names, held, strict=True)}


def _model_folder(project: Project, digest: str, labels: Labels, sides: dict[str, str], toml: bytes) -> Path:
    """The last folder if it was begun on these very labels and settings and then stopped, or a new one."""
    for last in project.numbered("models")[-1:]:
        if not (last / MODEL).exists():
            if (last / f".{digest}").exists():
                return last
            log.info("%s was not finished, and is of other labels or settings. It can be deleted.", last)
    folder = project.next_folder("models")
    with new_folder(folder) as partial:
        write_labels(labels, partial / _TRAINING_LABELS, "coco")
        write_table(partial / _SPLIT, ("path", "split"), ({"path": n, "split": s} for n, s in sides.items()))
        (partial / SETTINGS).write_bytes(toml)
        (partial / f".{digest}").touch()
    return folder


def _starting_weights(project: Project, settings: RetrainSettings) -> str | None:
    if not (models := list(project.models())):
        return settings.init
    last = _read_settings(models[-1] / SETTINGS)
    if all(getattr(settings, key) == getattr(last, key) for key in _NETWORK):
        return str(models[-1] / "run")
    log.warning("The network has changed, so it does not start from the last model's weights.")
    return settings.init


def _train(project: Project, folder: Path, settings: RetrainSettings, progress: Progress) -> None:
    if settings.annotator == "yolo":
        from uctk.train.yolo import train_detector as train
    else:
        from uctk.train.pipeline import train_model as train  # type: ignore[assignment]

    split = str(folder / _SPLIT)
    init = _starting_weights(project, settings)
    train(
        project.images,
        folder / "run",
        replace(settings, split=split, classes=project.about.classes, init=init),
        masks=folder / _TRAINING_LABELS,
        inputs=InputSettings(files=split),
        progress=progress,
    )


def _predict(annotator: Annotator, project: Project, truth: Sequence[Labelled]) -> ImagePairs:
    def predict(image: Labelled) -> tuple[Labelled, Labelled]:
        scan = open_scan(Item(project.images, image.name))
        shapes, _ = annotator(next(scan.frames(1)).load(), scan.geometry)
        return replace(image, shapes=tuple(shapes)), image

    return list(ordered_map(predict, truth, annotator.workers))


def _measure(project: Project, folder: Path, held_out: list[Labelled], runtime: RuntimeSettings) -> float:
    """Writes the model's reports, and gives the score from which it is to propose."""
    annotator = open_annotator(folder / "run" / "model.onnx", project.about.classes, runtime)
    validation = _predict(annotator, project, held_out)
    min_score = best_threshold(validation)
    test = _predict(annotator, project, project.about.test)
    with OwnedFolder(project.root) as owned:
        for name, images in (("validation", validation), ("test", test)):
            if reviewed := [(predicted, true) for predicted, true in images if true.is_reviewed]:
                metrics = compare(reviewed, project.about.classes, min_score)
                write_comparison(metrics, f"models/{folder.name}/{name}", owned.writing)
    return min_score


def _remember(project: Project, settings: RetrainSettings) -> None:
    path = project.root / SETTINGS
    with contextlib.suppress(UctkError, FileNotFoundError):
        if _read_settings(path) == settings:  # The user may have written it.
            return
    with OwnedFolder(project.root) as owned:
        owned.write_bytes(SETTINGS, _as_toml(settings))


def retrain(
    project: PathLike, settings: RetrainSettings | None = None, *, progress: Progress = silent
) -> Path:
    """Gives the new model's folder. Without `settings`, those of the last time hold. It can resume."""
    with open_project(project) as (opened, _):
        remembered = opened.root / SETTINGS
        settings = settings or (_read_settings(remembered) if remembered.exists() else RetrainSettings())
        if settings.split or settings.classes or settings.spacing:
            raise UctkError("A project sets its own split and classes, and its images have no spacing.")
        labelled = opened.labelled()
        toml = _as_toml(settings)
        digest = hashlib.sha256(msgspec.json.encode(labelled) + toml).hexdigest()
        for latest, trained in list(opened.models().items())[-1:]:
            if trained.labels_hash == digest:
                log.info("No label or setting has changed since the last model.")
                return latest
        sides = _split(opened, list(labelled.values()), settings, progress)
        labels = Labels(list(opened.about.classes), [labelled[name] for name in sides])
        folder = _model_folder(opened, digest, labels, sides, toml)
        _train(opened, folder, settings, progress)
        held_out = [labelled[name] for name, side in sides.items() if side == "val"]
        min_score = _measure(opened, folder, held_out, RuntimeSettings(device=settings.device))
        _remember(opened, settings)
        save(folder / MODEL, Trained(settings.annotator, len(sides), digest, min_score))
        write_reports(opened)
    return folder
