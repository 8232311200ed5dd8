"""What tells whether an input or a mask is still the same."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Iterator

import numpy as np

from uctk.core.records import Array
from uctk.data.datasets.item import Item
from uctk.score.journal import Fingerprint

_HASH_LENGTH = 24


def mask_hash(mask: Array) -> str:
    """Of one class's boolean mask, however its file is coded."""
    return hashlib.sha256(np.packbits(mask).data).hexdigest()[:_HASH_LENGTH]


def _image_files(item: Item) -> list[str]:
    return [os.path.join(item.root, name) for name in item.files]


def _other_files(item: Item) -> Iterator[str]:
    """Its true masks and saved predictions."""
    for name in (*item.masks, *item.predictions):
        path = os.path.join(item.root, name)
        if os.path.isdir(path):
            yield from sorted(entry.path for entry in os.scandir(path) if entry.is_file())
        else:
            yield path


def _description(item: Item) -> str:
    """All that is known of an input but its place."""
    if item == Item(item.root, item.name):
        return ""
    values = dataclasses.astuple(item)[1:]
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:_HASH_LENGTH]


def _content_hash(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()[:_HASH_LENGTH]


def stamp(item: Item) -> Fingerprint:
    """Without the hashes, so no file is read."""
    try:
        statuses = [os.stat(path) for path in (*_image_files(item), *_other_files(item))]
    except OSError as error:
        return Fingerprint(json.dumps(error.errno), "")
    marks: list[object] = [(status.st_size, status.st_mtime_ns) for status in statuses]
    if description := _description(item):
        marks.append(description)
    return Fingerprint(json.dumps(marks), json.dumps([status.st_ctime_ns for status in statuses]))


def hashed(item: Item) -> Fingerprint:
    """The hashes are empty where a file cannot be read."""
    try:
        image_hash = _content_hash(_image_files(item))
        label_hash = _description(item) + (
            _content_hash(_other_files(item)) if item.masks or item.predictions else ""
        )
    except OSError:
        return stamp(item)
    return stamp(item)._replace(image_hash=image_hash, label_hash=label_hash)
