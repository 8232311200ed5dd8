"""Prints a --split table that holds out what a model has not seen: model_split.py MODEL ROOT FOLDER..."""

import csv
import sys
from pathlib import Path

from uctk.core.model_file import ModelFile
from uctk.data.datasets.discover import discover
from uctk.data.datasets.seen import frame_hash, were_seen
from uctk.data.readers.scans import open_scan
from uctk.settings import InputSettings


def main(model: str, root: str, *folders: str) -> None:
    names = []
    hashes = []
    for folder in folders:
        for item in discover(Path(root, folder), InputSettings()).items:
            scan = open_scan(item)
            names.append(f"{folder}/{item.name}")
            hashes.append(frame_hash(scan, next(scan.frames(1)).load()))
    seen = were_seen(hashes, ModelFile.read(model).training_images)
    sides = ["train" if was_seen else "val" for was_seen in seen]
    csv.writer(sys.stdout).writerows([("path", "split"), *zip(names, sides, strict=True)])


if __name__ == "__main__":
    main(*sys.argv[1:])
