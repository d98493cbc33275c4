"""Reads FlexAttention's BlockMask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from exattn import _native
from exattn._frameworks.pytorch.framework import FRAMEWORK
from exattn._masks import tiling


def _mark(states: Tensor, counts: Tensor, indices: Tensor, state: int) -> None:
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]  # the rest is undefined
    batch, head, row, _ = listed.nonzero(as_tuple=True)
    states[batch, head, row, indices[listed].long()] = state


class _Reads(TorchDispatchMode):
    """Notes which of some tensors an operator reads. and_masks takes only the device of one, through new_ones."""

    def __init__(self, watched: list[Tensor]) -> None:
        super().__init__()
        self.watched, self.read = watched, set[int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not (name.startswith("new_") or name.endswith("_like")):
            given = tree_leaves((args, kwargs))
            self.read |= {number for number, x in enumerate(self.watched) if any(x is y for y in given)}
        return func(*args, **kwargs or {})


def axes_read(mask_mod: tiling.Keeps, device: torch.device) -> set[int]:
    """A mask_mod cannot branch on its indices, so one call shows."""
    indices = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(4)]
    reads = _Reads(indices[:2])
    with reads:
        mask_mod(*indices)
    return reads.read


def tables_of(flex: BlockMask) -> list[Tensor]:
    """The counts and the indices of the partial blocks, and then those of the full ones if it lists them."""
    if not isinstance(flex, BlockMask):
        raise TypeError(f"block_mask must be FlexAttention's BlockMask, not {type(flex).__name__}")
    tables = [flex.kv_num_blocks, flex.kv_indices, flex.full_kv_num_blocks, flex.full_kv_indices]
    return [table for table in tables if table is not None]


def block_states(tables: Sequence[Tensor], block_size: tuple[int, int], lengths: tuple[int, int]) -> Tensor:
    indices = tiling.four_axes(tables[1], "block_mask.kv_indices")
    rows, columns = (-(-length // size) for length, size in zip(lengths, block_size, strict=True))
    states: Tensor = indices.new_zeros((*indices.shape[:3], max(columns, indices.shape[3])), dtype=torch.uint8)
    _mark(states, tables[0], indices, tiling.PARTIAL)
    if len(tables) > 2:
        _mark(states, tables[2], tiling.four_axes(tables[3], "block_mask.full_kv_indices"), tiling.FULL)
    return states[:, :, :rows, :columns]


def on_tiles(mask_mod: tiling.Keeps) -> tiling.Keeps:
    """A mask_mod is written for scalars: this maps it over keys, then rows, then tiles."""
    mapped = torch.vmap(torch.vmap(torch.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None)))
    return lambda batch, head, query, key: mapped(batch.flatten(), head.flatten(), query[:, :, 0], key[:, 0]).bool()


def in_partial_blocks(keeps: tiling.Keeps, states: Tensor, block_size: tuple[int, int]) -> tiling.Keeps:
    """In the other blocks, the tables decide."""

    def within(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        state = states[batch, head, query // block_size[0], key // block_size[1]]
        return torch.where(state == tiling.PARTIAL, keeps(batch, head, query, key), state == tiling.FULL)

    return within


def _size(name: str, given: int | None, own: int) -> int:
    if given is not None and own not in (1, tiling.count(given, name, 1)):
        raise ValueError(f"{name} is {given}; it must be {own}, as in block_mask, or be left out")
    return own if given is None else given


def from_flex(flex: BlockMask, batch: int | None, heads: int | None) -> tuple[tiling.Tiled, tiling.Axes]:
    """Also gives the axes of size 1 whose index mask_mod reads."""
    tables = tables_of(flex)
    lengths, block_size, device = flex.seq_lengths, flex.BLOCK_SIZE, flex.kv_indices.device
    own = tiling.four_axes(flex.kv_indices, "block_mask.kv_indices").shape[:2]
    sizes = _size("batch", batch, own[0]), _size("heads", heads, own[1])
    tiling.refuse_past_limits(*sizes, *lengths)
    states = block_states(tables, block_size, lengths).expand(*sizes, -1, -1)
    read, mask_mod = axes_read(flex.mask_mod, device) if all(lengths) else set(), on_tiles(flex.mask_mod)
    keeps = in_partial_blocks(mask_mod, states, block_size)

    def tiled(function: tiling.Keeps, table: Tensor) -> tiling.Tiled:
        return tiling.from_states(FRAMEWORK, device, FRAMEWORK.to_numpy(table), block_size, lengths, function)

    bound = tuple(axis for axis in read if sizes[axis] == 1)
    if any(own[axis] < sizes[axis] for axis in read):
        # Tables that only sum up mask_mod at index 0, as create_block_mask's do, say nothing of other indices.
        unknown = torch.full_like(states, tiling.PARTIAL)
        differences = tiled(lambda *indices: keeps(*indices) != mask_mod(*indices), unknown[: own[0], : own[1]])
        if (differences[2] == _native.TILE_EMPTY).all():
            return tiled(mask_mod, unknown), bound
    return tiled(keeps, states), bound
