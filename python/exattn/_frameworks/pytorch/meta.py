"""Tensors on the meta device, which have no memory for C to read."""

from torch import Tensor

from exattn import _native, _operators
from exattn._frameworks.base import Problem
from exattn._frameworks.outline import Outline, Outlines, TypeName


def check(problem: Problem) -> None:
    """The operators' kernels for them only allocate, so C checks the call on its shapes and types."""
    outlined = dict(problem)
    for name, x in problem.items():
        if isinstance(x, Tensor):
            if not x.is_meta:
                raise ValueError(f"{name} is on device {x.device}, but must be on meta, like q")
            outlined[name] = Outline(tuple(x.shape), TypeName.of(x.dtype))
    _operators.add_results(Outlines(), outlined, with_lse=False)
    _native.explain(Outlines.handle, _operators.as_fields(outlined))
