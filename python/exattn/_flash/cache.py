"""The cache arguments of flash_attn_with_kvcache."""

from typing import NamedTuple

import torch
from torch import Tensor

from exattn._encoding import append
from exattn._flash.checks import check_indices, check_range, number
from exattn._flash.options import Options, places


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None  # default: the lengths of the cache
    moves_queries: bool  # or else all queries of a sequence stand at its start


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: int | Tensor | None
    batch_index: Tensor | None
    leftpad: Tensor | None
    table: Tensor | None
    table_name: str


def _floating(x: Tensor) -> Tensor:
    return x.bfloat16() if x.itemsize == 1 else x


def _turning(rotary: Rotary, positions: Tensor) -> Options:
    if rotary.cos is None or rotary.sin is None:
        raise ValueError("only one of rotary_cos and rotary_sin is given; give both")
    tables = {"cos": _floating(rotary.cos), "sin": _floating(rotary.sin)}
    return tables | {"positions": positions, "interleaved": rotary.interleaved}


def _turned(q: Tensor, turning: Options) -> Tensor:
    """Appended to an empty cache of its own shape, which takes one kernel."""
    turned = q.new_empty(q.shape)
    slots = torch.arange(q.shape[:-2].numel(), device=q.device).view(q.shape[:-2])
    append(_floating(q), None, turned if q.ndim == 4 else turned[None], None, slots, **turning)
    return turned


def _slots(k_cache: Tensor, table: Tensor | None, sequence: Tensor, position: Tensor) -> Tensor:
    """A token for which its sequence has no room gets a slot outside the cache, and never another sequence's."""
    pages, page_size = k_cache.shape[:2]
    columns = 1 if table is None else table.shape[1]
    page = sequence if table is None else table[sequence, (position // page_size).clamp(0, columns - 1)].long()
    fits = (position >= 0) & (position < columns * page_size)
    return torch.where(fits, page * page_size + position % page_size, pages * page_size)


def _refuse_overflow(lengths: Tensor, capacity: int) -> None:
    """Only on the CPU, where looking does not mean waiting."""
    if lengths.is_cpu and not torch.compiler.is_compiling() and lengths.numel() and lengths.max() > capacity:
        raise ValueError(
            f"cache_seqlens and the new keys come to {int(lengths.max())}, but k_cache, with its block_table or "
            f"page_table if it has one, holds {capacity} for a sequence"
        )


def _pages(cache: Cache, q: Tensor, batch: int, is_packed: bool) -> Tensor | None:
    """A row for each sequence. Rows of a plain cache are picked as pages, one to a sequence, so that none is copied."""
    table, index = cache.table, cache.batch_index
    if table is not None:
        check_indices(cache.table_name, table, q, batch if index is None else None, rank=2)
    if index is None:
        return torch.arange(batch, device=q.device)[:, None] if table is None and is_packed else table
    check_indices("cache_batch_idx", index, q, batch)
    last = (cache.k if table is None else table).shape[0] - 1
    check_range("cache_batch_idx", index, last, f"the last row of {'k_cache' if table is None else cache.table_name}")
    if table is None:
        return index[:, None]
    inside = index.clamp(0, last)  # on a GPU, a bad index gets no pages, and never another sequence's
    return table[inside].where((inside == index)[:, None], -1)


def _check_leftpad(leftpad: Tensor | None, q: Tensor, lengths: Tensor) -> None:
    if leftpad is not None:
        check_indices("cache_leftpad", leftpad, q, lengths.shape[0])
        check_range("cache_leftpad", leftpad, lengths, "the length of its sequence")


def update(
    cache: Cache,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary: Rotary,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
) -> tuple[Tensor, Options]:
    """Appends k and v. Returns q with its rotary embedding, and the keywords with which it reads the cache."""
    if cache.k.ndim != 4:
        raise ValueError(f"k_cache has rank {cache.k.ndim}; it must have rank 4")
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k_new", cu_seqlens_new)):
        if offsets is not None:
            check_indices(name, offsets, q)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    table, lengths = _pages(cache, q, batch, cu_seqlens_q is not None), cache.lengths
    capacity = cache.k.shape[1] * (1 if table is None else table.shape[1])
    if lengths is None and (k is not None or v is not None):
        raise ValueError("k and v are given without cache_seqlens, which says where to append them")
    if not isinstance(lengths, Tensor):
        length = capacity if lengths is None else number("cache_seqlens", lengths, int)
        if not 0 <= length < 2**30:
            raise ValueError(f"cache_seqlens is {length}; it must lie in [0, 2^30)")
        lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    check_indices("cache_seqlens", lengths, q, batch)
    turns = rotary.cos is not None or rotary.sin is not None

    if k is None or v is None:
        if k is not v or turns:
            raise ValueError("k or v is missing; each of them, and rotary_cos and rotary_sin, needs both")
        _refuse_overflow(lengths, capacity)
        check_range("cache_seqlens", lengths, capacity, "what the cache holds")
        _check_leftpad(cache.leftpad, q, lengths)
        return q, {"kv_lengths": lengths, "page_table": table}

    new_batch = k.shape[0] if cu_seqlens_new is None else cu_seqlens_new.shape[0] - 1
    if new_batch != batch:
        raise ValueError(f"k holds {new_batch} sequences; it must hold {batch}, as q does")
    grown = lengths + (k.shape[1] if cu_seqlens_new is None else cu_seqlens_new.diff())
    _refuse_overflow(grown, capacity)
    check_range("cache_seqlens", lengths, capacity, "what the cache holds")
    _check_leftpad(cache.leftpad, q, grown)
    sequence, index = places(k, cu_seqlens_new)
    slots, turning = _slots(cache.k, table, sequence, lengths[sequence] + index), {}
    if cu_seqlens_new is not None:
        slots = slots.where(cu_seqlens_new[sequence] + index < cu_seqlens_new[-1], -1)
    if turns:
        starts = lengths if rotary.starts is None else rotary.starts
        check_indices("rotary_seqlens", starts, q, batch)
        turning = _turning(rotary, starts[sequence] + index)
        sequence, index = places(q, cu_seqlens_q)
        q = _turned(q, turning | {"positions": starts[sequence] + index if rotary.moves_queries else starts[sequence]})
    append(_floating(k), _floating(v), cache.k, cache.v, slots, **turning)
    return q, {"kv_lengths": grown, "page_table": table}
