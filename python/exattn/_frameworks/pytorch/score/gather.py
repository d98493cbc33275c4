"""Indexing whose gradient has the same bits on every run. torch's own adds atomically on a CPU, and when compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("exattn", "FRAGMENT")
_LIBRARY.define("_sum_rows(Tensor rows, Tensor places, SymInt count) -> Tensor")


def _sum_rows(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """Adds each row to the row of the result that its place names."""
    sums = rows.new_zeros((count, rows.shape[1]), dtype=torch.promote_types(rows.dtype, torch.float32))
    if rows.is_cuda:
        return sums.index_put_((places,), rows.to(sums.dtype), accumulate=True).to(rows.dtype)  # this one sorts
    flat = (places[:, None] * rows.shape[1] + torch.arange(rows.shape[1], device=rows.device)).view(-1)
    return sums.view(-1).index_add_(0, flat, rows.to(sums.dtype).reshape(-1)).view_as(sums).to(rows.dtype)  # serial


_LIBRARY.impl("_sum_rows", _sum_rows, "CompositeExplicitAutograd")
torch.library.register_fake(
    "exattn::_sum_rows", lambda rows, places, count: rows.new_empty((count, rows.shape[1])), lib=_LIBRARY
)


class _Gather(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, *places: Tensor) -> Tensor:
        return source[places]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        places = ctx.saved_tensors
        flat, count = places[0], ctx.shape[0]
        for place, size in zip(places[1:], ctx.shape[1:], strict=False):
            flat, count = torch.add(place, flat, alpha=size), count * size
        sums = torch.ops.exattn._sum_rows(gradient.reshape(flat.numel(), -1), flat.reshape(-1), count)
        return sums.view(ctx.shape), *[None] * len(places)


def gather(source: Tensor, places: Sequence[Tensor]) -> Tensor:
    """source[places], for places that lie within it."""
    if source.requires_grad and torch.is_grad_enabled():
        found: Tensor = _Gather.apply(source, *places)
        return found
    return source[tuple(places)]
