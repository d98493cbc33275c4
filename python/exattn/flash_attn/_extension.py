"""Stands in for flash_attn_2_cuda, the compiled part of FlashAttention-2. Its parameters have no names."""

from typing import Any

import torch
from torch import Tensor

from exattn._flash.checks import check_out
from exattn.flash_attn import flash_attn_interface as interface


def _refuse_generator(generator: object) -> None:
    if generator is not None:
        raise ValueError(f"generator is {generator}; it must be None, and dropout draws from PyTorch's default one")


def _into(out: Tensor | None, results: tuple[Tensor, ...]) -> list[Tensor]:
    return [results[0] if out is None else out.copy_(results[0]), *results[1:]]


def _buffers(given: tuple[Tensor | None, ...], inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (torch.empty_like(x) if buffer is None else buffer for buffer, x in zip(given, inputs, strict=True))
    return dq, dk, dv


def fwd(*arguments: Any) -> list[Tensor]:
    """Returns out, the LSE, S_dmask and rng_state."""
    q, k, v, out, slopes, dropout, scale, causal, left, right, softcap, return_softmax, generator = arguments
    _refuse_generator(generator)
    check_out("out", out, q, v)
    scores = dropout, scale, causal, left, right, softcap, slopes
    return _into(out, interface._flash_attn_forward(q, k, v, *scores, return_softmax))


def varlen_fwd(*arguments: Any) -> list[Tensor]:
    """Returns what fwd does. Later versions add num_splits, a hint."""
    q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, slopes, max_q, max_k = arguments[:12]
    dropout, scale, _zero_tensors, causal, left, right, softcap, return_softmax, generator = arguments[12:21]
    _refuse_generator(generator)
    check_out("out", out, q, v)
    packing, scores = (cu_seqlens_q, cu_seqlens_k, max_q, max_k), (dropout, scale, causal, left, right, softcap, slopes)
    cache = block_table, leftpad_k, seqused_k
    return _into(out, interface._flash_attn_varlen_forward(q, k, v, *packing, *scores, return_softmax, *cache))


def bwd(*arguments: Any) -> list[Tensor]:
    """Returns dq, dk, dv and softmax_d."""
    d_out, q, k, v, out, lse, dq, dk, dv, slopes = arguments[:10]
    dropout, scale, causal, left, right, softcap, deterministic, generator, rng_state = arguments[10:]
    _refuse_generator(generator)
    gradients = _buffers((dq, dk, dv), (q, k, v))
    rest = dropout, scale, causal, left, right, softcap, slopes, deterministic, rng_state
    return [*gradients, interface._flash_attn_backward(d_out, q, k, v, out, lse, *gradients, *rest)]


def varlen_bwd(*arguments: Any) -> list[Tensor]:
    """Returns what bwd does."""
    d_out, q, k, v, out, lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, slopes, max_q, max_k = arguments[:14]
    dropout, scale, _zero_tensors, causal, left, right, softcap, deterministic, generator, rng_state = arguments[14:]
    _refuse_generator(generator)
    gradients, packing = _buffers((dq, dk, dv), (q, k, v)), (cu_seqlens_q, cu_seqlens_k, max_q, max_k)
    rest = dropout, scale, causal, left, right, softcap, slopes, deterministic, rng_state
    return [*gradients, interface._flash_attn_varlen_backward(d_out, q, k, v, out, lse, *gradients, *packing, *rest)]


def fwd_kvcache(*arguments: Any) -> list[Tensor]:
    """Returns out and the LSE."""
    q, k_cache, v_cache, k, v, lengths, cos, sin, batch_index, leftpad, block_table, slopes, out = arguments[:13]
    scale, causal, left, right, softcap, interleaved, num_splits = arguments[13:]
    check_out("out", out, q, v_cache)
    cache = k_cache, v_cache, k, v, cos, sin, lengths, batch_index, leftpad, block_table
    rest = scale, causal, (left, right), softcap, interleaved, slopes, num_splits
    return _into(out, interface.flash_attn_with_kvcache(q, *cache, *rest, return_softmax_lse=True))
