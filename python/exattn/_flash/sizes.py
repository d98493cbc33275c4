"""Head sizes that FlashAttention takes, in terms of those that exattn's GPU kernels take."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from exattn._flash.options import Options
from exattn._frameworks.registry import framework_of
from exattn._problem import normalise

_WIDEST = 256  # of the fastest kernels


def _attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """As exattn.attention. Passing so many keywords would be a twentieth of a small call's cost."""
    framework = framework_of(q, "q")
    out, lse = framework.attention(normalise(framework, q, k, v, options, draws_seed=True), True)
    return out, lse


def _mla_cache(k: Tensor, v: Tensor) -> Tensor:
    """The latent values, then the keys, in one row. A cache that is stored like that is not copied."""
    if (
        not (torch.compiler.is_compiling() or k.requires_grad or v.requires_grad or forward_ad._current_level >= 0)
        and k.untyped_storage() is v.untyped_storage()
        and (k.shape[:-1], k.stride(), k.stride(-1)) == (v.shape[:-1], v.stride(), 1)
        and k.storage_offset() == v.storage_offset() + v.shape[-1]
    ):
        return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat([v, k], -1)


def attend(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """Returns out and the LSE. With qv, a score is q . k + qv . v."""
    # Autocast leaves the originals alone. It still lowers float32, which they would refuse.
    if torch._C._is_any_autocast_enabled() and q.itemsize < 4 and q.dtype == k.dtype == v.dtype and not q.is_meta:
        with torch.autocast(q.device.type, enabled=False):
            return _attend(q, k, v, qv, options)
    return _attend(q, k, v, qv, options)


def _attend(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    size, values = q.shape[-1], v.shape[-1]
    if qv is not None:
        if qv.shape != (shape := (*q.shape[:-1], values)):
            raise ValueError(f"qv has shape {tuple(qv.shape)}; it must have q's rows and v's head size, {shape}")
        if qv.dtype != q.dtype:
            raise TypeError(f"qv has type {qv.dtype}; it must have that of q, {q.dtype}")
        latent = _mla_cache(k, v)
        results = _attention(torch.cat([qv, q], -1), latent, latent[..., :values], options)
    elif values > _WIDEST and size <= _WIDEST and not options.get("dropout"):
        calls = [_attention(q, k, columns, options) for columns in v.split(_WIDEST, -1)]
        results = torch.cat([call[0] for call in calls], -1), calls[0][1]
    else:
        results = _attention(q, k, v, options)
    return results
