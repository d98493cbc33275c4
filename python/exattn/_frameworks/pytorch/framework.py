"""PyTorch tensors. Plain eager calls go straight to C; all others go through the registered operators."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from exattn import _native, _operators
from exattn._frameworks.base import Array, Framework, Problem
from exattn._frameworks.pytorch import autograd, kernels, meta
from exattn._frameworks.pytorch.autocast import lowered, reading_type
from exattn._frameworks.pytorch.schemas import APPENDED, as_arguments, ops

_DIFFERENTIABLE = tuple(_operators.GRADIENT_OF)
_PLAIN_TYPES = frozenset((Tensor, Parameter, int, float, type(None)))
_NO_HOOK = Tensor.__torch_dispatch__


def _needs_dispatcher(problem: Problem) -> bool:
    """Whether something traces or transforms the call, or a tensor has no memory for C to read."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
        return True
    if forward_ad._current_level >= 0:  # the operators look for tangents
        return True
    for value in problem.values():
        if type(value) not in _PLAIN_TYPES and getattr(type(value), "__torch_dispatch__", _NO_HOOK) is not _NO_HOOK:
            return True
    return False


def _backward_needs_dispatcher(problem: Problem) -> bool:
    return _needs_dispatcher(problem) or autograd.is_batched(problem["d_out"], problem.get("d_lse"))


def _is_differentiated(problem: Problem) -> bool:
    if torch.is_grad_enabled():
        for value in problem.values():
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def _refuse_what_has_no_gradient(problem: Problem) -> None:
    if "out" in problem:
        raise ValueError("out= has no autograd, but an argument requires grad; leave it out, or use torch.no_grad()")
    autograd.refuse_serving_gradients(problem)
    autograd.refuse_trained_slopes(problem)


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, *differentiable_then_problem: Any) -> tuple[Tensor, Tensor]:
        problem = differentiable_then_problem[-1]
        if _operators.needs_rest(problem, autograd.trained_inputs(ctx)):
            _operators.add_results(FRAMEWORK, problem, with_lse=False)
            problem["out_rest"] = torch.empty_like(problem["out"], dtype=torch.int8)
        results = _operators.forward(FRAMEWORK, problem, with_lse=True)
        autograd.save(ctx, problem)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, wanted = autograd.restore(ctx, *incoming)
        if _backward_needs_dispatcher(problem):
            return *autograd.dispatch_backward(problem, wanted), None
        return *autograd.first_derivative(
            lambda: _operators.backward(FRAMEWORK, problem, wanted), *problem.values()
        ), None


def _dispatch(problem: Problem) -> tuple[Tensor, Tensor]:
    given = problem.get("out")
    arguments = as_arguments(problem | {"float32_results": given is not None and given.dtype == torch.float32})
    out, lse = ops.attention.default(*arguments)
    return out if given is None else _fill(given, out, "out", out.dtype), lse


def _dispatch_backward(problem: Problem) -> tuple[Array, ...]:
    buffers = {name: problem[gradient] for name, gradient in _operators.GRADIENT_OF.items() if gradient in problem}
    for name in buffers:
        if name not in problem:
            raise ValueError(f"d_{name} is given without {name}; give both, or leave it out")
    # A gradient that has not its input's type must still be rounded only once.
    in_float32 = any(buffer.dtype != problem[name].dtype for name, buffer in buffers.items())
    found = autograd.dispatch_backward(problem | {"float32_results": in_float32}, list(buffers))
    q_type = problem["q"].dtype
    gradients: list[Array] = []
    for (name, gradient), result in zip(_operators.GRADIENT_OF.items(), found, strict=True):
        if name in buffers:
            narrow_types = (torch.float16, torch.bfloat16) if name in ("bias", "sinks") else (q_type,)
            gradients.append(_fill(buffers[name], result, gradient, *narrow_types))
        else:
            gradients.append(None if result is None else result.to(q_type))
    return tuple(gradients)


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


class PyTorch(Framework):
    array_type = Tensor
    handle = _native.torch_framework(Tensor)
    float32 = torch.float32
    int32 = torch.int32

    def empty(self, like: Tensor, shape: Sequence[int], dtype: Any) -> Tensor:
        return like.new_empty(size=shape, dtype=dtype)  # PyTorch parses the keyword faster

    def empty_output(self, q: Tensor) -> Tensor:
        # Whether a traced tensor is contiguous may depend on data.
        return torch.empty_like(q) if type(q) is Tensor and q.is_contiguous() else q.new_empty(size=q.shape)

    def empty_like(self, like: Tensor) -> Tensor:
        return torch.empty_like(like) if like.stride()[-1:] == (1,) else like.new_empty(like.shape)

    def is_on_cpu(self, array: Tensor) -> bool:
        return array.is_cpu

    def draw_seed(self, like: Tensor) -> Tensor:
        # Drawn on the device by an ordinary operator: checkpointing then repeats it, and a replayed graph draws anew.
        return torch.randint(2**63 - 1, (1,), device=like.device)

    def attention(self, problem: Problem, return_lse: bool) -> tuple[Tensor, Tensor]:
        if _is_any_autocast_enabled():
            if reading_type(problem) is not None:  # the operator's own rule keeps the cache
                return _dispatch(problem)
            problem = lowered(problem)
        differentiated = _is_differentiated(problem)
        if differentiated:
            _refuse_what_has_no_gradient(problem)
        if _needs_dispatcher(problem):
            return _dispatch(problem)
        if problem["q"].is_meta:
            meta.check(problem)
            return _dispatch(problem)
        if not differentiated:
            return _operators.forward(self, problem, return_lse)
        results: tuple[Tensor, Tensor] = _Attention.apply(*map(problem.get, _DIFFERENTIABLE), problem)
        return results

    def backward(self, problem: Problem) -> tuple[Array, ...]:
        if not _backward_needs_dispatcher(problem):
            return _operators.backward(self, problem)
        with torch.no_grad():
            return _dispatch_backward(problem)

    def append(self, arrays: Problem, layout: int, interleaved: bool, compute_scales: bool) -> None:
        if _needs_dispatcher(arrays):
            ops.append.default(*map(arrays.get, APPENDED), layout, interleaved, compute_scales=compute_scales)
        else:
            super().append(arrays, layout, interleaved, compute_scales)

    def quantize(self, x: Tensor, out: Tensor, scales: Tensor, layout: int, hadamard: bool) -> None:
        (ops.quantize.default if _needs_dispatcher({"x": x}) else super().quantize)(x, out, scales, layout, hadamard)

    def merge(self, outs: tuple[Tensor, ...], lses: tuple[Tensor, ...], layout: int) -> tuple[Tensor, Tensor]:
        parts = {str(number): part for number, part in enumerate((*outs, *lses))}
        if not (_needs_dispatcher(parts) or _is_differentiated(parts)):
            return _operators.merge(self, outs, lses, layout)
        out, lse = ops.merge.default(outs, lses, layout)
        return out, lse

    def note_written(self, arrays: Iterable[Tensor]) -> None:
        if not is_dynamo_compiling():  # a graph writes with copy_, which counts by itself
            torch.autograd.graph.increment_version(list(arrays))

    def device(self, array: Tensor) -> torch.device:
        return array.device

    def broadcast(self, array: Tensor, shape: Sequence[int]) -> Tensor:
        return array.expand(shape)

    def to_numpy(self, array: Tensor) -> Array:
        return array.numpy(force=True)

    def move(self, array: Array, device: Any) -> Tensor:
        return torch.as_tensor(array, device=device)


FRAMEWORK = PyTorch()
kernels.register(FRAMEWORK)
