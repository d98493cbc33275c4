"""FlexAttention's BlockMask as exattn's keywords."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import flex_attention

from exattn._block_mask import BlockMask
from exattn._flex_attention.conversion import Request, converted
from exattn._frameworks.pytorch.score.reading import constant_to_the_compiler
from exattn._frameworks.pytorch.score.recording import Recording
from exattn._masks import flex, tiling

_ONE_BLOCK = 1 << 30  # the block size of PyTorch's mask for all lengths
_REQUESTS: list[Request] = []  # compiled code names them by number


@constant_to_the_compiler
def _number_of(*fields: Any) -> int:
    if getattr(torch.compiler, "_is_exporting_flag", False):
        raise NotImplementedError("block_mask cannot be exported; give exattn.attention an exattn.BlockMask")
    request = Request(*fields)
    if request not in _REQUESTS:
        _REQUESTS.append(request)
    return _REQUESTS.index(request)


@torch.library.custom_op("exattn::_flex_tiles", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _flex_tiles(number: int, tables: list[Tensor], tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Converts when the compiled code runs. That code may reuse what it gets, so it gets copies."""
    request = _REQUESTS[number]
    tiles, bits = converted(request, tables).tiles_and_bits(tensors)
    return tiles.expand(request.tile_counts(tables)).clone(memory_format=torch.contiguous_format), bits.clone()


@_flex_tiles.register_fake
def _(number: int, tables: list[Tensor], tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    mixed, shape = torch.library.get_ctx().new_dynamic_size(), _REQUESTS[number].tile_counts(tables)
    return tables[0].new_empty(shape, dtype=torch.int32), tables[0].new_empty(
        (mixed, *tiling.BITS_SHAPE), dtype=torch.int32
    )


def mask_options(block_mask: flex_attention.BlockMask, query: Tensor, key: Tensor) -> dict[str, Any]:
    tables, index = flex.tables_of(block_mask), operator.index
    batch, heads, queries, keys = (
        index(query.shape[0]),
        index(query.shape[1]),
        index(query.shape[2]),
        index(key.shape[2]),
    )
    block_size = index(block_mask.BLOCK_SIZE[0]), index(block_mask.BLOCK_SIZE[1])
    if block_size != (_ONE_BLOCK, _ONE_BLOCK) and tuple(block_mask.seq_lengths) != (queries, keys):
        raise ValueError(f"block_mask has shape {block_mask.shape}, but there are {queries} queries and {keys} keys")
    if tables[0].device != query.device:
        raise ValueError(f"block_mask is on device {tables[0].device}, but must be on {query.device}, like query")
    if 0 in (batch, heads, queries, keys) or query.is_meta:
        return {}
    recording = Recording(query.device)
    fields = recording.run(block_mask.mask_mod, takes_score=False), batch, heads, (queries, keys), block_size
    if is_dynamo_compiling() or (_len_torch_dispatch_stack() and type(query) is not Tensor):
        tensors = [x.detach() for x in recording.tensors]
        return {"mask": BlockMask(queries, keys, *_flex_tiles(_number_of(*fields), tables, tensors))}
    conversion = converted(Request(*fields), tables)
    return conversion.band or {"mask": BlockMask(queries, keys, *conversion.tiles_and_bits(recording.tensors))}
