"""The rotary embedding (RoPE) of flash_attn_with_kvcache."""

from typing import NamedTuple

import torch
from torch import Tensor

from exattn._encoding import append
from exattn._flash.checks import is_readable
from exattn._flash.options import Options

_TABLE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn)


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None  # default: the lengths of the cache
    moves_queries: bool  # or else all queries of a sequence stand at its start


def floating(x: Tensor) -> Tensor:
    return x.bfloat16() if x.itemsize == 1 else x


def tables(rotary: Rotary, q: Tensor) -> Options:
    """As keywords of `append`."""
    if rotary.cos is None or rotary.sin is None:
        raise ValueError("only one of rotary_cos and rotary_sin is given; give both")
    for name, table in (("rotary_cos", rotary.cos), ("rotary_sin", rotary.sin)):
        if table.dtype not in _TABLE_TYPES:
            raise TypeError(f"{name} has type {table.dtype}; it must be float32, float16, bfloat16 or float8_e4m3fn")
        if table.ndim != 2 or table.shape != rotary.cos.shape or 2 * table.shape[1] > q.shape[-1]:
            raise ValueError(
                f"{name} has shape {tuple(table.shape)}; both tables must have one shape, (positions, pairs), with at "
                f"most {q.shape[-1] // 2} pairs"
            )
    return {"cos": floating(rotary.cos), "sin": floating(rotary.sin), "interleaved": rotary.interleaved}


def check_position(name: str, table: Tensor, position: int) -> None:
    if not 0 <= position < table.shape[0]:
        raise ValueError(f"{name} has {table.shape[0]} rows; it must have one for a token at position {position}")


def checked_positions(name: str, table: Tensor, positions: Tensor, offsets: Tensor | None) -> Tensor:
    """Each token's row of the table. A packed token that belongs to no sequence gets row 0."""
    if offsets is not None:
        positions = positions.where(torch.arange(positions.shape[0], device=positions.device) < offsets[-1], 0)
    if is_readable(positions) and positions.numel():
        for extreme in positions.aminmax():
            check_position(name, table, int(extreme))
    return positions


def with_rope(x: Tensor, rope: Options) -> Tensor:
    """Appended to an empty cache of its own shape, which takes one kernel."""
    result = x.new_empty(x.shape)
    slots = torch.arange(x.shape[:-2].numel(), device=x.device).view(x.shape[:-2])
    append(floating(x), None, result if x.ndim == 4 else result[None], None, slots, **rope)
    return result
