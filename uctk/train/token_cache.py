"""A frozen encoder's output for each image that it has seen, so that only the head runs in later epochs."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from uctk.nn.vit_head import TokenEncoder


class TokenCache:
    """In a temporary file, as bf16, for up to `capacity` images."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[bytes, int] = {}
        self._shape = torch.Size()

    def _store(self, key: bytes, tokens: Tensor) -> None:
        if len(self._offsets) < self._capacity:
            self._shape = tokens.shape
            self._offsets[key] = self._file.seek(0, 2)
            self._file.write(tokens.contiguous().view(torch.int16).numpy().data)

    def _load(self, key: bytes) -> Tensor:
        tokens = torch.empty(self._shape, dtype=torch.int16)
        self._file.seek(self._offsets[key])
        self._file.readinto(tokens.numpy().data)
        return tokens.view(torch.bfloat16)

    def __call__(self, images: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
        keys = [hashlib.sha256(image.tobytes()).digest() for image in images.float().cpu().numpy()]
        tokens = {row: self._load(key) for row, key in enumerate(keys) if key in self._offsets}
        if new := [row for row in range(len(keys)) if row not in tokens]:
            for row, encoded in zip(new, encode(images[new]).bfloat16().cpu(), strict=True):
                tokens[row] = encoded
                self._store(keys[row], encoded)
        return torch.stack([tokens[row] for row in range(len(keys))]).to(images)

    def close(self) -> None:
        self._file.close()


def frozen_encoder(network: nn.Module) -> TokenEncoder | None:
    return next((module for module in network.modules() if isinstance(module, TokenEncoder)), None)


@contextmanager
def cached_tokens(network: nn.Module, capacity: int) -> Iterator[None]:
    """Does nothing to a network whose encoder learns."""
    encoder = frozen_encoder(network)
    if encoder is None:
        yield
        return
    encoder.cache = cache = TokenCache(capacity)
    try:
        yield
    finally:
        encoder.cache = None
        cache.close()
