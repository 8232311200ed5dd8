import pytest

import uctk
from tests.data.annotations.conftest import record_of_outlines  # noqa: F401
from tests.support import cli, save, small_phantom
from uctk.annotate.project import Project
from uctk.data.annotations.records import Labelled, Labels
from uctk.data.annotations.write import write_labels
from uctk.data.shapes import Shape
from uctk.settings import ProposeSettings

CLASSES = ["3", "4A"]


def truth(name):
    """Boxes alone. The class says which side the lesion is on."""
    mask = small_phantom(int(name[1:-4]))[1] > 0
    box = Shape.of_mask("", mask).as_box()
    return Labelled(name, *mask.shape[::-1], (box.named(CLASSES[box.box[0] + box.box[2] > mask.shape[1]]),))


def reviewed(path, images, kind="coco"):
    write_labels(
        Labels(sorted({*CLASSES, *(s.name for i in images for s in i.shapes)}), list(images)), path, kind
    )
    return path


def stored(project):
    with Project.open(project) as opened:
        return opened.labelled()


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    root = tmp_path_factory.mktemp("archive")
    for seed in range(600, 680):
        save(root / f"p{seed}.png", small_phantom(seed)[0])
    return root


@pytest.fixture
def project(archive, tmp_path):
    cli("annotate", "start", tmp_path / "project", archive, "--classes", "3,4A")
    return tmp_path / "project"


@pytest.fixture
def proposed(archive, model, tmp_path):
    def propose(kind="coco"):
        uctk.start_project(tmp_path / "project", archive, ["3"])
        return tmp_path / "project", uctk.propose_batch(
            tmp_path / "project", ProposeSettings(5, kind), model=model
        )

    return propose
