"""Training. Needs the `train` extra."""

from uctk.core.errors import require

require("segmentation_models_pytorch", "train", "Training")
