"""What FlopCounterMode counts for the operators. As for PyTorch's own, masked pairs count too."""

import gc
import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from exattn import _native, _operators
from exattn._frameworks.base import Problem
from exattn._frameworks.pytorch.schemas import PASSES, as_problem, ops

# The products over the head size, and over the value size. A backward pass makes the scores again, dq and dk; and the
# weights' gradient and dv. The tangent of a product is two.
_PRODUCTS = {
    "attention": (1, 1),
    "scored_attention": (1, 1),
    "attention_backward": (3, 2),
    "scored_attention_backward": (3, 2),
    "attention_tangent": (3, 2),
    "attention_backward_tangent": (7, 3),
}


def _pairs(problem: Problem) -> Any:
    """Of a query and a key, over all heads. Where lengths cannot be read, sequences count as equal and full."""
    q, k = problem["q"], problem["k"]
    if "key_indices" in problem:  # lists count as full
        return math.prod(q.shape[:-1]) * problem["key_indices"].shape[-1] * problem.get("key_block", 1)
    rows, heads = (-2, -3) if problem.get("layout") == _native.BHSD else (-3, -2)
    offsets, table = problem.get("cu_seqlens"), problem.get("page_table")
    batch = q.shape[0] if offsets is None else offsets.shape[0] - 1
    queries, keys = q.shape[rows], k.shape[rows] * (1 if table is None else table.shape[1])
    if type(q) not in (torch.Tensor, torch.nn.Parameter) or q.is_meta:
        pairs = queries * keys
        return q.shape[heads] * (pairs * batch if offsets is None else pairs // max(batch if table is None else 1, 1))
    if offsets is not None:
        queries = offsets.diff()
        keys = problem["cu_seqlens_k"].diff() if "cu_seqlens_k" in problem else queries
    queries, keys = (
        torch.as_tensor(n).cpu().long() for n in (problem.get("q_lengths", queries), problem.get("kv_lengths", keys))
    )
    return q.shape[heads] * int((queries * keys).expand(batch).sum())


def _operations(names: Sequence[str], products: tuple[int, int], *arguments: Any, **results: Any) -> Any:
    problem = as_problem(arguments, names)
    return (
        2 * _pairs(problem) * (products[0] * problem["q"].shape[-1] + products[1] * _operators.value_shape(problem)[0])
    )


def register() -> None:
    """The kernels call this, just before a counter would look. Importing the counter's module would load Triton."""
    module: Any = sys.modules.get("torch.utils.flop_counter")
    if not hasattr(module, "FlopCounterMode") or ops.attention in module.flop_registry:
        return
    formulas = {getattr(ops, name): partial(_operations, PASSES[name][0], count) for name, count in _PRODUCTS.items()}
    module.flop_registry.update(formulas)
    for counter in gc.get_referrers(module.FlopCounterMode):  # each has copied the registry when it was made
        if isinstance(counter, module.FlopCounterMode):
            counter.flop_registry = formulas | counter.flop_registry
