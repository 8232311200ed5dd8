import json

import numpy as np
from PIL import Image

from tests.support import save
from uctk.data.annotations.attach import discover_labelled
from uctk.data.datasets.masks import GroundTruth, LabelDecoder
from uctk.data.readers.scans import open_scan
from uctk.settings import InputSettings

HEIGHT, WIDTH = 72, 96


def block(left, top, right, bottom):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[top:bottom, left:right] = 1
    return mask


FIRST, SECOND = block(12, 10, 44, 34), block(56, 40, 84, 62)
BOTH = FIRST + 2 * SECOND
RED, GREEN, BLUE, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)


def speckle(seed=0):
    return np.random.default_rng(seed).rayleigh(45, (HEIGHT, WIDTH)).clip(0, 255).astype(np.uint8)


def coloured(labels, *colours):
    return np.array(colours, np.uint8)[labels]


def paletted(indices, *colours):
    picture = Image.fromarray(indices).convert("P")
    picture.putpalette(np.ravel(colours).tolist())
    return picture


def data_set(root, *masks, ending="png"):
    """images/0.png and masks/0.png, and so on."""
    for index, mask in enumerate(masks):
        save(root / f"images/{index}.png", speckle(index))
        save(root / f"masks/{index}.{ending}", mask)
    return root


def write_coco(path, images, categories=()):
    """`images` gives each path its labels, and each label its mask, which is one block."""
    names = list(dict.fromkeys([*categories, *(name for labels in images.values() for name in labels)]))
    annotations = []
    for index, labels in enumerate(images.values()):
        for name, mask in labels.items():
            rows, columns = np.nonzero(mask)
            left, top, right, bottom = map(
                int, (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
            )
            corners = [left, top, right, top, right, bottom, left, bottom]
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": index,
                    "category_id": names.index(name),
                    "segmentation": [corners],
                }
            )
    listed = [{"id": i, "file_name": name, "width": WIDTH, "height": HEIGHT} for i, name in enumerate(images)]
    named = [{"id": i, "name": name} for i, name in enumerate(names)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": listed, "annotations": annotations, "categories": named}))
    return path


def truth(source, classes=("lesion",), masks=None, frame=0, **settings):
    """Each input's labels, as evaluate, calibrate and train get them."""
    inputs = InputSettings(**settings)
    listing = discover_labelled(source, inputs, masks, 1, classes)
    decoder = LabelDecoder.of(classes or listing.classes, inputs)
    return {item.name: GroundTruth(item, open_scan(item), decoder).labels(frame) for item in listing.items}


def assert_truth(labels, *expected):
    assert len(labels) == len(expected)
    for actual, wanted in zip(labels.values(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
