"""FlashAttention-2's S_dmask, which tests read to learn which weights were dropped."""

import torch
from torch import Tensor

from exattn._flash.options import Options, places
from exattn._interface import attention

_ROUNDING = 128


@torch.no_grad()
def signed_weights(q: Tensor, k: Tensor, queries: int, keys: int, options: Options) -> Tensor:
    """(batch, heads, queries, keys), rounded up: a weight over the largest of its row, negative if it was dropped."""
    offsets = options.get("cu_seqlens")
    height, width = (max(-(-length // _ROUNDING), 1) * _ROUNDING for length in (queries, keys))
    position = places(k, options.get("cu_seqlens_k"))[1][:, None, None]
    others = {name: option for name, option in options.items() if name != "dropout"}

    def weights(dropout: float) -> Tensor:
        """Values that are columns of the identity matrix make the output a slice of the weights."""
        found = q.new_empty((*q.shape[:-1], width), dtype=torch.float32)
        for first in range(0, width, _ROUNDING):
            identity = (position == torch.arange(first, first + _ROUNDING, device=q.device)).to(q.dtype)
            v, out = identity.expand(*k.shape[:-1], -1), found[..., first : first + _ROUNDING]
            attention(q, k, v, out=out, dropout=dropout, **others)
        return found

    signed = weights(0.0)
    signed /= signed.amax(-1, keepdim=True).clamp(min=torch.finfo().tiny)
    signed = signed.to(q.dtype)
    signed = signed.where(weights(options["dropout"]) != 0, -signed)
    batch = q.shape[0] if offsets is None else offsets.shape[0] - 1
    table = q.new_zeros(batch, height + 1, q.shape[-2], width)  # the last row takes the tokens of no sequence
    sequence, index = places(q, offsets)
    table[sequence, index.clamp(-1, height)] = signed
    return table[:, :height].transpose(1, 2)
