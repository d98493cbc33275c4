"""Reads FlexAttention's BlockMask."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from exattn import _tiling
from exattn._torch import FRAMEWORK


def _mark(states: Tensor, counts: Tensor, indices: Tensor, state: int) -> None:
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]  # the rest is undefined
    batch, head, row, _ = listed.nonzero(as_tuple=True)
    states[batch, head, row, indices[listed].long()] = state


def from_flex(flex: BlockMask, batch: int | None, heads: int | None) -> _tiling.Tiled:
    if not isinstance(flex, BlockMask):
        raise TypeError(f"block_mask must be FlexAttention's BlockMask, not {type(flex).__name__}")
    (queries, keys), (height, width), device = flex.seq_lengths, flex.BLOCK_SIZE, flex.kv_indices.device
    indices = _tiling.four_axes(flex.kv_indices, "block_mask.kv_indices")
    _tiling.refuse_past_limits(batch or indices.shape[0], heads or indices.shape[1], queries, keys)
    rows, columns = -(-queries // height), -(-keys // width)
    states = indices.new_zeros((*indices.shape[:3], max(columns, indices.shape[3])), dtype=torch.uint8)
    _mark(states, flex.kv_num_blocks, indices, _tiling.PARTIAL)
    if flex.full_kv_num_blocks is not None:
        full = _tiling.four_axes(flex.full_kv_indices, "block_mask.full_kv_indices")
        _mark(states, flex.full_kv_num_blocks, full, _tiling.FULL)
    states = states[:, :, :rows, :columns].expand(batch or -1, heads or -1, -1, -1)

    # A mask_mod is written for scalars: map it over keys, then rows, then tiles.
    mask_mod = torch.vmap(torch.vmap(torch.vmap(flex.mask_mod, (None, None, None, 0)), (None, None, 0, None)))

    def keeps(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        state = states[batch, head, query // height, key // width]
        kept: Tensor = mask_mod(batch.flatten(), head.flatten(), query[:, :, 0], key[:, 0])
        return torch.where(state == _tiling.PARTIAL, kept.bool(), state == _tiling.FULL)

    table = FRAMEWORK.to_numpy(states)
    return _tiling.from_states(FRAMEWORK, device, table, (height, width), (queries, keys), keeps)
