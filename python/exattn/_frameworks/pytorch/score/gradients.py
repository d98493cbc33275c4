"""Where torch's own gradients would not do for a table."""

from collections.abc import Callable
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


def _mapped_sum_rows(info: Any, axes: Any, rows: Tensor, places: Tensor, count: int) -> tuple[Tensor, int]:
    size = info.batch_size
    rows, places = (
        x.expand(size, *x.shape) if n is None else x.movedim(n, 0) for x, n in zip((rows, places), axes, strict=False)
    )
    places = places + count * torch.arange(size, device=places.device)[:, None]
    return torch.ops.exattn._sum_rows(rows.flatten(0, 1), places.flatten(), size * count).unflatten(0, (size, count)), 0


_LIBRARY.impl("_sum_rows", _sum_rows, "CompositeExplicitAutograd")
torch.library.register_vmap("exattn::_sum_rows", _mapped_sum_rows, lib=_LIBRARY)
torch.library.register_fake(
    "exattn::_sum_rows", lambda rows, places, count: rows.new_empty((count, rows.shape[1])), lib=_LIBRARY
)


class _Gather(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, dtype: torch.dtype, *places: Tensor) -> Tensor:
        return source[places].to(dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        places = ctx.saved_tensors
        flat, count = places[0], ctx.shape[0]
        for place, size in zip(places[1:], ctx.shape[1:], strict=False):
            flat, count = torch.add(place, flat, alpha=size), count * size
        sums = torch.ops.exattn._sum_rows(gradient.reshape(flat.numel(), -1), flat.reshape(-1), count)
        return sums.view(ctx.shape), None, *[None] * len(places)


def _is_trained(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def gather(dtype: torch.dtype, source: Tensor, *places: Tensor) -> Tensor:
    """source[places], with the same bits in its gradient. torch's adds atomically on a CPU, and when compiled."""
    found: Tensor = _Gather.apply(source, dtype, *places) if _is_trained(source) else source[places].to(dtype)
    return found


class _Marked(torch.autograd.Function):
    """Passes a result on. Its marks get a gradient that is not 0 where the result's is not."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *marks: Tensor) -> Tensor:
        return result.view_as(result)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.count = len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return (gradient,) * int(1 + ctx.count)


class _Gated(torch.autograd.Function):
    """Passes an operand on, and a mark. The operand gets no gradient where the mark gets none."""

    generate_vmap_rule = True

    @staticmethod
    def forward(operand: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return operand.view_as(operand), torch.empty_like(operand, dtype=dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, marked: Tensor) -> tuple[Tensor, None]:
        return gradient.masked_fill(marked == 0, 0), None


def sparing_unread(dtype: torch.dtype, function: Callable[..., Tensor], *operands: Any) -> Tensor:
    """An elementwise function, whose slope may be NaN or infinite at entries that no score reads."""
    if not any(map(_is_trained, operands)):
        return function(*operands)
    shape = torch.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    gated: list[tuple[Any, ...]] = [_Gated.apply(x.expand(shape), dtype) if _is_trained(x) else (x,) for x in operands]
    result: Tensor = _Marked.apply(function(*(x[0] for x in gated)), *(x[1] for x in gated if len(x) > 1))
    return result
