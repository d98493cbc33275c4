"""FlexAttention's BlockMask as exattn's keywords."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import flex_attention

from exattn._block_mask import BlockMask
from exattn._flex_attention.conversion import Request, converted
from exattn._frameworks.pytorch.score.compiler import constant_to_the_compiler, hidden_from_the_compiler
from exattn._frameworks.pytorch.score.reading import Record
from exattn._frameworks.pytorch.score.recording import Recording
from exattn._masks import flex, tiling

_ONE_BLOCK = 1 << 30  # the block size of PyTorch's mask for all lengths
_RECORDS: list[Record] = []  # compiled code names them by number
_KEYS_OF_VMAP = ("FuncTorchBatched", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode")


@constant_to_the_compiler
def _number_of(record: Record) -> int:
    if getattr(torch.compiler, "_is_exporting_flag", False):
        raise NotImplementedError("block_mask cannot be exported; give exattn.attention an exattn.BlockMask")
    if record not in _RECORDS:
        _RECORDS.append(record)
    return _RECORDS.index(record)


def _request(record: Record, sizes: Sequence[int]) -> Request:
    batch, heads, queries, keys, height, width = sizes
    return Request(record, batch, heads, (queries, keys), (height, width))


# Not in torch.ops.exattn, whose operators all exist as soon as one does.
@torch.library.custom_op("exattn_flex::tiles", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _flex_tiles(number: int, sizes: list[int], tables: list[Tensor], tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Converts when the compiled code runs. That code may reuse what it gets, so it gets copies."""
    with contextlib.ExitStack() as stack:
        for name in _KEYS_OF_VMAP:  # a dispatch mode that passes this call on has turned them off
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(DispatchKey, name), False))
        tiles, bits = converted(_request(_RECORDS[number], sizes), tables).tiles_and_bits(tensors)
    return tiles.clone(memory_format=torch.contiguous_format), bits.clone()


@_flex_tiles.register_fake
def _(number: int, sizes: list[int], tables: list[Tensor], tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    tiles = tables[0].new_empty(_request(_RECORDS[number], sizes).tile_counts(tables), dtype=torch.int32)
    return tiles, tiles.new_empty((torch.library.get_ctx().new_dynamic_size(), *tiling.BITS_SHAPE))


@hidden_from_the_compiler
def _eager_options(request: Request, tables: list[Tensor], tensors: list[Tensor]) -> dict[str, Any]:
    conversion = converted(request, tables)
    return conversion.band or {"mask": BlockMask(*request.lengths, *conversion.tiles_and_bits(tensors))}


def mask_options(block_mask: flex_attention.BlockMask, query: Tensor, key: Tensor) -> dict[str, Any]:
    tables, (batch, heads, queries, _), keys = flex.tables_of(block_mask), query.shape, key.shape[2]
    (height, width), (rows, columns) = block_mask.BLOCK_SIZE, block_mask.seq_lengths
    if (height != _ONE_BLOCK or width != _ONE_BLOCK) and (rows != queries or columns != keys):
        raise ValueError(f"block_mask has shape {block_mask.shape}, but there are {queries} queries and {keys} keys")
    if tables[0].device != query.device:
        raise ValueError(f"block_mask is on device {tables[0].device}, but must be on {query.device}, like query")
    if batch == 0 or heads == 0 or queries == 0 or keys == 0 or query.is_meta:
        return {}
    recording, sizes = Recording(query.device), [batch, heads, queries, keys, height, width]
    record = recording.run_mask(block_mask.mask_mod)
    if is_dynamo_compiling() or (_len_torch_dispatch_stack() and type(query) is not Tensor):
        tensors = [x.detach() for x in recording.tensors]
        return {"mask": BlockMask(queries, keys, *_flex_tiles(_number_of(record), sizes, tables, tensors))}
    return _eager_options(_request(record, sizes), tables, recording.tensors)
