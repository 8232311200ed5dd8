"""Folders in; masks, entropy maps, tables and the review page out."""
