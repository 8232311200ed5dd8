"""Stands in until uctk.review is there."""

from typing import Any

from uctk.data.annotations.records import Labels


def is_results(path: Any) -> bool:
    return False


def reviewed_labels(*_: Any) -> Labels:
    return Labels()


reviewed_batch = reviewed_labels
