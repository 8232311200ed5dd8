"""The names of things in OUT."""

from uctk.core.files import STATE_FOLDER

JOURNAL = f"{STATE_FOLDER}/journal.sqlite"
RESULT_FOLDERS = ("masks", "entropy", "previews", "seg", "figures")
REVIEW_FOLDER = "review"
SUMMARY_FILES = ("run.json", "scores.csv", "segments.csv", "clips.csv", "metrics.json", "report.html")
SUMMARIES = "/summaries"
"""The source on record for the files that describe a whole run. No input can have this name."""


def stem(name: str, frame: int | None) -> str:
    """The input's own extension stays, so that a.png and a.jpg never collide. A clip gets a folder."""
    return name if frame is None else f"{name}/{frame:06d}"
