"""The derivatives: one set of rules for eager calls, which go straight to C, and for the operators.

torch.func.grad refuses what torch.library.register_autograd makes. These act on one level of it, as PyTorch's own do.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from exattn import _operators
from exattn._frameworks.base import Framework, Problem, refuse_gradients
from exattn._frameworks.pytorch import dispatch, rest
from exattn._frameworks.pytorch.schemas import as_arguments, as_problem, ops
from exattn._frameworks.pytorch.seeds import keep_seed


def _refuse_serving_gradients(problem: Problem) -> None:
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


def _refuse_trained_bias(problem: Problem) -> None:
    if "key_indices" in problem and getattr(problem.get("bias"), "requires_grad", False):
        raise NotImplementedError("bias requires grad, but has no gradient under key_indices; detach it")


def refuse_what_has_no_gradient(problem: Problem) -> None:
    if "out" in problem:
        raise ValueError("out= has no autograd, but an argument requires grad; leave it out, or use torch.no_grad()")
    _refuse_serving_gradients(problem)
    _refuse_trained_bias(problem)
    refuse_trained_slopes(problem)


def refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("exattn has no second derivative")


def refuse_tangents(values: Iterable[object]) -> None:
    """A kernel that never looks at a tangent would make it zero."""
    if forward_ad._current_level < 0:
        return
    if any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values):
        raise NotImplementedError("exattn has no forward-mode derivative")


def _save(ctx: Any, problem: Problem) -> None:
    """Masks and lengths are saved too, so that autograd notices if they change before the backward pass."""
    # Checkpointing matches tensors by their order, and may repeat an eager call through the dispatcher.
    ctx.names = names = sorted([name for name, value in problem.items() if isinstance(value, Tensor)])
    ctx.scalars = {name: value for name, value in problem.items() if name not in names}
    ctx.save_for_backward(*map(problem.get, names))
    ctx.set_materialize_grads(False)
    if "device_seed" in problem:  # checkpointing drops what is saved, and may draw another
        ctx.scalars["device_seed"] = problem["device_seed"]


def _incoming(d_out: Tensor | None, d_lse: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor | None]:
    """Autograd gives None for a result that the loss does not use."""
    return (
        out.new_zeros(()).expand(out.shape) if d_out is None else d_out.resolve_neg(),
        None if d_lse is None else d_lse.resolve_neg(),
    )


def _restore(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Problem:
    problem = dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.scalars)
    problem["d_out"], d_lse = _incoming(d_out, d_lse, problem["out"])
    if d_lse is not None:
        problem["d_lse"] = d_lse
    return problem


def _below(operator: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def _apply(function: Any, *arguments: Any) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def is_recorded(values: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


# Each way to run the forward pass adds out, lse and, if it keeps that, out_rest to the problem.


def _forward_in_c(framework: Framework, problem: Problem, keeps_rest: bool) -> tuple[Tensor, Tensor]:
    if keeps_rest:
        _operators.add_results(framework, problem, with_lse=False)
        problem["out_rest"] = torch.empty_like(problem["out"], dtype=torch.int8)
    return _operators.forward(framework, problem, with_lse=True)


def _forward_in_operator(problem: Problem, keeps_rest: bool) -> tuple[Tensor, Tensor]:
    if "device_seed" in problem:
        keep_seed(problem["device_seed"])
    returns_words = "rest_type" in problem
    if keeps_rest:
        problem.setdefault("rest_type", rest.word_type())
    with torch.enable_grad():
        problem["out"], second = _below(ops.attention.default, *as_arguments(problem))
        if problem.pop("rest_type", None) is None:
            problem["lse"] = second
        else:
            problem["lse"], problem["out_rest"] = rest.lse_in(second).contiguous(), rest.as_saved(problem, second)
    problem.pop("float32_results", None)
    return problem["out"], second if returns_words else problem["lse"]


# Each `forward` that calls an operator enables gradients again, for the outer levels of torch.func.
class _Attention(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, eager: Framework | None, problem: Problem, *inputs: object) -> Any:
        """`inputs` start with those of GRADIENT_OF. Without `eager`, both passes are the operators'."""
        needs = zip(_operators.GRADIENT_OF, ctx.needs_input_grad[2:], strict=False)
        ctx.trained = trained = [name for name, is_needed in needs if is_needed]
        ctx.eager, ctx.returns_words = eager, "rest_type" in problem  # to an inner level of torch.func
        keeps_rest = _operators.needs_rest(problem, trained)
        results = _forward_in_c(eager, problem, keeps_rest) if eager else _forward_in_operator(problem, keeps_rest)
        _save(ctx, problem)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        problem = _restore(ctx, d_out, d_lse[..., 0] if ctx.returns_words and d_lse is not None else d_lse)
        if ctx.eager and not dispatch.is_needed_backward(problem):
            gradients = _first_derivative(
                lambda: _operators.backward(ctx.eager, problem, ctx.trained), *problem.values()
            )
        else:
            gradients = dispatch.gradients(problem, ctx.trained)
        count = len(ctx.needs_input_grad)
        return (None, None, *gradients, *[None] * count)[:count]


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
        if dispatch.is_batched(*incoming):  # that vmap cannot loop over an operator that takes lists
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


def _first_derivative(compute: Callable[[], Any], *sources: object) -> Any:
    refuse_tangents(sources)
    return _apply(_Gradients, compute, *sources) if is_recorded(sources) else compute()


def eager_attention(framework: Framework, problem: Problem) -> tuple[Tensor, Tensor]:
    function: Any = _Attention  # no level of torch.func is open, which would take _apply
    results: tuple[Tensor, Tensor] = function.apply(framework, problem, *map(problem.get, _operators.GRADIENT_OF))
    return results


# The kernels of the dispatcher's Autograd key.


def without_derivative(operator: Callable[..., Any], *arguments: Any) -> Any:
    refuse_tangents(arguments)
    return _below(operator, *arguments)


def attention(*arguments: Any) -> Any:
    refuse_tangents(arguments)
    if not is_recorded(arguments):
        return _below(ops.attention.default, *arguments)
    problem = as_problem(arguments)
    refuse_trained_slopes(problem)  # C refuses the rest in the backward pass; an exported program may never run one
    return _apply(_Attention, None, problem, *arguments)


def attention_backward(*arguments: Any) -> Any:
    return _first_derivative(lambda: _below(ops.attention_backward.default, *arguments), *arguments)


def merge(outs: list[Tensor], lses: list[Tensor], layout: int = 0) -> Any:
    refuse_tangents((*outs, *lses))
    if is_recorded((*outs, *lses)):
        return _apply(_Merge, layout, len(outs), *outs, *lses)
    return _below(ops.merge.default, outs, lses, layout)


def merge_backward(*arguments: Any) -> list[Tensor]:
    sources = (*arguments[:4], *arguments[4], *arguments[5])
    return list(_first_derivative(lambda: _below(ops.merge_backward.default, *arguments), *sources))
