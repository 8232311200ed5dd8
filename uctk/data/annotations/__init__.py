"""The annotation formats of labelling tools. Each format's module has `read`, `write` and `IMAGES`."""
