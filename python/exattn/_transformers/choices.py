"""Layers whose indexer chooses keys, or blocks of keys, for each query."""

import copy
from typing import Any

import torch
from torch import Tensor


def _flags(indices: Tensor, count: int) -> Tensor:
    """An index out of range, such as -1, chooses nothing."""
    columns = indices.long().masked_fill((indices < 0) | (indices >= count), count)
    return columns.new_zeros(*columns.shape[:-1], count + 1, dtype=torch.bool).scatter_(-1, columns, True)[..., :count]


def narrow(options: dict[str, Any], indices: Tensor, block_size: int, heads: int, keys: int) -> None:
    """Masks what is not among `indices`: (batch, queries, choices), or (batch, groups of heads, queries, choices)."""
    flags = _flags(indices if indices.ndim == 4 else indices[:, None], -(-keys // block_size))
    if flags.shape[1] > 1:
        flags = flags.repeat_interleave(heads // flags.shape[1], 1)
    if block_size > 1:
        flags = flags.repeat_interleave(block_size, -1)[..., :keys]
    options["mask"] = flags & options["mask"] if "mask" in options else flags


def block_size_of(layer: Any, attention_mask: Tensor | None) -> int:
    size = getattr(getattr(layer, "indexer", None), "block_size", None)
    if size is None or attention_mask is None:
        raise NotImplementedError(
            "the model gives its attention block_indices, but not their size and a mask; "
            "switch it with attn_implementation='exattn' or set_attn_implementation, or use 'eager'"
        )
    return int(size)


def keep_padding(layer: torch.nn.Module) -> None:
    """An indexer of blocks tells of padding and causality only if it takes the attention for sdpa or eager."""
    indexer: Any = getattr(layer, "indexer", None)
    if hasattr(indexer, "block_size") and hasattr(indexer, "config"):
        indexer.config = copy.copy(indexer.config)
        indexer.config._attn_implementation_internal = "sdpa"
