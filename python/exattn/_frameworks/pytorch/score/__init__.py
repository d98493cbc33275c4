"""From a function of the score to the C interface's exa_score.

recording.py notes what the function does, and reading.py makes a graph of that. form.py seeks the fast form,
program.py writes the steps, and tables.py runs in torch what hoisting.py has cut out. Only the first and the last run
at every call.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from exattn._frameworks.pytorch.score.plan import plan_of
from exattn._frameworks.pytorch.score.recording import Recording

__all__ = ["lower"]


def _unchanged(score: Any, *indices: Any) -> Any:
    return score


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
    if batch <= 0 or heads <= 0 or queries <= 0 or keys <= 0:
        function = _unchanged  # there is no score, and its tensors may be empty
    recording = Recording(q.device)
    record = recording.run(function)
    index = operator.index
    sizes = index(batch), index(heads), index(queries), index(keys), cu_seqlens is not None, cu_seqlens_k is not None
    tensors = [*recording.tensors, cu_seqlens, cu_seqlens_k]
    if is_dynamo_compiling():
        from exattn._frameworks.pytorch.score import compiled  # it imports the compiler, which takes seconds

        number, steps = compiled.numbered_plan(record, sizes)
        return list(steps), compiled.tables_of(number, q, tensors)
    plan = plan_of(record, sizes)
    return list(plan.steps), plan.tables.compute(q.device, tensors)
