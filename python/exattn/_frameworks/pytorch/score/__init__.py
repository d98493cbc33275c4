"""From a function of the score to the C interface's exa_score.

recording.py notes what the function does, and reading.py makes a graph of that. form.py seeks the fast form,
program.py writes the steps, and tables.py runs in torch what hoisting.py has cut out. Only the first and the last run
at every call.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_dynamo_compiling

from exattn._frameworks.pytorch.score.plan import steps_and_tables
from exattn._frameworks.pytorch.score.recording import Recording

__all__ = ["lower"]


def _unchanged(score: Any, *indices: Any) -> Any:
    return score


def _is_fixed(size: int) -> bool:
    if type(size) is int and not is_dynamo_compiling():
        return True
    return torch.fx.experimental.symbolic_shapes.has_static_value(size)  # loaded by whatever makes symbols


def _at_least(size: int, bound: int) -> int:
    """A plan serves all smaller sizes too, so one that is a symbol need not be fixed."""
    if _is_fixed(size):
        return operator.index(size)
    while size > bound:
        bound *= 4
    return min(bound, 2**30)


def lower(
    function: Callable[..., Any],
    q: Tensor,
    *,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    cu_seqlens: Tensor | None,
    cu_seqlens_k: Tensor | None,
) -> tuple[list[int], list[Tensor]]:
    """The steps, as (operation, a, b, c, the constant's bits) for each, and the tables."""
    if not callable(function):
        raise TypeError(f"score must be a function of (score, batch, head, query, key), not {type(function).__name__}")
    if not is_dynamo_compiling() and _is_tracing():  # it would keep the tables of the example's sizes
        raise NotImplementedError("score does not work under torch.jit.trace; use torch.export or torch.compile")
    if batch <= 0 or heads <= 0 or queries <= 0 or keys <= 0:
        function = _unchanged  # there is no score, and its tensors may be empty
    recording = Recording(q.device)
    record = recording.run(function)
    counts = _at_least(batch, 8), operator.index(heads), _at_least(queries, 1024), _at_least(keys, 1024)
    sizes = *counts, cu_seqlens is not None, cu_seqlens_k is not None
    tensors = [*recording.tensors, cu_seqlens, cu_seqlens_k]
    if is_dynamo_compiling():
        from exattn._frameworks.pytorch.score import numbered  # it imports the compiler, which takes seconds

        number, steps = numbered.numbered_plan(record, sizes)
        tables = numbered.tables_of(number, q, tensors)
    else:
        steps, tables = steps_and_tables(record, sizes, q.device, tensors)
    return list(steps), tables if _is_fixed(batch) else [x[:batch] if x.shape[0] > 1 else x for x in tables]
