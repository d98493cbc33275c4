"""PyTorch's scaled_dot_product_attention. Importing this module does not import PyTorch."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

from exattn._framework import Array, require
from exattn._interface import attention


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch.nn.functional.scaled_dot_product_attention, with its shapes, broadcasting and top-left causal mask."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not hasattr(tensor, "is_nested"):
            raise TypeError(
                f"{name} must be a PyTorch tensor, not {type(tensor).__name__}; exattn.attention takes others"
            )
    offset, mask, bias = 0 if is_causal else None, None, None
    if attn_mask is None:
        pass
    elif type(attn_mask).__name__ == "CausalBias":  # a tensor in name only, which holds no mask
        if is_causal:
            raise ValueError("is_causal is True, but attn_mask is a CausalBias; give one of them")
        is_causal, offset = True, _causal_offset(attn_mask, query, key)
    elif not hasattr(attn_mask, "is_nested"):
        raise TypeError(f"attn_mask must be a PyTorch tensor, not {type(attn_mask).__name__}")
    elif attn_mask.is_floating_point():
        bias = attn_mask
    else:
        mask = attn_mask

    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError("query, key or value is a nested tensor; use exattn.attention with cu_seqlens")
    q, k, v = query.shape, key.shape, value.shape
    leading = None
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])):
        leading = _leading_shape(q, k, v, enable_gqa)
        query, key, value, mask, bias = _four_axes(leading, query, key, value, mask, bias)

    # As in PyTorch, the output's strides follow the query's, so that a model's transpose and reshape copy nothing.
    turned = not query.is_contiguous() and query.stride(1) < query.stride(2)
    if turned:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = attention(
        query,
        key,
        value,
        causal=is_causal,
        offset=offset,
        scale=scale,
        bias=bias,
        mask=mask,
        dropout=dropout_p,
        layout="bshd" if turned else "bhsd",
    )
    if turned:
        out = out.transpose(1, 2)
    return out if leading is None else out.reshape(*leading, q[-2], v[-1])


def _causal_offset(bias: Any, query: Array, key: Array) -> int | None:
    """PyTorch takes an upper-left bias, or a square one, for is_causal, whatever its lengths."""
    lengths = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or lengths[0] == lengths[1]:
        return 0
    if lengths != (needed := (*query.shape[-2:-1], *key.shape[-2:-1])):
        raise ValueError(f"attn_mask is a CausalBias for {lengths} queries and keys; it must be for {needed}")
    return None


def _leading_shape(q: Any, k: Any, v: Any, enable_gqa: bool) -> tuple[int, ...]:
    """The output's axes before its last two."""
    least = 3 if enable_gqa else 2
    for name, shape in (("query", q), ("key", k), ("value", v)):
        if len(shape) < least:
            raise ValueError(f"{name} has rank {len(shape)}; it must have at least {least}")
    rank = max(len(q), len(k), len(v))
    axes = [[1] * (rank - len(shape)) + list(shape[:-2]) for shape in (q, k, v)]
    if enable_gqa and k[-3] and v[-3] and q[-3] % k[-3] == q[-3] % v[-3] == 0:
        axes[1][-1] = axes[2][-1] = q[-3]
    leading = []
    for sizes in zip(*axes, strict=True):
        wide = [size for size in sizes if size != 1]
        if any(size != wide[0] for size in wide):
            raise ValueError(
                f"query, key and value have shapes {tuple(q)}, {tuple(k)} and {tuple(v)}; all but their last two axes "
                "must broadcast, and fewer key heads need enable_gqa=True and must divide the query heads"
            )
        leading.append(wide[0] if wide else 1)
    return tuple(leading)


def _check_batch_axes(mask: Array, batch: list[int]) -> None:
    if mask.ndim > len(batch) + 3:
        raise ValueError(f"attn_mask has rank {mask.ndim}; it must have at most {len(batch) + 3}")
    if any(own != 1 and own != size for own, size in zip(mask.shape[:-3][::-1], batch[::-1], strict=False)):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; its axes before the heads must broadcast to {tuple(batch)}"
        )


def _four_axes(leading: tuple[int, ...], query: Array, key: Array, value: Array, *masks: Array | None) -> list[Any]:
    """Joins the axes before the heads into one batch axis."""
    *batch, heads = leading or (1,)
    for mask in masks:
        if mask is not None:
            _check_batch_axes(mask, batch)

    def joined(tensor: Array, own_heads: int | None) -> Array:
        tensor = tensor[(None,) * (len(batch) + 3 - tensor.ndim)]
        if own_heads is None and math.prod(tensor.shape[:-3]) == 1:
            return tensor.reshape(tensor.shape[-3:])
        if own_heads is not None and 1 < tensor.shape[-3] < own_heads:
            tensor = tensor.repeat_interleave(own_heads // tensor.shape[-3], -3)
        tail = (tensor.shape[-3] if own_heads is None else own_heads, *tensor.shape[-2:])
        return tensor.expand(*batch, *tail).reshape(math.prod(batch), *tail)

    k_heads, v_heads = (tensor.shape[-3] if tensor.ndim > 2 else 1 for tensor in (key, value))
    kv_heads = k_heads if k_heads == v_heads else heads
    inputs = [joined(query, heads), joined(key, kv_heads), joined(value, kv_heads)]
    return inputs + [None if mask is None else joined(mask, None) for mask in masks]


_lock = threading.Lock()
_blocks = 0  # of replace_sdpa, that are open
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def replace_sdpa() -> Iterator[None]:
    """While it is open, every call of PyTorch's scaled_dot_product_attention in the process goes to exattn's."""
    global _blocks
    with _lock:
        if not _blocks:
            _take_over()
        _blocks += 1
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                _undo.close()


def _take_over() -> None:
    # The dispatcher also sees calls through a name that was imported earlier, from C++, and from autograd's threads.
    require("torch", "exattn.replace_sdpa")
    import torch

    library = torch.library.Library("aten", "IMPL")
    _undo.callback(library._destroy)
    for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
        library.impl("scaled_dot_product_attention", scaled_dot_product_attention, key)
    # In inference, nn.MultiheadAttention and nn.TransformerEncoder would take a fused path around it.
    _undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    # torch.compile's cache on disk must not confuse graphs from inside the block with those from outside.
    config = torch.compiler.config
    _undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
    config.cache_key_tag += "+exattn"
