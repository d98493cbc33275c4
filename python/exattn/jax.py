"""Stands in for jax.nn.dot_product_attention."""

import operator
from typing import Any, Literal

from exattn._framework import Array, require
from exattn._interface import attention

require("jax", __name__)

import jax
import jax.numpy as jnp

__all__ = ["dot_product_attention"]


def _window(size: Any) -> tuple[int, int]:
    try:
        left, right = map(operator.index, size if isinstance(size, tuple | list) or jnp.ndim(size) else (size, size))
    except (TypeError, ValueError):
        raise TypeError(f"local_window_size is {size}; it must be one or two integers that are not traced") from None
    if min(left, right) < 0:
        raise ValueError(f"local_window_size is {size}; it must not be negative")
    return left, right


def _lengths(lengths: Array | None, most: int) -> Array | None:
    """JAX only compares positions with them, so any value has a meaning."""
    return None if lengths is None else jnp.clip(jnp.asarray(lengths), 0, most)


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """jax.nn.dot_product_attention, with its shapes and its top-left causal mask. A row that sees no key gives 0."""
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; it must be None, 'xla' or 'cudnn'")
    window = None if local_window_size is None else _window(local_window_size)
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in map(jnp.asarray, (query, key, value)))
    if isinstance(scale, jax.Array):  # its value may not be known yet
        if scale.size != 1:
            raise ValueError(f"scale has shape {scale.shape}; it must be one number")
        q, scale = (q * scale.reshape(())).astype(q.dtype), 1.0
    out, lse = attention(
        q,
        k,
        v,
        causal=is_causal,
        window=window,
        offset=0,
        scale=scale,
        bias=None if bias is None else jnp.asarray(bias),
        mask=None if mask is None else jnp.asarray(mask),
        q_lengths=_lengths(query_seq_lengths, q.shape[1]),
        kv_lengths=_lengths(key_value_seq_lengths, k.shape[1]),
        return_lse=True,
    )
    leading = jnp.shape(query)[:-1]
    out = out.reshape(*leading, out.shape[-1])
    return (out, jax.lax.stop_gradient(lse).mT.reshape(leading).astype(out.dtype)) if return_residual else out
