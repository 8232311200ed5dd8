"""Two runs on the same images: which is better, and where they disagree."""
