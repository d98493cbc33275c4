"""The functions of FlashAttention-2, with its names, order of parameters and results.

Those that begin with an underscore are private there too, but libraries for context parallelism call them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exattn._flash.cache import Cache, update
from exattn._flash.checks import check_indices, checked_lengths, number
from exattn._flash.forward_only import forward_only
from exattn._flash.gradients import fill_gradients, softmax_d
from exattn._flash.options import Options, alignment, key_range, score_options
from exattn._flash.rotary import Rotary
from exattn._flash.sizes import attend
from exattn._flash.weights import signed_weights
from exattn._frameworks.registry import framework_of

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _options(
    dropout: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    softcap: float,
    slopes: Tensor | None,
) -> Options:
    dropout = number("dropout_p", dropout)
    return score_options(scale, causal, window, softcap) | {
        # Diffusers asks for 1e-30. The original drops nothing where 1 - p is 1 in float32, but exattn would round up.
        "dropout": 0.0 if 0 < dropout <= 2**-25 else dropout,
        "alibi": slopes,
    }


def _packing(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, block_table: Tensor | None = None, seqused_k: Tensor | None = None
) -> Options:
    # To exattn.attention, None would mean a call that is not packed, or keys that are packed as the queries are.
    if cu_seqlens_q is None or (cu_seqlens_k is None and (block_table is None or seqused_k is None)):
        raise TypeError(f"cu_seqlens_{'q' if cu_seqlens_q is None else 'k'} is None; it must be a tensor of offsets")
    if block_table is None:
        return {"cu_seqlens": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "kv_lengths": seqused_k}
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    return {"cu_seqlens": cu_seqlens_q, "page_table": block_table, "kv_lengths": lengths}


def _reading(q: Tensor, k: Tensor, options: Options, longest: int) -> Options:
    """For packed queries whose keys have lengths."""
    check_indices("cu_seqlens_q", options["cu_seqlens"], q)
    if "page_table" in options:
        check_indices("block_table", options["page_table"], q, rank=2)
    return alignment(q, k, options, longest)


def _their_lse(lse: Tensor) -> Tensor:
    """It has no gradient, and is +inf for a row with no key."""
    return lse.detach().nan_to_num(torch.nan, torch.inf, torch.inf)


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options, lengths: tuple[int, int] | None) -> Results:
    """out, the LSE, S_dmask if the greatest lengths are given, and rng_state."""
    if not options["dropout"]:
        out, lse = attend(q, k, v, None, options)
        return out, _their_lse(lse), q.new_empty(0), q.new_empty(2, dtype=torch.int64)
    if lengths is not None and "page_table" in options:
        raise NotImplementedError("return_attn_probs is given with dropout and a block_table; leave one of them out")
    options = options | {"seed": framework_of(q, "q").draw_seed(q)}
    out, lse = attend(q, k, v, None, options)
    weights = q.new_empty(0) if lengths is None else signed_weights(q, k, *lengths, options)
    return out, _their_lse(lse), weights, options["seed"].repeat(2)


def _call(
    q: Tensor, k: Tensor, v: Tensor, options: Options, return_attn_probs: bool, lengths: tuple[int, int] | None = None
) -> Any:
    if return_attn_probs:
        return _forward(q, k, v, options, lengths or (q.shape[1], k.shape[1]))[:3]
    return attend(q, k, v, None, options)[0]


def _unbind(packed: Tensor, name: str) -> tuple[Tensor, ...]:
    if packed.ndim < 3 or packed.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; it must end in ({len(name)}, heads, head size)")
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Takes (batch, sequence, heads, head size). Returns out or, with return_attn_probs, (out, lse, S_dmask)."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _call(q, k, v, options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, sequence, 3, heads, head size)."""
    q, k, v = _unbind(qkv, "qkv")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _call(q, k, v, options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (batch, keys, 2, key heads, head size)."""
    k, v = _unbind(kv, "kv")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _call(q, k, v, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Takes (tokens, heads, head size). With a block_table, k and v are pools of pages."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, block_table)
    if block_table is not None:
        options |= _reading(q, k, options, max_seqlen_q)
    call = partial(_call, q, k, v, options, return_attn_probs, (max_seqlen_q, max_seqlen_k))
    return call() if block_table is None else forward_only(call, "block_table is given", q, k, v)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (tokens, 3, heads, head size)."""
    q, k, v = _unbind(qkv, "qkv")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _call(q, k, v, options | _packing(cu_seqlens, cu_seqlens), return_attn_probs, (max_seqlen, max_seqlen))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (key tokens, 2, key heads, head size)."""
    k, v = _unbind(kv, "kv")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _packing(cu_seqlens_q, cu_seqlens_k)
    return _call(q, k, v, options, return_attn_probs, (max_seqlen_q, max_seqlen_k))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the cache from cache_seqlens on, and attends to it. It has no autograd."""
    options = score_options(softmax_scale, causal, window_size, softcap) | {"alibi": alibi_slopes}
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, None, causal or options["window"] is not None)
    if cache_batch_idx is None and block_table is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]  # the original reads the first sequences
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, "block_table")
    with torch.no_grad():
        q, reading = update(cache, q, k, v, rotary)
        options |= reading
        options |= alignment(q, k_cache, options, None) | key_range(q, k_cache, {}, cache_leftpad, 0)
        out, lse = attend(q, k_cache, v_cache, None, options)
    return (out, _their_lse(lse)) if return_softmax_lse else out


def _private_forward(q: Tensor, k: Tensor, v: Tensor, options: Options, lengths: tuple[int, int] | None) -> Results:
    call = partial(_forward, q, k, v, options, lengths)
    results: Results = forward_only(call, "a private forward function leaves gradients to its caller", q, k, v)
    return results


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return _private_forward(q, k, v, options, (q.shape[1], k.shape[1]) if return_softmax else None)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Results:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, block_table, seqused_k)
    if leftpad_k is not None:
        lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        options["kv_lengths"] = checked_lengths("leftpad_k", leftpad_k, q, lengths)
    options |= _reading(q, k, options, max_seqlen_q) | key_range(q, k, options, leftpad_k, 0)
    return _private_forward(q, k, v, options, (max_seqlen_q, max_seqlen_k) if return_softmax else None)


def _backward(tensors: tuple[Tensor, ...], buffers: Options, options: Options, rng_state: Tensor | None) -> Tensor:
    d_out, q, k, v, out, lse = tensors
    seed = rng_state[:1] if rng_state is not None and options["dropout"] else None
    fill_gradients(d_out, q, k, v, out, lse, buffers, options | {"seed": seed})
    sums = softmax_d(d_out, out, options.get("cu_seqlens"), 128, aligned=False)
    return sums.mul_(1 - options["dropout"]) if options["dropout"] else sums


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return _backward((dout, q, k, v, out, softmax_lse), {"dq": dq, "dk": dk, "dv": dv}, options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    window = window_size_left, window_size_right
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= _packing(cu_seqlens_q, cu_seqlens_k)
    return _backward((dout, q, k, v, out, softmax_lse), {"dq": dq, "dk": dk, "dv": dv}, options, rng_state)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
