"""The networks, in PyTorch. Needs the `train` extra."""
