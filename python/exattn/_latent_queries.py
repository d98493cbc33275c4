"""Engines hand over a latent query in two parts, and the kernels take it whole."""

import torch
from torch import Tensor

_WIDE = torch.complex128


def _fits_wide(x: Tensor) -> bool:
    counts = (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
    return x.stride(-1) == 1 and all(n * x.itemsize % _WIDE.itemsize == 0 for n in counts)


def joined(latent: Tensor, rotary: Tensor) -> Tensor:
    """PyTorch copies strided parts an element at a time, so wide elements are three times as fast."""
    if not rotary.shape[-1]:
        return latent
    if _fits_wide(latent) and _fits_wide(rotary):
        return torch.cat([latent.view(_WIDE), rotary.view(_WIDE)], -1).view(latent.dtype)
    return torch.cat([latent, rotary], -1)
