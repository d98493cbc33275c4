"""Turns SGLang's description of a batch into what all layers of that step share. It does not import SGLang.

Nothing here waits for the device, so a graph can record it and then follows SGLang's own buffers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Places(NamedTuple):
    """Where a step's tokens lie in one pool."""

    page_table: Tensor
    slots: Tensor


class Step(NamedTuple):
    kv_lengths: Tensor
    cu_seqlens: Tensor | None  # None in decoding
    full: Places
    windowed: Places | None  # if windowed layers have a pool of their own


def _places(first_slots: Tensor, new_slots: Tensor, page_size: int) -> Places:
    # SGLang sends all padding to slot 0, but append takes no slot twice.
    return Places(first_slots // page_size if page_size > 1 else first_slots, new_slots.where(new_slots > 0, -1))


def make_step(
    batch: Any,
    req_to_token: Tensor,
    page_size: int,
    *,
    decodes: bool,
    longest: int | None = None,
    to_windowed: Callable[[Tensor], Tensor] | None = None,
) -> Step:
    """`longest` bounds the lengths, and must be None in a graph. `to_windowed` maps slots to the windowed pool's."""
    first_slots = req_to_token[:, :longest:page_size].index_select(0, batch.req_pool_indices)
    full, windowed = _places(first_slots, batch.out_cache_loc, page_size), None
    if to_windowed is not None:
        windowed = _places(to_windowed(first_slots), to_windowed(batch.out_cache_loc), page_size)
    cu_seqlens = None if decodes else torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
    return Step(batch.seq_lens, cu_seqlens, full, windowed)
