"""The operators' derivatives.

torch.func.grad refuses what torch.library.register_autograd makes. These act on one level of it, as PyTorch's own do.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from exattn import _operators
from exattn._frameworks.base import Problem, refuse_gradients
from exattn._frameworks.pytorch import rest
from exattn._frameworks.pytorch.schemas import BACKWARD, as_arguments, as_problem, ops
from exattn._frameworks.pytorch.seeds import keep_seed
from exattn._options import OPTIONS


def refuse_serving_gradients(problem: Problem) -> None:
    """What the backward pass would refuse is refused at the forward call, where the traceback helps."""
    widths = [getattr(getattr(problem[name], "dtype", None), "itemsize", 0) for name in "qkv"]
    if "page_table" in problem:
        obstacle = "page_table is given, and a paged cache"
    elif 1 in widths:
        obstacle = f"{'qkv'[widths.index(1)]} has 8 bits, and such an input"
    elif widths[0] == 4 and 2 in widths:
        obstacle = f"{'qkv'[widths.index(2)]} has 16 bits under float32 queries, and such a cache"
    else:
        return
    refuse_gradients(problem, obstacle)


def refuse_trained_slopes(problem: Problem) -> None:
    if getattr(problem.get("alibi"), "requires_grad", False):
        raise NotImplementedError("alibi requires grad, but slopes have no gradient; detach them, or use a bias")


def refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("exattn has no second derivative")


def refuse_tangents(values: Iterable[object]) -> None:
    """A kernel that never looks at a tangent would make it zero."""
    if forward_ad._current_level < 0:
        return
    if any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values):
        raise NotImplementedError("exattn has no forward-mode derivative")


def is_batched(*gradients: object) -> bool:
    """is_grads_batched=True maps with a vmap older than torch.func's, which shows only in the gradients themselves."""
    return any(isinstance(x, Tensor) and is_legacy_batchedtensor(x) for x in gradients)


def save(ctx: Any, problem: Problem) -> None:
    """Masks and lengths are saved too, so that autograd notices if they change before the backward pass."""
    ctx.names = [name for name, value in problem.items() if isinstance(value, Tensor)]
    ctx.scalars = {name: value for name, value in problem.items() if not isinstance(value, Tensor)}
    ctx.save_for_backward(*(problem[name] for name in ctx.names))
    ctx.set_materialize_grads(False)
    if "device_seed" in problem:  # checkpointing drops what is saved, and may draw another
        ctx.scalars["device_seed"] = problem["device_seed"]


def _incoming(d_out: Tensor | None, d_lse: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor | None]:
    """Autograd gives None for a result that the loss does not use."""
    return (
        out.new_zeros(()).expand(out.shape) if d_out is None else d_out.resolve_neg(),
        None if d_lse is None else d_lse.resolve_neg(),
    )


def trained_inputs(ctx: Any) -> list[str]:
    return [name for name, needed in zip(_operators.GRADIENT_OF, ctx.needs_input_grad, strict=False) if needed]


def restore(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Problem, list[str]]:
    """The problem of the backward pass, and the inputs that need a gradient."""
    problem = dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.scalars)
    problem["d_out"], d_lse = _incoming(d_out, d_lse, problem["out"])
    if d_lse is not None:
        problem["d_lse"] = d_lse
    return problem, trained_inputs(ctx)


def dispatch_backward(problem: Problem, wanted: Sequence[str]) -> tuple[Tensor | None, ...]:
    """Gives what _operators.backward gives."""
    needs = {"needs_d_bias": "bias" in wanted, "needs_d_sinks": "sinks" in wanted}
    dq, dk, dv, d_bias, d_sinks = ops.attention_backward.default(*as_arguments(problem | needs, BACKWARD))
    return dq, dk, dv, d_bias if "bias" in wanted else None, d_sinks if "sinks" in wanted else None


def _below(operator: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def _apply(function: Any, *arguments: Any) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def _is_recorded(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


# Each `forward` enables gradients again, for the outer levels of torch.func.
class _Attention(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        problem = as_problem(arguments)
        refuse_trained_slopes(problem)
        if "device_seed" in problem:
            keep_seed(problem["device_seed"])
        ctx.serves_inner_level = "rest_type" in problem
        if _operators.needs_rest(problem, trained_inputs(ctx)):
            problem.setdefault("rest_type", rest.word_type())
        with torch.enable_grad():
            out, lse = _below(ops.attention.default, *as_arguments(problem))
            if problem.pop("rest_type", None) is not None:
                problem["out_rest"], lse = lse, rest.lse_in(lse).contiguous()
        problem.pop("float32_results", None)
        save(ctx, problem | {"out": out, "lse": lse})
        return out, problem["out_rest"] if ctx.serves_inner_level else lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.serves_inner_level and d_lse is not None:
            d_lse = d_lse[..., 0]
        gradients = dispatch_backward(*restore(ctx, d_out, d_lse))
        return (*gradients, *[None] * len(OPTIONS))[: len(ctx.needs_input_grad)]


class _Merge(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, layout: int, count: int, *parts: Tensor) -> Any:
        with torch.enable_grad():
            merged = _below(ops.merge.default, parts[:count], parts[count:], layout)
        ctx.layout, ctx.count = layout, count
        ctx.save_for_backward(*merged, *parts)
        ctx.set_materialize_grads(False)
        return merged

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if is_batched(*incoming):  # that vmap cannot loop over an operator that takes lists
            raise NotImplementedError("merge takes no is_grads_batched=True or vectorize=True; use torch.func.jacrev")
        out, lse, *parts = ctx.saved_tensors
        d_merged, outs, lses = _incoming(incoming[0], incoming[1], out), parts[: ctx.count], parts[ctx.count :]
        return None, None, *ops.merge_backward.default(*d_merged, out, lse, outs, lses, ctx.layout)


class _Gradients(_SingleLevelFunction):
    """Ties gradients to all that they depend on, so that a second derivative fails instead of being zero."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *sources: object) -> Any:
        with torch.enable_grad():
            return tuple(compute())

    backward = staticmethod(refuse_second_derivative)


def first_derivative(compute: Callable[[], Any], *sources: object) -> Any:
    refuse_tangents(sources)
    return _apply(_Gradients, compute, *sources) if _is_recorded(*sources) else compute()


# The kernels of the dispatcher's Autograd key.


def without_derivative(operator: Callable[..., Any], *arguments: Any) -> Any:
    refuse_tangents(arguments)
    return _below(operator, *arguments)


def attention(*arguments: Any) -> Any:
    refuse_tangents(arguments)
    return _apply(_Attention, *arguments) if _is_recorded(*arguments) else _below(ops.attention.default, *arguments)


def attention_backward(*arguments: Any) -> Any:
    return first_derivative(lambda: _below(ops.attention_backward.default, *arguments), *arguments)


def merge(outs: list[Tensor], lses: list[Tensor], layout: int = 0) -> Any:
    refuse_tangents((*outs, *lses))
    if _is_recorded(*outs, *lses):
        return _apply(_Merge, layout, len(outs), *outs, *lses)
    return _below(ops.merge.default, outs, lses, layout)


def merge_backward(*arguments: Any) -> list[Tensor]:
    sources = (*arguments[:4], *arguments[4], *arguments[5])
    return list(first_derivative(lambda: _below(ops.merge_backward.default, *arguments), *sources))
