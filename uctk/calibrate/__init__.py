"""Fits a model's flags to labelled data. Needs no torch."""
