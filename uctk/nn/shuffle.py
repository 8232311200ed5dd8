"""Pixel shuffles that stay in channels-last. Channels are in ONNX's DCR order: row, column, channel."""

from torch import Tensor


def depth_to_space(x: Tensor, block: int) -> Tensor:
    images, _, height, width = x.shape
    cells = x.permute(0, 2, 3, 1).reshape(images, height, width, block, -1).transpose(2, 3)
    return cells.reshape(images, height * block, width * block, -1).permute(0, 3, 1, 2)


def space_to_depth(x: Tensor, block: int) -> Tensor:
    images, height, width = x.shape[0], x.shape[2] // block, x.shape[3] // block
    cells = x.permute(0, 2, 3, 1).reshape(images, height, block, width, -1).transpose(2, 3)
    return cells.reshape(images, height, width, -1).permute(0, 3, 1, 2)
