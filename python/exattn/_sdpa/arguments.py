"""The arguments of PyTorch's scaled_dot_product_attention as exattn's keywords."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from exattn._frameworks.base import Problem
from exattn._frameworks.pytorch.framework import FRAMEWORK
from exattn._frameworks.pytorch.symbolic import known
from exattn._native import BHSD
from exattn._problem import normalise
from exattn._sdpa import axes, shards


def refuse_context_parallel() -> None:
    """That block hands out plain shards, and only its wrapper of PyTorch's function knows of the other ranks."""
    if "torch.distributed" in (getattr(functional.scaled_dot_product_attention, "__module__", None) or ""):
        raise NotImplementedError(
            "context_parallel is open, which joins the ranks' keys for PyTorch's function alone; call that, or use "
            "exattn.distributed"
        )


def _causal_offset(bias: Any, query: Tensor, key: Tensor) -> int | None:
    """PyTorch takes an upper-left bias, or a square one, for is_causal, whatever its lengths."""
    lengths = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or lengths[0] == lengths[1]:
        return 0
    if lengths != (needed := (*query.shape[-2:-1], *key.shape[-2:-1])):
        raise ValueError(f"attn_mask is a CausalBias for {lengths} queries and keys; it must be for {needed}")
    return None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    offset = 0 if causal else None
    if not (type(query) is type(key) is type(value) is Tensor and (mask is None or type(mask) is Tensor)):
        tensors = {"query": query, "key": key, "value": value} | ({} if mask is None else {"attn_mask": mask})
        for name, x in tensors.items():
            if not isinstance(x, Tensor):
                raise TypeError(
                    f"{name} must be a PyTorch tensor, not {type(x).__name__}; exattn.attention takes others"
                )
        if type(mask).__name__ == "CausalBias":  # a tensor in name only, which holds no mask
            if causal:
                raise ValueError("is_causal is True, but attn_mask is a CausalBias; give one of them")
            causal, offset, mask = True, _causal_offset(mask, query, key), None
        if any(map(shards.is_dtensor, tensors.values())):
            local = partial(_attend_locally, dropout, causal, offset, scale, enable_gqa)
            return shards.on_shards(local, query, key, value, mask, enable_gqa)
    return _attend_locally(dropout, causal, offset, scale, enable_gqa, query, key, value, mask)


def _attend_locally(
    dropout: float,
    causal: bool,
    offset: int | None,
    scale: float | None,
    enable_gqa: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
) -> Tensor:
    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError("query, key or value is a nested tensor; use exattn.attention with cu_seqlens")
    q, k, v = query.shape, key.shape, value.shape
    if not axes.are_plain(q, k, v, enable_gqa):
        joined = partial(_attend_locally, dropout, causal, offset, scale, True)
        return axes.in_four_axes(joined, query, key, value, mask, enable_gqa)
    if q[3] == 0 or v[3] == 0:  # the kernels take no empty head, and a column of zeros changes nothing
        query, key, value = functional.pad(query, (0, 1)), functional.pad(key, (0, 1)), functional.pad(value, (0, 1))
        return _attend_locally(dropout, causal, offset, scale, enable_gqa, query, key, value, mask)[..., :-1]

    # As in PyTorch, the output's strides follow the query's, so that a model's transpose and reshape copy nothing.
    strides = query.stride()
    is_transposed = known((strides[1] < strides[2]) & (q[2] != 1))
    if is_transposed:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    problem: Problem = {"q": query, "k": key, "v": value}
    if mask is not None or dropout:
        options = {"bias" if mask is not None and mask.is_floating_point() else "mask": mask, "dropout": dropout}
        problem = normalise(FRAMEWORK, query, key, value, options, draws_seed=True)
    # These need no reading, which would be a twentieth of a small call's cost.
    if not is_transposed:
        problem["layout"] = BHSD
    if causal:
        problem["causal"] = 1
    if offset is not None:
        problem["offset"] = offset
    if scale is not None:
        problem["scale"] = scale
    out = FRAMEWORK.attention(problem, False)[0]
    return out.transpose(1, 2) if is_transposed else out
