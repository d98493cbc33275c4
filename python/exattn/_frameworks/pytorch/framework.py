"""PyTorch tensors. Plain eager calls go straight to C; all others go through the registered operators."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from exattn import _native, _operators
from exattn._frameworks.base import Array, Framework, Problem
from exattn._frameworks.pytorch import autograd, dispatch, kernels, meta, nodes, score, unscaled
from exattn._frameworks.pytorch.autocast import lowered, reading_type
from exattn._frameworks.pytorch.schemas import APPENDED, ops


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

    def lower_score(self, function: Callable[..., Any], q: Array, **sizes: Any) -> tuple[list[int], list[Array]]:
        return (score.lower if isinstance(q, Tensor) else meta.lower_on_outlines)(function, q, **sizes)

    def attention(self, problem: Problem, return_lse: bool) -> tuple[Tensor, ...]:
        if _is_any_autocast_enabled():
            if reading_type(problem) is not None:  # the operator's own rule keeps the cache
                return dispatch.attention(problem)
            problem = lowered(problem)
        is_recorded = nodes.is_recorded(problem.values())
        if is_recorded:
            autograd.refuse_what_has_no_gradient(problem)
        if dispatch.is_needed(problem):
            return dispatch.attention(problem)
        if problem["q"].is_meta:
            meta.check(problem)
            return dispatch.attention(problem)
        return autograd.eager_attention(self, problem) if is_recorded else _operators.forward(self, problem, return_lse)

    def backward(self, problem: Problem) -> tuple[Array, ...]:
        if not dispatch.is_needed_backward(problem):
            return _operators.backward(self, problem)
        with torch.no_grad():
            return dispatch.backward(problem)

    def append(self, arrays: Problem, layout: int, interleaved: bool, compute_scales: bool) -> None:
        if dispatch.is_needed(arrays):
            unscaled.refuse(arrays)
            ops.append.default(*map(arrays.get, APPENDED), layout, interleaved, compute_scales=compute_scales)
        else:
            super().append(arrays, layout, interleaved, compute_scales)

    def quantize(self, x: Tensor, out: Tensor, scales: Tensor, layout: int, hadamard: bool) -> None:
        (ops.quantize.default if dispatch.is_needed({"x": x}) else super().quantize)(x, out, scales, layout, hadamard)

    def merge(self, outs: tuple[Tensor, ...], lses: tuple[Tensor, ...], layout: int) -> tuple[Tensor, Tensor]:
        parts = {str(number): part for number, part in enumerate((*outs, *lses))}
        if not (dispatch.is_needed(parts) or nodes.is_recorded(parts.values())):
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
