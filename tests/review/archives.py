"""Small scored folders whose doubt the tests choose."""

import csv
import json

import numpy as np

import uctk
from tests.support import save, table, write_video, write_volume
from uctk.settings import OutputSettings

HEIGHT, WIDTH = 48, 64
LESION = np.s_[12:30, 16:40]
SPECK = np.s_[38:44, 50:58]
HOSTILE = '=<img src=x onerror=alert(1)> "q" #?%41 {{7}}<!--<script>.png'


def grey(seed):
    return np.random.default_rng(seed).integers(60, 90, (HEIGHT, WIDTH), np.uint8)


def probabilities(sureness):
    """A lesion and a speck. At 0 there is neither."""
    values = np.zeros((HEIGHT, WIDTH), np.float32)
    values[LESION] = values[SPECK] = sureness
    return values


def predict(root, name, values):
    path = root / "predictions" / f"{name}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, values)


def add_image(root, name, sureness, seed=0):
    save(root / "in" / name, grey(seed))
    predict(root, name, probabilities(sureness))


def add_clip(root, name, surenesses):
    write_video(root / "in" / name, [grey(frame) for frame in range(len(surenesses))])
    predict(root, name, np.stack([probabilities(sureness) for sureness in surenesses]))


def add_volume(root, name, surenesses):
    write_volume(root / "in" / name, [grey(index) for index in range(len(surenesses))])
    predict(root, name, np.stack([probabilities(sureness) for sureness in surenesses]))


def add_ranked(root, masks, empties=0):
    """m000.png is the surest."""
    for rank in range(masks):
        add_image(root, f"m{rank:03d}.png", 0.999 - 0.3 * rank / masks, rank)
    for index in range(empties):
        add_image(root, f"e{index:03d}.png", 0, index)


def score(root, **outputs):
    predictions = root / "predictions"
    uctk.score_folder(root / "in", root / "out", predictions=predictions, outputs=OutputSettings(**outputs))
    return root / "out"


def write_decisions(path, decisions):
    """`decisions` are by path, for still images of one class."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "decision"), *decisions.items()])
    return path


def statuses(out):
    return {row["path"]: row["status"] for row in table(out / "scores.csv")}


def ok_paths(out):
    return {path for path, status in statuses(out).items() if status == "ok"}


def certificate(out):
    return json.loads((out / "certificate.json").read_text())


def stored(out):
    """The verdict on disk for each path, or path and frame."""
    from uctk.review.store import Store

    with Store(out) as store:
        decisions = {tuple(json.loads(key)[:2]): value.verdict for key, value in store.decisions().items()}
    return {
        path if frame is None else (path, frame): verdict
        for (path, frame), verdict in decisions.items()
        if verdict
    }
