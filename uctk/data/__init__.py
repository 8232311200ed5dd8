"""Scans, their labels and their tables, from disk to a model's input."""
