"""Stands in for jax.nn.dot_product_attention, and for the attention of Flax's layers."""

import math
import operator
from typing import Any, Literal

from exattn._frameworks.base import Array, refuse_masked, require

require("jax", __name__)

import jax
import jax.numpy as jnp
import numpy as np

from exattn._frameworks.jax.framework import constant
from exattn._jax_stand_in import attend

__all__ = ["dot_product_attention"]


def _window(size: Any) -> tuple[int, int]:
    try:
        left, right = map(operator.index, size if isinstance(size, tuple | list) or jnp.ndim(size) else (size, size))
    except (TypeError, ValueError):
        raise TypeError(f"local_window_size is {size}; it must be one or two integers that are not traced") from None
    if min(left, right) < 0:
        raise ValueError(f"local_window_size is {size}; it must not be negative")
    return left, right


def _lengths(lengths: Array | None, name: str, most: int) -> Array | None:
    """JAX only compares positions with them, so any value has a meaning."""
    return None if lengths is None else jnp.clip(constant(lengths, name), 0, most)


def _four_axes(array: Array, name: str, batch: tuple[int, ...], broadcasts: bool = False) -> Array:
    """Flax takes any number of axes for the batch."""
    array = constant(array, name)
    own, rest = array.shape[:-3], array.shape[-3:]
    if len(batch) <= 1 or (broadcasts and math.prod(own) == 1):
        return array.reshape(rest) if len(batch) > 1 else array[(None,) * (4 - array.ndim)]
    sizes = zip(own[::-1], batch[::-1], strict=False)
    if own != batch and not (broadcasts and len(own) <= len(batch) and all(a in (1, b) for a, b in sizes)):
        raise ValueError(f"{name} has shape {array.shape}; its axes before the last three must be query's, {batch}")
    return jnp.broadcast_to(array, batch + rest).reshape(math.prod(batch), *rest)


def _dropout(rate: float, key: Array | None, deterministic: bool) -> float:
    if deterministic or not rate:
        return 0.0
    if not 0 < rate < 1:
        raise ValueError(f"dropout_rate is {rate}; it must be at least 0 and below 1")
    if key is None:
        raise ValueError(f"dropout_rng is None; with a dropout_rate of {rate} it must be a key, unless deterministic")
    return float(rate)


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
    # Flax's, which linen passes only to a function that names them.
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Any:
    """jax.nn.dot_product_attention, with its shapes and its top-left causal mask, and Flax's `attention_fn`.

    A mask keeps where it is not zero. A row that sees no key gives the mean of the values, as in both originals.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; it must be None, 'xla' or 'cudnn'")
    for name, given in (
        ("module", module),
        ("qk_attn_weights_einsum", qk_attn_weights_einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum),
    ):
        if given is not None:
            raise NotImplementedError(
                f"{name} is a {type(given).__name__}, but exattn has no matrix of weights to sow or to hand over; it "
                "must be None"
            )
    window = None if local_window_size is None else _window(local_window_size)
    dropout, rows = _dropout(dropout_rate, dropout_rng, deterministic), jnp.shape(query)[:-1]
    inputs = [_four_axes(x, name, rows[:-2]) for name, x in (("query", query), ("key", key), ("value", value))]
    q, k, v = (x.astype(jnp.result_type(*inputs) if dtype is None else dtype) for x in inputs)
    if isinstance(scale, jax.Array | np.ndarray):
        refuse_masked(scale, "scale")
        if scale.size != 1:
            raise ValueError(f"scale has shape {scale.shape}; it must be one number")
        is_traced, number = isinstance(scale, jax.core.Tracer), scale.reshape(())
        q, scale = ((q * number).astype(q.dtype), 1.0) if is_traced else (q, float(scale.item()))
    options = {
        "causal": is_causal,
        "window": window,
        "scale": scale,
        "bias": None if bias is None else _four_axes(bias, "bias", rows[:-2], broadcasts=True),
        "mask": None if mask is None else _four_axes(mask, "mask", rows[:-2], broadcasts=True).astype(bool),
        "q_lengths": _lengths(query_seq_lengths, "query_seq_lengths", q.shape[1]),
        "kv_lengths": _lengths(key_value_seq_lengths, "key_value_seq_lengths", k.shape[1]),
    }
    out, residual = attend(q, k, v, dropout, dropout_rng if dropout else None, broadcast_dropout, options)
    out = out.reshape(*rows, out.shape[-1])
    return (out, residual.reshape(rows).astype(out.dtype)) if return_residual else out
