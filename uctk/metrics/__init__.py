"""Measures of masks, probabilities and rankings against the truth."""
