"""scaled_dot_product_attention on DTensors: each rank attends to its own sequences and heads."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from exattn._sdpa.axes import Attend, check_mask, leading_shape


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if there is one
    return module is not None and isinstance(x, module.DTensor)


def _cuts(query: Any) -> list[int | None]:
    """For each axis of the mesh, the leading axis that it cuts, counted from the end. Any other cut is gathered."""
    axes = [p.dim - query.ndim if type(p) is torch.distributed.tensor.Shard else None for p in query.placements]
    return [axis if axis is not None and axis < -2 and query.shape[axis] > 1 else None for axis in axes]


def _ranks(query: Any, axis: int) -> int:
    return math.prod([query.device_mesh.size(number) for number, cut in enumerate(_cuts(query)) if cut == axis])


def obstacle(query: Any, key: Any, value: Any, mask: Any) -> str | None:
    """Why these tensors, of which at least one is a DTensor, cannot be served."""
    for name, x in (("query", query), ("key", key), ("value", value), ("attn_mask", mask)):
        if x is None:
            continue
        if not is_dtensor(x) or x.device_mesh != query.device_mesh:
            place = f"lies on {x.device_mesh}" if is_dtensor(x) else "is a plain tensor"
            return f"{name} {place}; beside a DTensor, all tensors must be DTensors on one mesh"
        if name == "attn_mask":
            continue
        # Context parallelism reorders such shards' rows without noting it, so gathering them would be wrong.
        if any(getattr(p, "dim", None) == x.ndim - 2 for p in x.placements):
            return (
                f"{name} has placements {x.placements}, which cut its sequence; shard it by batch or head, or use "
                "exattn.distributed"
            )
        ranks = _ranks(query, -3)
        if ranks > 1 and x.ndim > 2 and x.shape[-3] not in (1, query.shape[-3]) and x.shape[-3] % ranks:
            return f"{name} has {x.shape[-3]} heads; it must have 1, as many as query, or a multiple of {ranks} ranks"
    return None


def on_shards(attend: Attend, query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> Tensor:
    if reason := obstacle(query, key, value, mask):
        raise NotImplementedError(reason)
    rows = (*leading_shape(query.shape, key.shape, value.shape, enable_gqa), query.shape[-2])
    check_mask(mask, (*rows, key.shape[-2]))
    api, mesh, cuts = torch.distributed.tensor, query.device_mesh, _cuts(query)

    def placements(shape: tuple[int, ...], if_broadcast: Any) -> list[Any]:
        def along(axis: int) -> Any:
            return api.Shard(len(shape) + axis) if len(shape) >= -axis and shape[axis] != 1 else if_broadcast

        return [api.Replicate() if axis is None else along(axis) for axis in cuts]

    def local(x: Any) -> Any:
        """Each rank has only its share of the gradient of what is broadcast."""
        x = x.redistribute(mesh, placements(x.shape, api.Replicate()))
        return x.to_local(grad_placements=placements(x.shape, api.Partial()))

    out, shape = (
        attend(local(query), local(key), local(value), None if mask is None else local(mask)),
        (*rows, value.shape[-1]),
    )
    if all(axis is None or shape[axis] % _ranks(query, axis) == 0 for axis in cuts):
        return api.DTensor.from_local(out, mesh, placements(shape, None))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return api.DTensor.from_local(
        out.contiguous(), mesh, placements(shape, None), shape=torch.Size(shape), stride=strides
    )
