"""Predictions that another program saved, in place of a model."""
