"""Reads FlexAttention's BlockMask."""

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


def _axes_read(flex: BlockMask) -> set[int]:
    """A mask_mod cannot branch on its indices, so one call shows."""
    indices = [flex.kv_indices.new_zeros((), dtype=torch.int64) for _ in range(4)]
    reads = _Reads(indices[:2])
    with reads:
        flex.mask_mod(*indices)
    return reads.read


def _states(flex: BlockMask) -> Tensor:
    (queries, keys), (height, width) = flex.seq_lengths, flex.BLOCK_SIZE
    indices = tiling.four_axes(flex.kv_indices, "block_mask.kv_indices")
    rows, columns = -(-queries // height), -(-keys // width)
    states: Tensor = indices.new_zeros((*indices.shape[:3], max(columns, indices.shape[3])), dtype=torch.uint8)
    _mark(states, flex.kv_num_blocks, indices, tiling.PARTIAL)
    if flex.full_kv_num_blocks is not None:
        full = tiling.four_axes(flex.full_kv_indices, "block_mask.full_kv_indices")
        _mark(states, flex.full_kv_num_blocks, full, tiling.FULL)
    return states[:, :, :rows, :columns]


def _size(name: str, given: int | None, own: int) -> int:
    if given is not None and own not in (1, tiling.count(given, name, 1)):
        raise ValueError(f"{name} is {given}; it must be {own}, as in block_mask, or be left out")
    return own if given is None else given


def from_flex(flex: BlockMask, batch: int | None, heads: int | None) -> tuple[tiling.Tiled, tiling.Axes]:
    """Also gives the axes of size 1 whose index mask_mod reads."""
    if not isinstance(flex, BlockMask):
        raise TypeError(f"block_mask must be FlexAttention's BlockMask, not {type(flex).__name__}")
    lengths, (height, width), device = flex.seq_lengths, flex.BLOCK_SIZE, flex.kv_indices.device
    own = tiling.four_axes(flex.kv_indices, "block_mask.kv_indices").shape[:2]
    sizes = _size("batch", batch, own[0]), _size("heads", heads, own[1])
    tiling.refuse_past_limits(*sizes, *lengths)
    states, read = _states(flex).expand(*sizes, -1, -1), _axes_read(flex) if all(lengths) else set()

    # A mask_mod is written for scalars: map it over keys, then rows, then tiles.
    mapped = torch.vmap(torch.vmap(torch.vmap(flex.mask_mod, (None, None, None, 0)), (None, None, 0, None)))

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        kept: Tensor = mapped(batch.flatten(), head.flatten(), query[:, :, 0], key[:, 0])
        return kept.bool()

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        state = states[batch, head, query // height, key // width]
        return torch.where(state == tiling.PARTIAL, mask_mod(batch, head, query, key), state == tiling.FULL)

    def tiled(function: tiling.Keeps, table: Tensor) -> tiling.Tiled:
        return tiling.from_states(FRAMEWORK, device, FRAMEWORK.to_numpy(table), (height, width), lengths, function)

    bound = tuple(axis for axis in read if sizes[axis] == 1)
    if any(own[axis] < sizes[axis] for axis in read):
        # Tables that only sum up mask_mod at index 0, as create_block_mask's do, say nothing of other indices.
        unknown = torch.full_like(states, tiling.PARTIAL)
        differences = tiled(lambda *indices: keeps(*indices) != mask_mod(*indices), unknown[: own[0], : own[1]])
        if (differences[2] == _native.TILE_EMPTY).all():
            return tiled(mask_mod, unknown), bound
    return tiled(keeps, states), bound
