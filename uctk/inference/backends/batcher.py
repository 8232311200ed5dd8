"""Batcher lives in model.py."""

from uctk.inference.model import Batcher as Batcher
