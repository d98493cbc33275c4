"""Attention under autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from exattn import _native
from exattn._frameworks.base import Problem
from exattn._frameworks.pytorch.schemas import as_arguments, as_problem
from exattn._frameworks.pytorch.symbolic import known

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_CACHED = ("k", "v", "k_tail", "v_tail")
_FEW_QUERIES = 48  # for each sequence; up to so many, the kernels take longer keys for a cache
# Versions that have it may answer is_exporting() with True under torch.compile too.
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def _autocast_type(problem: Problem) -> torch.dtype | None:
    """A paged call stays as it is."""
    device = problem["q"].device.type
    if device == "meta" or not torch.is_autocast_enabled(device) or "page_table" in problem:
        return None
    return torch.get_autocast_dtype(device)


def lowered(problem: Problem) -> Problem:
    """Only q, k, v and their tails take autocast's type."""
    dtype = _autocast_type(problem)
    if dtype is None:
        return problem
    names = [n for n in ("q", *_CACHED) if getattr(problem.get(n), "dtype", None) in _FLOATS]
    return problem | {n: problem[n].to(dtype) for n in names}


def _has_cache(problem: Problem) -> bool:
    q, k, offsets = problem["q"], problem["k"], problem.get("cu_seqlens")
    if q.ndim < 3 or k.ndim < 3:
        return False
    rows = -2 if problem.get("layout") == _native.BHSD else -3
    sequences = offsets.numel() - 1 if isinstance(offsets, Tensor) else 1
    are_few = True if "kv_lengths" in problem else q.shape[rows] <= _FEW_QUERIES * sequences
    condition = (k.shape[rows] > q.shape[rows]) & are_few
    # An exported program serves all sizes, so it must not narrow them.
    if torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return known(condition)


def reading_type(problem: Problem) -> torch.dtype | None:
    """If lowering would copy a cache, the type in which q reads it as it is. Keys that are trained are no cache."""
    dtype = _autocast_type(problem)
    types = [problem[n].dtype for n in _CACHED if getattr(problem.get(n), "dtype", None) in _FLOATS]
    if dtype is None or types.count(dtype) == len(types) or problem["q"].dtype not in _FLOATS:
        return None
    if not (isinstance(problem["k"], Tensor) and isinstance(problem["v"], Tensor) and _has_cache(problem)):
        return None
    trained = [n for n, x in problem.items() if torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad]
    if "k" in trained or "v" in trained or (trained and problem["k"].dtype != problem["v"].dtype):
        return None
    return types[0] if types[0] == types[-1] else torch.float32


def autocast(operator: Any, names: Sequence[str], *arguments: Any) -> Any:
    problem = as_problem(arguments, names)
    reading, result = reading_type(problem), _autocast_type(problem)
    problem = lowered(problem) if reading is None else problem | {"q": problem["q"].to(reading)}
    with torch._C._DisableAutocast():
        out, *others = operator(*as_arguments(problem, names))
    return out if reading is None or "float32_results" in problem else out.to(result), *others
