"""Where torch runs, and in which 16-bit type."""

import torch

from uctk.core.errors import UctkError


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UctkError("CUDA was asked for, but torch finds no GPU. Run `uctk doctor`.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def half_type(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that is fast here. Emulated bf16 (a T4, most CPUs) is slower than fp32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
