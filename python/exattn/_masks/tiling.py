"""Builds the tiles and bits of a BlockMask. The mask is evaluated on its device; the tables are kept on the host."""

import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from exattn import _native
from exattn._frameworks.base import Array, Framework, refuse_masked
from exattn._native import MASK_TILE, TILE_EMPTY, TILE_FULL

Shape: TypeAlias = tuple[int, int, int, int]  # batch, heads, queries, keys
Keeps: TypeAlias = Callable[[Array, Array, Array, Array], Array]
Tiled: TypeAlias = tuple[int, int, Array, Array]  # queries, keys, tiles, bits
Axes: TypeAlias = tuple[int, ...]  # 0 is the batch, and 1 the heads

EMPTY, PARTIAL, FULL = range(3)  # what is known of a block before its elements are looked at
BITS_SHAPE = (MASK_TILE, MASK_TILE // 32)
# Tiles evaluated at once: an int64 temporary of 4 MB on the CPU, and of 128 MB on a GPU, where each step is a wait.
CPU_STEP, GPU_STEP = 32, 1024


def _blocks(length: int, size: int) -> int:
    return -(-length // size)


def count(value: int, name: str, least: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} is {value}; it must be at least {least}")
    return operator.index(value)


def refuse_past_limits(batch: int, heads: int, queries: int, keys: int) -> None:
    """C refuses these too, but sees them only after the tables have been allocated."""
    for name, size, power in (("queries", queries, 30), ("keys", keys, 30), ("batch times heads", batch * heads, 31)):
        if size >= 2**power:
            raise ValueError(f"{name} is {size}; it must be below 2^{power}")


def four_axes(array: Array, name: str) -> Array:
    if not 2 <= array.ndim <= 4:
        raise ValueError(f"{name} has rank {array.ndim}; it must have rank 2, 3 or 4")
    return array[(None,) * (4 - array.ndim)]


def cut(framework: Framework, mask: Array) -> tuple[Array, Array]:
    """The tiles and bits of a dense mask with four axes."""
    batch, heads, queries, keys = mask.shape
    refuse_past_limits(batch, heads, queries, keys)
    tiles = framework.empty(
        mask, (batch, heads, _blocks(queries, MASK_TILE), _blocks(keys, MASK_TILE)), framework.int32
    )
    _native.build_block_mask(framework.handle, mask, tiles)
    bits = framework.empty(mask, (int((tiles >= 0).sum()), *BITS_SHAPE), framework.int32)
    if len(bits):
        _native.build_block_mask(framework.handle, mask, tiles, bits)
    return tiles, bits


def partial_tiles(
    framework: Framework, device: object, known: Array, queries: int, keys: int
) -> Iterator[tuple[Array, list[Array]]]:
    """A few at a time: their places in `known`, and on the device the four indices of their elements."""
    undecided, within = np.flatnonzero(known == PARTIAL), np.arange(MASK_TILE)
    step = GPU_STEP if str(device).startswith("cuda") else CPU_STEP
    for start in range(0, len(undecided), step):
        places = np.unravel_index(undecided[start : start + step], known.shape)
        batch, head, row, column = (index[:, None, None] for index in places)
        # A tile at the edge repeats its last row or key, which leaves it as empty or as full as it is.
        query = np.minimum(row * MASK_TILE + within[:, None], queries - 1)
        key = np.minimum(column * MASK_TILE + within, keys - 1)
        yield places, [framework.move(index, device) for index in (batch, head, query, key)]


def evaluate(framework: Framework, keeps: Keeps, indices: list[Array]) -> Array:
    """The dense (tiles, 1, 128, 128) mask at `indices`."""
    kept = keeps(*indices)
    refuse_masked(kept, "the mask function's result")
    if not isinstance(kept, framework.array_type) or not str(kept.dtype).endswith("bool"):  # type: ignore[attr-defined]
        raise TypeError(f"the mask function must return a boolean array, not {getattr(kept, 'dtype', type(kept))}")
    return framework.broadcast(kept, (len(indices[0]), MASK_TILE, MASK_TILE))[:, None]


def resolve(framework: Framework, device: object, keeps: Keeps, known: Array, queries: int, keys: int) -> Tiled:
    """Evaluates `keeps` on the tiles that are PARTIAL in `known`. Equal tiles share their bits."""
    tiles = np.where(known == FULL, np.int32(TILE_FULL), np.int32(TILE_EMPTY))
    patterns: dict[bytes, int] = {}
    for places, indices in partial_tiles(framework, device, known, queries, keys):
        dense = evaluate(framework, keeps, indices)
        found, found_bits = map(framework.to_numpy, cut(framework, dense))
        numbers = np.array([patterns.setdefault(tile.tobytes(), len(patterns)) for tile in found_bits], np.int32)
        found = found.reshape(-1)
        found[found >= 0] = numbers[found[found >= 0]]
        tiles[places] = found
    bits = np.empty((len(patterns), *BITS_SHAPE), np.int32)
    for pattern, number in patterns.items():
        bits[number] = np.frombuffer(pattern, np.int32).reshape(BITS_SHAPE)
    return queries, keys, framework.move(tiles, device), framework.move(bits, device)


def _evaluate_unless_read(keeps: Keeps, indices: tuple[Array, ...], axes: list[int]) -> Array | None:
    """None if `keeps` reads one of these indices. Each gets an axis of its own, which would show in the result."""
    marked = [index[None][[0, 0]] if axis in axes else index for axis, index in enumerate(indices)]
    try:
        kept = keeps(*marked)
    except Exception:  # such as an update in place; a fault of its own comes again without the marks
        return None
    return None if getattr(kept, "ndim", 0) > indices[0].ndim else kept


def from_function(framework: Framework, device: object, keeps: Keeps, shape: Shape) -> tuple[Tiled, Axes]:
    """Also gives the axes of size 1 whose index `keeps` reads."""
    batch, heads = count(shape[0], "batch", 1), count(shape[1], "heads", 1)
    queries, keys = count(shape[2], "queries", 0), count(shape[3], "keys", 0)
    refuse_past_limits(batch, heads, queries, keys)
    known = np.full((batch, heads, _blocks(queries, MASK_TILE), _blocks(keys, MASK_TILE)), PARTIAL, np.uint8)
    read: list[int] = []

    def watched(*indices: Array) -> Array:
        unread = [axis for axis, size in enumerate((batch, heads)) if size == 1 and axis not in read]
        if unread and (kept := _evaluate_unless_read(keeps, indices, unread)) is not None:
            return kept
        read.extend(axis for axis in unread if _evaluate_unless_read(keeps, indices, [axis]) is None)
        return keeps(*indices)

    return resolve(framework, device, watched, known, queries, keys), tuple(read)


def _over_tiles(extreme: np.ufunc, states: Array, sizes: tuple[int, int], lengths: tuple[int, int]) -> Array:
    """The least or greatest state among the blocks that each tile touches."""
    for axis, size, length in zip((2, 3), sizes, lengths, strict=True):
        starts = np.arange(0, length, MASK_TILE)
        last = (np.minimum(starts + MASK_TILE, length) - 1) // size  # may be the next tile's first block too
        states = extreme(extreme.reduceat(states, starts // size, axis), states.take(last, axis))
    return states


def states_of_tiles(states: Array, sizes: tuple[int, int], lengths: tuple[int, int]) -> Array:
    """From those of blocks. A tile that touches several kinds is PARTIAL."""
    least, greatest = (_over_tiles(extreme, states, sizes, lengths) for extreme in (np.minimum, np.maximum))
    return np.where(least == greatest, least, PARTIAL)


def from_states(
    framework: Framework, device: object, states: Array, sizes: tuple[int, int], lengths: tuple[int, int], keeps: Keeps
) -> Tiled:
    """From a NumPy table of blocks that are EMPTY, PARTIAL or FULL. `keeps` decides where a tile has several kinds."""
    return resolve(framework, device, keeps, states_of_tiles(states, sizes, lengths), *lengths)


def from_blocks(
    framework: Framework, blocks: Array, block_size: int | tuple[int, int], queries: int | None, keys: int | None
) -> Tiled:
    blocks = four_axes(blocks, "blocks")
    if not str(blocks.dtype).endswith("bool"):
        raise TypeError(f"blocks has type {blocks.dtype}; it must be bool")
    pair = block_size if isinstance(block_size, tuple | list) and len(block_size) == 2 else (block_size, block_size)
    height, width = (count(size, "block_size", 1) for size in pair)
    queries = blocks.shape[2] * height if queries is None else count(queries, "queries", 0)
    keys = blocks.shape[3] * width if keys is None else count(keys, "keys", 0)
    refuse_past_limits(blocks.shape[0], blocks.shape[1], queries, keys)
    if blocks.shape[2:] != (needed := (_blocks(queries, height), _blocks(keys, width))):
        raise ValueError(
            f"blocks ends in shape {tuple(blocks.shape[2:])}; {queries} queries and {keys} keys in blocks of "
            f"{height} by {width} need {needed}"
        )
    states = np.where(framework.to_numpy(blocks), np.uint8(FULL), np.uint8(EMPTY))
    return from_states(
        framework,
        framework.device(blocks),
        states,
        (height, width),
        (queries, keys),
        lambda batch, head, query, key: blocks[batch, head, query // height, key // width],
    )
