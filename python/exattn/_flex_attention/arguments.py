"""The arguments of PyTorch's flex_attention as exattn's keywords."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, BlockMask

from exattn._flex_attention.masks import mask_options
from exattn._frameworks.pytorch.symbolic import known
from exattn._interface import attention


def _check(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a PyTorch tensor, not {type(x).__name__}")
        if x.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor; use exattn.attention with cu_seqlens")
        if x.ndim != 4:
            raise ValueError(f"{name} has rank {x.ndim}; it must be (batch, heads, sequence, size)")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}; they differ only with enable_gqa")


def _is_transposed(x: Tensor) -> bool:
    return known((x.stride(1) < x.stride(2)) & (x.shape[2] != 1))


def _with_batch_in_place(out: Tensor, query: Tensor, is_transposed: bool) -> Tensor:
    """A copy, if the query's batch is not its outermost axis."""
    order = [2, 1] if is_transposed else [1, 2]
    outer = [axis for axis in order if known((query.stride(0) > 0) & (query.stride(0) < query.stride(axis)))]
    if not outer or query.shape[0] == 1:
        return out
    order = [*outer, 0, *[axis for axis in order if axis not in outer], 3]
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None,
    block_mask: BlockMask | None,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: Any,
) -> Any:
    _check(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; give one of them")
    if key.shape[0] != query.shape[0] and key.shape[0] == 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    options = {} if block_mask is None else mask_options(block_mask, query, key)
    wants_lse, wants_max = (return_lse, False) if return_aux is None else (return_aux.lse, return_aux.max_scores)

    # As in PyTorch, the output's strides follow the query's, so that a model's transpose and reshape copy nothing.
    is_transposed = _is_transposed(query)
    inputs = [x.transpose(1, 2) if is_transposed else x for x in (query, key, value)]
    options |= {"score": score_mod, "scale": scale, "layout": "bshd" if is_transposed else "bhsd"}
    found = attention(*inputs, **options, return_lse=wants_lse, return_max=wants_max)
    out, *statistics = found if wants_lse or wants_max else (found,)
    out = _with_batch_in_place(out.transpose(1, 2) if is_transposed else out, query, is_transposed)
    if query.dtype.itemsize == 1:
        out = out.to(query.dtype)
    if return_aux is not None:
        return out, AuxOutput(statistics[0] if wants_lse else None, statistics[-1] if wants_max else None)
    return (out, statistics[0]) if return_lse else out
