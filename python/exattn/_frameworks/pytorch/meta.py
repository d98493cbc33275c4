"""Tensors on the meta device, which have no memory for C to read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from exattn import _native, _operators
from exattn._frameworks.base import Problem
from exattn._frameworks.outline import Outline, Outlines, TypeName
from exattn._frameworks.pytorch import score


def _outline(x: Tensor) -> Outline:
    return Outline(tuple(x.shape), TypeName.of(x.dtype))


def _on_meta(x: Any) -> Any:
    return torch.empty(x.shape, dtype=getattr(torch, str(x.dtype)), device="meta") if isinstance(x, Outline) else x


def lower_on_outlines(function: Callable[..., Any], q: Outline, **sizes: Any) -> tuple[list[int], list[Outline]]:
    steps, tables = score.lower(function, _on_meta(q), **{name: _on_meta(x) for name, x in sizes.items()})
    return steps, [_outline(table) for table in tables]


def check(problem: Problem) -> None:
    """The operators' kernels for them only allocate, so C checks the call on its shapes and types."""
    outlined = dict(problem)
    for name, x in problem.items():
        if isinstance(x, Tensor):
            if not x.is_meta:
                raise ValueError(f"{name} is on device {x.device}, but must be on meta, like q")
            outlined[name] = _outline(x)
    _operators.add_results(Outlines(), outlined, with_lse=False)
    _native.explain(Outlines.handle, _operators.as_fields(outlined))
