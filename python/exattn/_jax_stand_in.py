"""Attention with the conventions of JAX and Flax, in terms of exattn's."""

from typing import Any

import jax
import jax.numpy as jnp

from exattn._frameworks.base import Array
from exattn._interface import attention

_HIDDEN = -0.7 * float(jnp.finfo(jnp.float32).max)  # the score that JAX gives a key that a row does not see


def _attend(q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, Array, Array]:
    """out, a finite LSE, and which rows see no key. The last two are (batch, queries, heads, 1)."""
    with jax.debug_infs(False):
        out, lse = attention(q, k, v, offset=0, return_lse=True, **options)
        lse = lse.mT[..., None]
        is_empty = jnp.isneginf(lse)
        lse = jnp.where(is_empty, _HIDDEN, lse)
    return out, lse, is_empty


def _may_have_empty_rows(queries: int, keys: int, options: dict[str, Any]) -> bool:
    leaves_the_keys = options["window"] is not None and queries > keys + options["window"][0]
    return keys > 0 and (leaves_the_keys or options["mask"] is not None or options["kv_lengths"] is not None)


def _evenly(q: Array, k: Array, v: Array, dropout: float, key: Any, kept: Array | None) -> Array:
    """The output of rows whose scores are all equal, in a shape that broadcasts."""
    if not dropout:
        means = v.mean(1, jnp.float32, keepdims=True)
    elif kept is None:
        return attention(jnp.zeros_like(q[..., :8]), jnp.zeros_like(k[..., :8]), v, dropout=dropout, seed=key)
    else:
        sums = jnp.einsum(
            "qk,bkhd->bqhd", kept.astype(v.dtype), v, precision="highest", preferred_element_type="float32"
        )
        means = sums / (v.shape[1] * (1 - dropout))
    groups = jnp.broadcast_to(means[:, :, :, None], (*means.shape[:3], q.shape[2] // max(v.shape[2], 1), v.shape[3]))
    return groups.reshape(*means.shape[:2], q.shape[2], v.shape[3])


def attend(
    q: Array, k: Array, v: Array, dropout: float, key: Any, broadcast_dropout: bool, options: dict[str, Any]
) -> tuple[Array, Array]:
    """out and the residual, for inputs with four axes."""
    kept = None
    if dropout and broadcast_dropout:
        # The kernels draw for each sequence and head. So Flax's one pattern is a mask, under the whole denominator.
        kept = jax.random.bernoulli(key, 1 - dropout, (q.shape[1], k.shape[1]))
        _, lse, is_empty = _attend(q, k, v, **options)
        mask = kept if options["mask"] is None else kept & options["mask"]
        out, kept_lse, _ = _attend(q, k, v, **options | {"mask": mask})
        out = (out * (jnp.exp(jnp.minimum(kept_lse - lse, 0)) / (1 - dropout))).astype(out.dtype)
    else:
        out, lse, is_empty = _attend(q, k, v, dropout=dropout, seed=key, **options)
    if _may_have_empty_rows(q.shape[1], k.shape[1], options):
        if options["q_lengths"] is not None:  # rows past a length stay 0
            is_empty &= (jnp.arange(q.shape[1]) < options["q_lengths"][:, None])[..., None, None]
        out = jnp.where(is_empty, _evenly(q, k, v, dropout, key, kept).astype(out.dtype), out)
    return out, jax.lax.stop_gradient(lse)
