"""scaled_dot_product_attention broadcasts any number of leading axes. The kernels have two: batch and heads."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Size, Tensor

from exattn._frameworks.pytorch.symbolic import known

Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # of query, key, value and mask


def are_plain(q: Size, k: Size, v: Size, enable_gqa: bool) -> bool:
    """Whether the shapes are the kernels' own. `&` leaves symbols undecided, where `and` would not."""
    return len(q) == len(k) == len(v) == 4 and known(
        (q[0] == k[0]) & (q[0] == v[0]) & (k[1] == v[1]) & (True if enable_gqa else q[1] == k[1])
    )


def leading_shape(q: Size, k: Size, v: Size, enable_gqa: bool) -> tuple[int, ...]:
    """The output's axes before its last two."""
    least = 3 if enable_gqa else 2
    for name, shape in (("query", q), ("key", k), ("value", v)):
        if len(shape) < least:
            raise ValueError(f"{name} has rank {len(shape)}; it must have at least {least}")
    rank = max(len(q), len(k), len(v))
    axes = [[1] * (rank - len(shape)) + list(shape[:-2]) for shape in (q, k, v)]
    if enable_gqa and k[-3] and v[-3] and q[-3] % k[-3] == q[-3] % v[-3] == 0:
        axes[1][-1] = axes[2][-1] = q[-3]
    leading = []
    for sizes in zip(*axes, strict=True):
        wide = [size for size in sizes if not known(size == 1)]
        if any(known(size != wide[0]) for size in wide):
            raise ValueError(
                f"query, key and value have shapes {tuple(q)}, {tuple(k)} and {tuple(v)}; all but their last two axes "
                "must broadcast, and fewer key heads need enable_gqa=True and must divide the query heads"
            )
        leading.append(wide[0] if wide else 1)
    return tuple(leading)


def check_mask(mask: Tensor | None, scores: tuple[int, ...]) -> None:
    if mask is None:
        return
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(known((own != 1) & (own != size)) for own, size in pairs):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to {scores}")


def _unexpanded(mask: Tensor) -> Tensor:
    """Joining axes would copy what `expand` has only repeated."""
    if mask.requires_grad:  # each repeat then has a gradient of its own
        return mask
    return mask[tuple(slice(1) if known(stride == 0) else slice(None) for stride in mask.stride())]


def _axis_sets(leading: Sequence[int], mask: Tensor | None) -> tuple[list[int], list[int]]:
    """The axes that become the batch, and those that become the heads.

    A mask that varies along all axes of a set, or along none, is not expanded. For one with a single row or column,
    expanding costs less than reordering the inputs.
    """
    *batch, heads = range(len(leading))
    if mask is None or known(mask.shape[-2] == 1) or known(mask.shape[-1] == 1):
        return batch, [heads]
    is_shared = [known(size == 1) for size in mask.shape]
    wide = [axis for axis in batch if not known(leading[axis] == 1)]
    with_heads = [axis for axis in wide if is_shared[axis] == is_shared[heads]]
    if len(with_heads) == len(wide):
        return batch, [heads]
    return [axis for axis in batch if axis not in with_heads], [*with_heads, heads]


def in_four_axes(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> Tensor:
    """One call of `attend`, on (batch, heads, rows, columns)."""
    shape = (*leading_shape(query.shape, key.shape, value.shape, enable_gqa), query.shape[-2], value.shape[-1])
    check_mask(mask, (*shape[:-1], key.shape[-2]))
    leading = shape[:-2] or (1,)
    rank = len(leading) + 2
    query, key, value = (x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in (query, key, value))
    mask = None if mask is None else _unexpanded(mask[(None,) * (rank - mask.ndim)])
    sets = _axis_sets(leading, mask)
    order = [*sets[0], *sets[1], rank - 2, rank - 1]
    is_reordered = order != list(range(rank))

    def joined(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        counts = [math.prod([sizes[axis] for axis in own]) for own in sets]
        tensor = tensor.expand(*sizes, -1, -1)
        return (tensor.permute(order) if is_reordered else tensor).reshape(*counts, *tensor.shape[-2:])

    if known(key.shape[-3] != value.shape[-3]):
        key, value = (_repeated(x, leading[-1]) for x in (key, value))
    kv_sizes = (*leading[:-1], key.shape[-3])
    if mask is not None:
        varying = [axis for own in sets if not all(known(mask.shape[a] == 1) for a in own) for axis in own]
        mask = joined(mask, [size if axis in varying else 1 for axis, size in enumerate(leading)])
    out = attend(joined(query, leading), joined(key, kv_sizes), joined(value, kv_sizes), mask)
    if not is_reordered:
        return out.reshape(shape)
    return out.reshape([shape[axis] for axis in order]).movedim(list(range(rank)), order).contiguous()


def _repeated(tensor: Tensor, heads: int) -> Tensor:
    if 1 < tensor.shape[-3] < heads:
        return tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    return tensor.expand(*tensor.shape[:-3], heads, -1, -1)
