"""From an image to its mask, its scores and its status."""
