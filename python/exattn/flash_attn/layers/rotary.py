"""FlashAttention's rotary embedding, in PyTorch's own operators."""

import torch
from torch import Tensor

from exattn._flash.checks import is_readable
from exattn._flash.options import places
from exattn._flash.rotary import check_position, checked_positions, with_rope

__all__ = ["apply_rotary_emb"]


def _rows(x: Tensor, cos: Tensor, starts: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    sequence, index = places(x, cu_seqlens)
    if not isinstance(starts, Tensor) and cu_seqlens is None:
        for position in (starts, starts + x.shape[1] - 1) if x.shape[1] else ():
            check_position("cos", cos, position)
        return index + starts
    rows = checked_positions(
        "cos", cos, index + (starts[sequence] if isinstance(starts, Tensor) else starts), cu_seqlens
    )
    if is_readable(rows):
        return rows
    # A bad index would end the GPU's context. RoPE on zeros, by the same rows, has exattn's kernel report it.
    table = x.new_zeros((cos.shape[0], 1), dtype=torch.float32)
    with_rope(table.new_zeros(*rows.shape, 1, 2), {"cos": table, "sin": table, "positions": rows})
    return rows.clamp(0, cos.shape[0] - 1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first columns of x, two for each column of the tables, by each token's row in them."""
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cos has {pairs} columns; it must have at most half of the {x.shape[-1]} that x has")
    if sin.shape != cos.shape:
        raise ValueError(f"sin has shape {tuple(sin.shape)}; it must have that of cos, {tuple(cos.shape)}")
    position = _rows(x, cos, seqlen_offsets, cu_seqlens)
    wide = torch.promote_types(x.dtype, torch.float32)
    cosine, sine = (table[position].unsqueeze(-2).to(wide) for table in (cos, sin))
    left, right = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    a, b = x[..., left].to(wide, copy=True), x[..., right].to(wide, copy=True)
    result = x if inplace else x.clone()
    result[..., left] = a * cosine - b * sine
    result[..., right] = a * sine + b * cosine
    return result
