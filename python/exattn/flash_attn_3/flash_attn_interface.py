"""The functions of FlashAttention-3, with its names, order of parameters and results.

_flash_attn_forward and _flash_attn_backward are private there too, but TransformerEngine and Megatron call them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exattn._flash.cache import Cache, update
from exattn._flash.checks import check_indices, check_out, checked_lengths, number
from exattn._flash.forward_only import forward_only
from exattn._flash.gradients import fill_gradients, softmax_d
from exattn._flash.options import Options, alignment, key_range, places, score_options
from exattn._flash.rotary import Rotary
from exattn._flash.sizes import attend
from exattn._interface import merge
from exattn._native import MAX_PARTS as _MOST_PARTS

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def _attend_in_8_bits(q: Tensor, k: Tensor, v: Tensor, descales: Descales, options: Options) -> tuple[Tensor, Tensor]:
    """Descales belong to sequences, and exattn's scales to rows. So k's moves to q, and v's at need to the output."""
    for name, x in zip("qkv", (q, k, v), strict=True):
        if x.dtype == torch.int8:
            raise TypeError(f"{name} has type torch.int8; it must be floating. exattn.attention takes int8 with scales")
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


def _check_8_bits(q: Tensor, k: Tensor, qv: Tensor | None, descales: Descales, options: Options) -> None:
    for name, descale in zip("qkv", descales, strict=True):
        if descale is None:
            continue
        shape = (q.shape[0] if "cu_seqlens" not in options else options["cu_seqlens"].shape[0] - 1, k.shape[-2])
        if q.itemsize > 1:
            raise TypeError(f"{name}_descale is given, but q has type {q.dtype}; only 8-bit inputs have descales")
        if descale.shape != shape:
            raise ValueError(f"{name}_descale has shape {tuple(descale.shape)}; it must be (batch, key heads), {shape}")
    if qv is not None and q.itemsize == 1:
        raise NotImplementedError("qv is given with 8-bit inputs; it needs float16 or bfloat16")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: Descales,
    chunk: int,
    options: Options,
    leftpad: Tensor | None = None,
    longest: int | None = None,
) -> tuple[Tensor, Tensor]:
    _check_8_bits(q, k, qv, descales, options)
    options = options | key_range(q, k, options, leftpad, chunk) | alignment(q, k, options, longest)
    if q.itemsize > 1:
        out, lse = attend(q, k, v, qv, options)
    else:
        out, lse = forward_only(partial(_attend_in_8_bits, q, k, v, descales, options), "q has 8 bits", q, k, v)
    return out, lse.detach() if k.numel() else torch.full_like(lse, torch.inf)


def _lengths(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    leftpad: Tensor | None = None,
) -> Options:
    """Of queries and keys that are both packed, or both padded."""
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise NotImplementedError(
            f"cu_seqlens_{'q' if cu_seqlens_q is None else 'k'} is None, but the other side is packed; give both, or "
            "read padded keys with flash_attn_with_kvcache"
        )
    options: Options = {} if cu_seqlens_q is None else {"cu_seqlens": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    if seqused_q is seqused_k is leftpad is None:
        return options
    if seqused_k is None:
        seqused_k = (
            q.new_full(k.shape[:1], k.shape[1], dtype=torch.int32) if cu_seqlens_k is None else cu_seqlens_k.diff()
        )
    check_indices("seqused_k", seqused_k, q)
    return options | {"q_lengths": seqused_q, "kv_lengths": checked_lengths("leftpad_k", leftpad, q, seqused_k)}


def _attend_to_cache(
    cache: Cache,
    q: Tensor,
    new: tuple[Tensor | None, Tensor | None, Tensor | None],
    qv: Tensor | None,
    rotary: tuple[Tensor | None, Tensor | None, bool, Tensor | None],
    descales: Descales,
    chunk: int,
    options: Options,
    longest: int | None,
) -> tuple[Tensor, Tensor]:
    """`new` holds the keys and values to append, and their offsets."""
    is_local = number("attention_chunk", chunk, int) > 0 or options["causal"] or options["window"] is not None
    if new[0] is not None:  # before the cache is written
        _check_8_bits(q, cache.k, qv, descales, options)
    q, reading = update(cache, q, new[0], new[1], Rotary(*rotary, is_local), options.get("cu_seqlens"), new[2])
    return _attend(q, cache.k, cache.v, qv, descales, chunk, options | reading, cache.leftpad, longest)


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
    options = score_options(softmax_scale, causal, window_size, softcap, sm_margin)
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
    options = score_options(softmax_scale, causal, window_size, softcap, sm_margin)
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
    options = score_options(softmax_scale, causal, window_size, softcap, sm_margin)
    options |= _lengths(q, k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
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
    options = score_options(softmax_scale, causal, window_size, softcap, sm_margin)
    if cu_seqlens_q is not None:
        options["cu_seqlens"] = cu_seqlens_q
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, "page_table")
    new, rotary = (k, v, cu_seqlens_k_new), (rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    descales = q_descale, k_descale, v_descale
    with torch.no_grad():
        out, lse = _attend_to_cache(cache, q, new, qv, rotary, descales, attention_chunk, options, max_seqlen_q)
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


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns out, the LSE and two empty tensors. Errors about a cache use the names of flash_attn_with_kvcache."""
    check_out("out_", out_, q, v)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None and qv is not None else softmax_scale  # qv does not count here
    options = score_options(scale, causal, (window_size_left, window_size_right), softcap, sm_margin)
    descales = q_descale, k_descale, v_descale
    has_cache = not (k_new is v_new is page_table is kv_batch_idx is rotary_cos is rotary_sin is None)
    if has_cache and cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k is given with page_table, kv_batch_idx or new keys; those need it to be None")
    if has_cache or (cu_seqlens_q is not None and cu_seqlens_k is None):
        options |= {"q_lengths": seqused_q} | ({} if cu_seqlens_q is None else {"cu_seqlens": cu_seqlens_q})
        cache = Cache(k, v, seqused_k, kv_batch_idx, leftpad_k, page_table, "page_table")
        new, rotary = (k_new, v_new, cu_seqlens_k_new), (rotary_cos, rotary_sin, rotary_interleaved, seqlens_rotary)
        call = partial(_attend_to_cache, cache, q, new, qv, rotary, descales, attention_chunk, options, max_seqlen_q)
        out, lse = forward_only(call, "k and v are a cache", *(x for x in (q, k, v, k_new, v_new, qv) if x is not None))
    else:
        options |= _lengths(q, k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k)
        out, lse = _attend(q, k, v, qv, descales, attention_chunk, options, leftpad_k)
    return out if out_ is None else out_.copy_(out), lse, lse.new_empty(0), lse.new_empty(0)


def _backward_tile(size: int, options: Options, queries: int, keys: int) -> int:
    """The rows of a tile in the original's kernel for Hopper, by which it pads softmax_d."""
    left, right = options["window"] or (-1, -1)
    has_left, right = 0 <= left < keys - 1, 0 if options["causal"] else right if right < queries - 1 else -1
    if size <= 64:
        return 96 if right == 0 and not has_left and options["softcap"] else 128
    return 80 if 96 < size <= 128 and not (has_left or right >= 0 or options["softcap"]) else 64


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # the original's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes dq, dk and dv, and returns softmax_d."""
    options = score_options(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, sm_margin)
    options |= _lengths(q, k, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)
    options |= alignment(q, k, options, None)
    fill_gradients(dout, q, k, v, out, softmax_lse, {"dq": dq, "dk": dk, "dv": dv}, options)
    lengths = q.shape[-3], k.shape[-3]
    if cu_seqlens_q is not None and isinstance(max_seqlen_q, int) and isinstance(max_seqlen_k, int):
        lengths = max_seqlen_q, max_seqlen_k
    tile = _backward_tile(max(q.shape[-1], v.shape[-1]), options, *lengths)
    return softmax_d(dout, out, cu_seqlens_q, tile, aligned=True)
