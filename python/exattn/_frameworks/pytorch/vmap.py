"""The operators under torch.vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from exattn._frameworks import batching
from exattn._frameworks.pytorch.schemas import as_arguments, as_problem


def _at(argument: Any, axis: Any, index: int) -> Any:
    if isinstance(argument, list):
        return [_at(*pair, index) for pair in zip(argument, axis, strict=True)]
    return argument if axis is None else argument.select(axis, index)


def map_by_index(operator: Callable[..., Any], info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    if info.batch_size == 0:
        raise NotImplementedError("the mapped axis has size 0, but under torch.vmap exattn needs at least 1")
    calls = [operator(*_at(list(arguments), axes, index)) for index in range(info.batch_size)]
    kind = type(calls[0])
    return kind(map(torch.stack, zip(*calls, strict=True))), kind([0] * len(calls[0]))


def map_as_batch(
    operator: Callable[..., Any], names: Sequence[str], info: Any, axes: Sequence[Any], *arguments: Any
) -> tuple[Any, Any]:
    problem = as_problem(arguments, names)
    mapped = {name: problem[name].movedim(a, 0) for name, a in zip(names, axes, strict=False) if isinstance(a, int)}
    sums_over_batch = "needs_d_bias" in problem or "needs_d_sinks" in problem
    # The gradient of a bias's tangent comes in the bias's shape, so the two must stay alike.
    parts_bias = "tangents.bias" in problem and ("bias" in mapped) != ("tangents.bias" in mapped)
    must_loop = sums_over_batch or parts_bias
    folded = None if must_loop else batching.fold(torch.broadcast_to, problem | mapped, mapped, info.batch_size)
    if folded is None:
        return map_by_index(operator, info, axes, *arguments)
    results = operator(*as_arguments(folded | {"needs_d_bias": False, "needs_d_sinks": False}, names))
    return tuple(batching.unfold(result, info.batch_size) for result in results), (0,) * len(results)
