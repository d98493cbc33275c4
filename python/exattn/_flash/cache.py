"""The cache arguments of flash_attn_with_kvcache.

What the host can know is refused before anything is written. A bad value on a GPU becomes a slot, a page or a length
that names nothing, which the kernels report.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from exattn._encoding import append
from exattn._flash.checks import check_indices, check_range, checked_lengths, is_readable, number
from exattn._flash.options import Options, places
from exattn._flash.rotary import Rotary, check_position, checked_positions, floating, tables, with_rope

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: int | Tensor | None
    batch_index: Tensor | None
    leftpad: Tensor | None
    table: Tensor | None
    table_name: str


def _typed(q: Tensor, cache: Cache) -> Tensor:
    """The originals take one type throughout. A cache in 8 bits under other queries would have no scales."""
    if q.dtype == cache.k.dtype == cache.v.dtype != torch.int8:
        return q
    if q.dtype in _FLOATS and cache.k.dtype in _FLOATS and cache.v.dtype in _FLOATS:
        if q.dtype == torch.float32:
            return q
        if not q.is_meta and torch.is_autocast_enabled(q.device.type):  # which chose q's type, and not the cache's
            return q.to(torch.promote_types(cache.k.dtype, cache.v.dtype))
    name, x = ("v_cache", cache.v) if cache.k.dtype == q.dtype != cache.v.dtype else ("k_cache", cache.k)
    raise TypeError(
        f"{name} has type {x.dtype}; q, which has {q.dtype}, and both caches must have one floating type. "
        "exattn.append and exattn.attention take other caches, with scales"
    )


def _check_new(name: str, new: Tensor, stored: Tensor) -> None:
    if new.dtype != stored.dtype and not (new.dtype in _FLOATS and stored.dtype in _FLOATS):
        raise TypeError(f"{name} has type {new.dtype}; it must have that of {name}_cache, {stored.dtype}")


def _slots(k_cache: Tensor, table: Tensor | None, sequence: Tensor, position: Tensor) -> Tensor:
    """A token for which its sequence has no room gets a slot outside the cache, and never another sequence's."""
    pages, page_size = k_cache.shape[:2]
    columns = 1 if table is None else table.shape[1]
    page = sequence if table is None else table[sequence, (position // page_size).clamp(0, columns - 1)].long()
    fits = (position >= 0) & (position < columns * page_size)
    return torch.where(fits, page * page_size + position % page_size, pages * page_size)


def _refuse_overflow(longest: int, capacity: int) -> None:
    if longest > capacity:
        raise ValueError(
            f"cache_seqlens and the new keys come to {longest}, but k_cache, with its block_table or page_table if it "
            f"has one, holds {capacity} for a sequence"
        )


def _refuse_shared_slots(cache: Cache, slots: Tensor) -> None:
    if is_readable(slots) and (slots := slots[slots >= 0]).unique().numel() < slots.numel():
        name = cache.table_name if cache.batch_index is None else "cache_batch_idx"
        raise ValueError(f"{name} sends two new tokens to one place in the cache; each must have its own")


def _pages(cache: Cache, q: Tensor, batch: int, is_packed: bool) -> Tensor | None:
    """A row for each sequence. Rows of a plain cache are picked as pages, one to a sequence, so that none is copied."""
    table, index = cache.table, cache.batch_index
    if table is not None:
        check_indices(cache.table_name, table, q, batch if index is None else None, rank=2)
    if table is None and index is None and (cache.k.shape[0] < batch if is_packed else cache.k.shape[0] != batch):
        raise ValueError(f"k_cache holds {cache.k.shape[0]} sequences; it must hold {batch}, as q does")
    if index is None:
        return torch.arange(batch, device=q.device)[:, None] if table is None and is_packed else table
    check_indices("cache_batch_idx", index, q, batch)
    last = (cache.k if table is None else table).shape[0] - 1
    check_range("cache_batch_idx", index, last, f"the last row of {'k_cache' if table is None else cache.table_name}")
    if table is None:
        return index[:, None]
    inside = index.clamp(0, last)  # on a GPU, a bad index gets no pages, and never another sequence's
    return table[inside].where((inside == index)[:, None], -1)


def _lengths(cache: Cache, q: Tensor, batch: int, capacity: int) -> tuple[Tensor, int | None]:
    """Also the one length of all sequences, if the host knows it."""
    if isinstance(cache.lengths, Tensor):
        check_indices("cache_seqlens", cache.lengths, q, batch)
        check_range("cache_seqlens", cache.lengths, capacity, f"what the cache holds, {capacity}")
        return cache.lengths, None
    length = capacity if cache.lengths is None else number("cache_seqlens", cache.lengths, int)
    if not 0 <= length <= capacity:
        raise ValueError(f"cache_seqlens is {length}; it must lie from 0 to what the cache holds, {capacity}")
    return torch.full((batch,), length, dtype=torch.int32, device=q.device), length


def update(
    cache: Cache,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary: Rotary,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
) -> tuple[Tensor, Options]:
    """Appends k and v. Returns q with RoPE applied, and the keywords with which it reads the cache."""
    if cache.k.ndim != 4:
        raise ValueError(f"k_cache has rank {cache.k.ndim}; it must have rank 4")
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k_new", cu_seqlens_new)):
        if offsets is not None:
            check_indices(name, offsets, q)
    q, batch = _typed(q, cache), q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    table = _pages(cache, q, batch, cu_seqlens_q is not None)
    capacity = cache.k.shape[1] * (1 if table is None else table.shape[1])
    if cache.lengths is None and (k is not None or v is not None):
        raise ValueError("k and v are given without cache_seqlens, which says where to append them")
    lengths, length = _lengths(cache, q, batch, capacity)
    has_tables = rotary.cos is not None or rotary.sin is not None

    if k is None or v is None:
        if k is not v or has_tables:
            raise ValueError("k or v is missing; each of them, and rotary_cos and rotary_sin, needs both")
        return q, {"kv_lengths": checked_lengths("cache_leftpad", cache.leftpad, q, lengths), "page_table": table}

    _check_new("k", k, cache.k)
    _check_new("v", v, cache.v)
    new_batch = k.shape[0] if cu_seqlens_new is None else cu_seqlens_new.shape[0] - 1
    if new_batch != batch:
        raise ValueError(f"k holds {new_batch} sequences; it must hold {batch}, as q does")
    grown = lengths + (k.shape[1] if cu_seqlens_new is None else cu_seqlens_new.diff())
    if length is not None and cu_seqlens_new is None:
        _refuse_overflow(length + k.shape[1], capacity)
    elif is_readable(grown) and batch:
        _refuse_overflow(int(grown.max()), capacity)
    grown = checked_lengths("cache_leftpad", cache.leftpad, q, grown)
    sequence, index = places(k, cu_seqlens_new)
    slots, rope = _slots(cache.k, table, sequence, lengths[sequence] + index), {}
    if cu_seqlens_new is not None:
        slots = slots.where(cu_seqlens_new[sequence] + index < cu_seqlens_new[-1], -1)
    if cache.table is not None or cache.batch_index is not None:
        _refuse_shared_slots(cache, slots)
    if has_tables:
        rope, starts = tables(rotary, q), lengths if rotary.starts is None else rotary.starts
        check_indices("rotary_seqlens", starts, q, batch)
        if length is not None and starts is lengths and cu_seqlens_q is cu_seqlens_new is None:
            tokens = max(k.shape[1], q.shape[1] if rotary.moves_queries else 1, 1)
            check_position("rotary_cos", rope["cos"], length + tokens - 1)
        rope["positions"] = checked_positions("rotary_cos", rope["cos"], starts[sequence] + index, cu_seqlens_new)
        sequence, index = places(q, cu_seqlens_q)
        at = starts[sequence] + index if rotary.moves_queries else starts[sequence]
        q = with_rope(q, rope | {"positions": checked_positions("rotary_cos", rope["cos"], at, cu_seqlens_q)})
    append(floating(k), floating(v), cache.k, cache.v, slots, **rope)
    return q, {"kv_lengths": grown, "page_table": table}
