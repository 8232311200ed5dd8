"""The steps that take people's labels in: starting a project, and importing corrections."""

import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from uctk.annotate.detection import Pair, pair_up
from uctk.annotate.project import FORMAT_VERSION, LABELS, PROJECT, Description, Project, save
from uctk.annotate.status import write_status
from uctk.core.errors import InputError, UctkError, some
from uctk.core.files import STATE_FOLDER, PathLike, check_new, new_folder
from uctk.data.annotations.read import read_labels
from uctk.data.annotations.reader import resolve
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.stills import clip_and_frame, frame_name
from uctk.data.datasets.item import Item
from uctk.data.datasets.masks import MAX_CLASSES
from uctk.data.datasets.patients import named_patients
from uctk.data.names import Finder, match_classes, tidy
from uctk.data.readers.scans import open_scan
from uctk.data.tables import read_by_path
from uctk.settings import GroupSettings, ImportSettings, InputSettings

log = logging.getLogger(__name__)

_LISTED = 20


@dataclass
class Imported:
    """Names of images."""

    stored: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    """The project had these labels already."""
    outdated: list[str] = field(default_factory=list)
    """They came with the proposal or an earlier label, and keep their later one."""
    unreviewed: list[str] = field(default_factory=list)
    """The file says that only a model has labelled them."""


def _is_same(pair: Pair) -> bool:
    before, after, iou = pair
    return bool(
        before and after and (before.name, before.is_box) == (after.name, after.is_box) and iou > 1 - 1e-6
    )


def _same(a: Labelled, b: Labelled) -> bool:
    return len(a.shapes) == len(b.shapes) and all(map(_is_same, pair_up(a.shapes, b.shapes)))


def _credited(image: Labelled, proposal: Labelled | None) -> Labelled:
    """Only a shape that the reviewer left as it was stays marked as the model's."""
    if proposal is None:
        return replace(image, mark="human")
    scores = {
        id(pair[1]): pair[0] and pair[0].score
        for pair in pair_up(proposal.shapes, image.shapes)
        if _is_same(pair)
    }
    return replace(
        image, mark="human", shapes=tuple(replace(s, score=scores.get(id(s))) for s in image.shapes)
    )


def _identified(project: Project, labels: Labels, source: PathLike) -> list[Labelled]:
    """The labels under the project's names. Images that are new to it have no name yet, only a source."""
    known = project.known()
    archive = {item.name: item for item in project.archive} if Path(project.about.archive).exists() else {}
    aliases = {str(image.source): image for image in known.values() if image.frame is None} | known
    finder, proposed = Finder([*archive, *aliases]), project.proposals().keys() - project.reviewed().keys()
    problems, found = defaultdict[str, list[str]](list), dict[str, Labelled]()
    classes, frames = {}, dict[str, tuple[Item, int]]()
    try:
        classes = match_classes(
            dict.fromkeys(s.name for i in labels.images for s in i.shapes), project.about.classes, "It"
        )
    except UctkError as error:
        problems[str(error)] = []
    for image in labels.images:
        names = {aliases[name].name if name in aliases else name for name in resolve(finder, image.name)}
        names = names if len(names) < 2 else names & proposed or names  # Some tools drop the folders.
        if not names and (still := clip_and_frame(image.name)):  # It is from `score --export-review`.
            new = {
                frame_name(n, still[1]): (archive[n], still[1]) for n in finder.find(still[0]) if n in archive
            }
            names = set(new)
            frames |= new
        if len(names) != 1 or min(names) in found:
            problems[
                "Labelled twice, or the name of several images:"
                if names
                else "Not among the project's images:"
            ].append(image.name)
            continue
        name = min(names)
        try:
            own = known.get(name) or _unnamed(*frames.get(name) or (archive[name], None))
            if (own.width, own.height) != (image.width, image.height):
                raise InputError(f"it is {own.width}x{own.height}, not {image.width}x{image.height}")
        except InputError as error:
            problems["Cannot be labelled so:"].append(f"{image.name} ({error})")
            continue
        shapes = tuple(shape.named(classes.get(shape.name, "")) for shape in image.shapes)
        found[name] = replace(own, shapes=shapes, mark=image.mark)
    if problems:
        lines = "".join(f"\n  {what} {some(names, _LISTED)}".rstrip() for what, names in problems.items())
        raise UctkError(f"Nothing was imported from {source}.{lines}")
    return list(found.values())


def _unnamed(item: Item, frame: int | None) -> Labelled:
    if (scan := open_scan(item)).kind != ("image" if frame is None else "clip"):
        raise InputError(f"it is {'an' if scan.kind == 'image' else 'a'} {scan.kind}")
    return Labelled("", *scan.geometry.shape[::-1], source=item.name, frame=frame)


def _read(project: Project, source: PathLike, kind: str | None = None) -> Labels:
    roots = [folder for folder in (project.images, Path(project.about.archive)) if folder.is_dir()]
    return read_labels(source, roots, kind, project.about.classes, replace(project.about.inputs, files=None))


def start_project(
    project: PathLike,
    images: PathLike,
    classes: Sequence[str],
    *,
    test: PathLike | None = None,
    inputs: InputSettings = InputSettings(),
    groups: GroupSettings = GroupSettings(),
) -> Project:
    """`test` is labels for some of the images, which then measure every model."""
    root, names = Path(project).absolute(), tuple(map(tidy, classes))
    check_new(root)
    if not (
        0 < len(names) <= MAX_CLASSES
        and all(names)
        and len({name.casefold() for name in names}) == len(names)
    ):
        raise UctkError(f"Name 1 to {MAX_CLASSES} different classes.")
    if not Path(images).is_dir() or root.resolve().is_relative_to(Path(images).resolve()):
        raise UctkError(f"{images} must be a folder, and the project must lie outside it.")
    inputs = replace(inputs, files=inputs.files and os.path.abspath(inputs.files))
    groups = replace(groups, groups=groups.groups and os.path.abspath(groups.groups))
    with new_folder(root) as partial:
        made = Project(partial, Description(FORMAT_VERSION, os.path.abspath(images), names, inputs, groups))
        named_patients([item.name for item in made.archive], groups)
        if test:
            tested = made.copy_in(_identified(made, _read(made, test), test))
            made.about = replace(made.about, test=tuple(tested))
        (partial / STATE_FOLDER).mkdir()
        save(partial / PROJECT, made.about)
    made.root = root
    return made


def _keep_originals(labels: Labels, folder: Path) -> None:
    """They may hold more than uctk reads, such as attributes and who drew what."""
    home = os.path.commonpath([path.parent for path in labels.read_from])
    for path in dict.fromkeys(labels.read_from):
        (target := folder / path.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def import_labels(
    project: PathLike,
    source: PathLike,
    settings: ImportSettings = ImportSettings(),
    *,
    kind: str | None = None,
) -> Imported:
    """Each image that `source` lists counts as reviewed. Any problem stops the whole import."""
    with Project.open(project) as opened:
        labels, proposals, result = _read(opened, source, kind), opened.proposals(), Imported()
        images, tested = _identified(opened, labels, source), {image.name for image in opened.about.test}
        if settings.files:
            listed = read_by_path(Path(settings.files), [image.name or str(image.source) for image in images])
            images = [image for image in images if (image.name or image.source) in listed]
        if count := sum(image.name in tested for image in images):
            log.warning("%d image(s) are in the test set, whose labels stay as they are.", count)
        versions, new = defaultdict(list), []
        for version in opened.history():
            versions[version.name].append(version)
        for image in (image for image in images if image.name not in tested):
            earlier, proposal = versions[image.name], proposals.get(image.name)
            stale = earlier and [*earlier[:-1], *([proposal] if proposal else [])]
            if earlier and _same(earlier[-1], image):
                result.unchanged.append(image.name)
            elif image.mark == "model" and (earlier or not settings.accept):
                result.unreviewed.append(image.name or str(image.source))
            elif not settings.revert and any(_same(old, image) for old in stale):
                result.outdated.append(image.name)
            else:
                new.append(_credited(image, proposal))
        # Most tools list the images that nobody opened too, so a file with no change at all is suspect.
        as_proposed = new and all(
            image.name in proposals and _same(proposals[image.name], image) for image in new
        )
        if not settings.accept and (
            (as_proposed and len(new) > 1) or (result.unreviewed and not new and not result.unchanged)
        ):
            raise UctkError(
                f"{source} holds only the proposals, unchanged. If a person has checked them, pass --accept."
            )
        if new:
            new = opened.copy_in(new)
            with new_folder(opened.next_folder("imports", LABELS)) as partial:
                _keep_originals(labels, partial / "original")
                save(partial / LABELS, new)
            result.stored = [image.name for image in new]
        write_status(opened)
    return result
