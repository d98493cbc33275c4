"""When a call must go through PyTorch's dispatcher, and how it does."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from exattn import _operators
from exattn._frameworks.base import Array, Problem
from exattn._frameworks.pytorch import unscaled
from exattn._frameworks.pytorch.schemas import (
    BACKWARD,
    BACKWARD_TANGENT,
    FORWARD_TANGENT,
    SCORED,
    SCORED_BACKWARD,
    as_arguments,
    ops,
)
from exattn._options import TABLES

_PLAIN_TYPES = frozenset((Tensor, Parameter, int, float, type(None)))
_NO_HOOK = Tensor.__torch_dispatch__


def is_needed(problem: Problem) -> bool:
    """Whether something traces or transforms the call, or a tensor has no memory for C to read."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
        return True
    if forward_ad._current_level >= 0:  # the operators look for tangents
        return True
    for value in problem.values():
        if type(value) not in _PLAIN_TYPES and getattr(type(value), "__torch_dispatch__", _NO_HOOK) is not _NO_HOOK:
            return True
    return False


def is_batched(*incoming: object) -> bool:
    """is_grads_batched=True maps with a vmap older than torch.func's, which shows only in the gradients themselves."""
    return any(isinstance(x, Tensor) and is_legacy_batchedtensor(x) for x in incoming)


def is_needed_backward(problem: Problem) -> bool:
    return is_needed(problem) or is_batched(problem["d_out"], problem.get("d_lse"))


def attention(problem: Problem) -> tuple[Tensor, ...]:
    """Gives what _operators.forward gives."""
    unscaled.refuse(problem)
    given = problem.get("out")
    problem = problem | {"float32_results": given is not None and given.dtype == torch.float32}
    if "score.steps" in problem or "return_max" in problem:
        out, lse, row_max = ops.scored_attention.default(*as_arguments(problem, SCORED))
    else:
        out, lse = ops.attention.default(*as_arguments(problem))
    out = out if given is None else _fill(given, out, "out", out.dtype)
    return (out, lse, row_max) if "return_max" in problem else (out, lse)


def _by_input(results: Sequence[Tensor], wanted: Sequence[str]) -> Problem:
    return {n: x for n, x in zip(_operators.GRADIENT_OF, results, strict=False) if n in ("q", "k", "v") or n in wanted}


def gradients(problem: Problem, wanted: Sequence[str]) -> Problem:
    """Those of q, k, v and of the inputs that are wanted, under the inputs' names."""
    problem = problem | {"needs_d_bias": "bias" in wanted, "needs_d_sinks": "sinks" in wanted}
    if "score.steps" not in problem:
        return _by_input(ops.attention_backward.default(*as_arguments(problem, BACKWARD)), wanted)
    if not is_dynamo_compiling() and is_batched(problem["d_out"], problem.get("d_lse")):  # it cannot loop over lists
        raise NotImplementedError("score takes no is_grads_batched=True or vectorize=True; use torch.func.jacrev")
    tables = [name for name in TABLES if name in wanted]
    problem["needs_d_tables"] = sum([1 << TABLES.index(name) for name in tables])
    results = ops.scored_attention_backward.default(*as_arguments(problem, SCORED_BACKWARD))
    return _by_input(results, wanted) | cut_into_tables(results[-1], problem, tables)


def cut_into_tables(joined: Tensor, problem: Problem, tables: Sequence[str]) -> Problem:
    """An operator gives the tables' gradients end to end, as it has a fixed count of results."""
    parts = joined.split([problem[name].numel() for name in tables]) if tables else ()
    return {name: part.view(problem[name].shape) for name, part in zip(tables, parts, strict=True)}


def tangents(problem: Problem) -> tuple[Tensor, Tensor]:
    out, lse = ops.attention_tangent.default(*as_arguments(problem, FORWARD_TANGENT))
    return out, lse


def hessian_product(problem: Problem, wanted: Sequence[str]) -> Problem:
    """How fast `gradients` moves along the problem's tangents."""
    arguments = as_arguments(problem | {"needs_d_bias": "bias" in wanted}, BACKWARD_TANGENT)
    return _by_input(ops.attention_backward_tangent.default(*arguments), wanted)


def backward(problem: Problem) -> tuple[Array, ...]:
    buffers = {name: problem[gradient] for name, gradient in _operators.GRADIENT_OF.items() if gradient in problem}
    for name in buffers:
        if name not in problem:
            raise ValueError(f"d_{name} is given without {name}; give both, or leave it out")
    # A gradient that has not its input's type must still be rounded only once.
    in_float32 = any(buffer.dtype != problem[name].dtype for name, buffer in buffers.items())
    found = gradients(problem | {"float32_results": in_float32}, list(buffers))
    q_type = problem["q"].dtype
    results: list[Array] = []
    for name, gradient in _operators.GRADIENT_OF.items():
        result = found.get(name)
        if name in buffers:
            other_types = (torch.float16, torch.bfloat16) if name in ("bias", "sinks") else (q_type,)
            results.append(_fill(buffers[name], result, gradient, *other_types))
        else:
            results.append(None if result is None else result.to(q_type))
    return tuple(results)


def _fill(given: Tensor, result: Array, name: str, *types: torch.dtype) -> Tensor:
    """Operators make their own results, so C never sees the caller's tensor, and copy_ would convert anything."""
    if given.dtype != torch.float32 and given.dtype not in types:
        accepted = " or ".join(dict.fromkeys(map(str, (*types, torch.float32))))
        raise TypeError(f"{name} has type {given.dtype}, but must be {accepted}")
    if given.device != result.device:
        raise ValueError(f"{name} is on device {given.device}, but must be on {result.device}, like q")
    if given.shape != result.shape:
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must have {tuple(result.shape)}")
    return given.copy_(result)
