"""The functions of FlashAttention-3, with its names, order of parameters and results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exattn._flash.cache import Cache, Rotary, update
from exattn._flash.checks import number
from exattn._flash.forward_only import forward_only
from exattn._flash.options import Options, key_range, places, score_options
from exattn._flash.sizes import attend
from exattn._interface import merge
from exattn._native import MAX_PARTS as _MOST_PARTS

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def _attend_in_8_bits(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, descales: Descales, options: Options
) -> tuple[Tensor, Tensor]:
    """Descales belong to sequences, and exattn's scales to rows. So k's moves to q, and v's at need to the output."""
    if qv is not None:
        raise NotImplementedError("qv is given with 8-bit inputs; it needs float16 or bfloat16")
    offsets, group = options.get("cu_seqlens"), q.shape[-2] // max(k.shape[-2], 1)

    def of_queries(descale: Tensor) -> Tensor:
        by_head = descale.repeat_interleave(group, 1)[..., None]
        return by_head[:, None] if offsets is None else by_head[places(q, offsets)[0]]

    q_descale, k_descale, v_descale = descales
    if k_descale is not None:
        q_descale = k_descale if q_descale is None else q_descale * k_descale
    options = options | {"q_scale": None if q_descale is None else of_queries(q_descale)}
    if v_descale is not None and offsets is None and options.get("page_table") is None:
        return attend(q, k, v, None, options | {"v_scale": v_descale[:, None, :, None]})
    out, lse = attend(q, k, v, None, options)
    return out if v_descale is None else out.mul_(of_queries(v_descale)), lse


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: Descales,
    chunk: int,
    options: Options,
    leftpad: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    options = options | key_range(q, k, options, leftpad, chunk)
    shape = (q.shape[0] if "cu_seqlens" not in options else options["cu_seqlens"].shape[0] - 1, k.shape[-2])
    for name, descale in zip("qkv", descales, strict=True):
        if descale is not None and q.itemsize > 1:
            raise TypeError(f"{name}_descale is given, but q has type {q.dtype}; only 8-bit inputs have descales")
        if descale is not None and descale.shape != shape:
            raise ValueError(f"{name}_descale has shape {tuple(descale.shape)}; it must be (batch, key heads), {shape}")
    if q.itemsize > 1:
        out, lse = attend(q, k, v, qv, options)
    else:
        out, lse = forward_only(partial(_attend_in_8_bits, q, k, v, qv, descales, options), "q has 8 bits", q, k, v)
    return out, lse.detach() if k.numel() else torch.full_like(lse, torch.inf)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Takes (batch, sequence, heads, head size). Returns out or, with return_attn_probs, (out, lse)."""
    options = score_options(softmax_scale, causal, window_size, softcap) | {"deterministic": deterministic}
    results = _attend(q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk, options)
    return results if return_attn_probs else results[0]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, sequence, 3, heads, head size), or (batch, sequence, num_heads_q + 2 * key heads, head size)."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, k, v = qkv.split([num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2], 2)
    else:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; between sequence and head size, "
            "qkv must have (3, heads) or (num_heads_q + 2 * key heads)"
        )
    options = score_options(softmax_scale, causal, window_size, softcap) | {"deterministic": deterministic}
    results = _attend(q, k, v, None, (q_descale, k_descale, v_descale), attention_chunk, options)
    return results if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Takes (tokens, heads, head size). seqused_q and seqused_k count the tokens that each sequence uses."""
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise NotImplementedError(
            "cu_seqlens_q or cu_seqlens_k is None; for a padded side, use flash_attn_with_kvcache"
        )
    if seqused_q is not None and seqused_k is None:
        seqused_k = cu_seqlens_k.diff()
    options = score_options(softmax_scale, causal, window_size, softcap) | {"deterministic": deterministic}
    options |= {
        "cu_seqlens": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "q_lengths": seqused_q,
        "kv_lengths": seqused_k,
    }
    results = _attend(q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk, options)
    return results if return_attn_probs else results[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the cache from cache_seqlens on, and attends to it. It has no autograd.

    With return_softmax_lse it returns out, the LSE, and two empty tensors in place of the original's partial sums.
    """
    options = score_options(softmax_scale, causal, window_size, softcap)
    if cu_seqlens_q is not None:
        options["cu_seqlens"] = cu_seqlens_q
    is_local = causal or options["window"] is not None or number("attention_chunk", attention_chunk, int) > 0
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, is_local)
    cache, descales = (
        Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, "page_table"),
        (q_descale, k_descale, v_descale),
    )
    with torch.no_grad():
        q, reading = update(cache, q, k, v, rotary, cu_seqlens_q, cu_seqlens_k_new)
        out, lse = _attend(q, k_cache, v_cache, qv, descales, attention_chunk, options | reading, cache_leftpad)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (splits, batch, sequence, heads, head size) by the LSEs, (splits, batch, sequence, heads)."""
    for name, dtype in (("out", getattr(out, "dtype", None)), ("out_dtype", out_dtype)):
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"{name} has type {dtype}; it must be float32, bfloat16 or float16")
    parts = list(zip(out_partial, lse_partial.mT, strict=True))
    merged, lse = merge([part[0] for part in parts[:_MOST_PARTS]], [part[1] for part in parts[:_MOST_PARTS]])
    for first in range(_MOST_PARTS, len(parts), _MOST_PARTS - 1):
        merged, lse = merge(*zip((merged, lse), *parts[first : first + _MOST_PARTS - 1], strict=True))
    if out is not None and out.shape != merged.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must have shape {tuple(merged.shape)}")
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor: exattn schedules each call as it runs."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
