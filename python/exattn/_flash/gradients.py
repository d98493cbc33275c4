"""The originals' private backward passes, which libraries for context parallelism call."""

import torch
from torch import Tensor

from exattn._flash.options import Options, places
from exattn._interface import backward


def fill_gradients(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, buffers: Options, options: Options
) -> None:
    # A ring starts its sums from dq.float(). That copies 16 bits, but is the very buffer in float32.
    if q.dtype == torch.float32:
        raise TypeError(
            "q has type torch.float32; it must be float16 or bfloat16, as in the original, whose callers rely on that. "
            "exattn.backward and exattn.distributed take float32"
        )
    backward(d_out, q, k, v, out, lse.nan_to_num(torch.nan, -torch.inf, -torch.inf), **buffers, **options)


@torch.no_grad()
def softmax_d(d_out: Tensor, out: Tensor, offsets: Tensor | None, tile: int, aligned: bool) -> Tensor:
    """Each row's sum of d_out * out in float32, with the originals' padding.

    Sequence n of a packed call starts n tiles late and, if `aligned`, at the start of that tile.
    """
    sums = torch.addcmul(out.new_zeros(1, dtype=torch.float32), d_out, out).sum(-1).mT  # float32 without a copy
    if offsets is None:
        return torch.nn.functional.pad(sums, (0, -sums.shape[-1] % tile)).contiguous()
    sequence, index = places(out, offsets)
    starts, width = offsets[sequence] + sequence * tile, out.shape[0] + (offsets.shape[0] - 1) * tile
    if aligned:
        starts, width = starts - starts % tile, width + -width % tile
    padded = sums.new_zeros(sums.shape[0], width)
    padded[:, starts + index] = sums
    return padded
