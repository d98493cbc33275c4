"""Recognises a BlockMask that is causal or a window, for which the kernels need no tiles."""

from typing import Any

import numpy as np
import torch

from exattn._frameworks.base import Array
from exattn._frameworks.pytorch.score import hoisting
from exattn._frameworks.pytorch.score.graph import DISTANCE, Sizes
from exattn._frameworks.pytorch.score.program import Table
from exattn._frameworks.pytorch.score.reading import Record, read
from exattn._frameworks.pytorch.score.tables import Tables
from exattn._masks import tiling


def _kept_distances(record: Record, queries: int, keys: int) -> Array | None:
    """If mask_mod reads only query - key."""
    try:
        graph, result = read(record, Sizes(1, 1, queries, keys))
    except NotImplementedError:  # torch may still run it
        return None
    if result.reads not in (0, DISTANCE):
        return None
    table = Table(hoisting.along_its_kind(graph, graph.cast(result, torch.bool))[0], None)
    keeps = Tables(graph, [table]).compute(torch.device("cpu"), ())[0].flatten().expand(queries + keys - 1)
    return np.flatnonzero(keeps.numpy()) + 1 - keys


def band_options(
    record: Record, states: Array, block_size: tuple[int, int], lengths: tuple[int, int]
) -> dict[str, Any] | None:
    queries, keys = lengths
    kept = _kept_distances(record, queries, keys)
    if kept is None or not len(kept) or kept[-1] - kept[0] != len(kept) - 1:
        return None
    low, high = int(kept[0]), int(kept[-1])
    rows, columns = (np.arange(0, length, size) for length, size in zip(lengths, block_size, strict=True))
    least = rows[:, None] - (np.minimum(columns + block_size[1], keys) - 1)
    greatest = (np.minimum(rows + block_size[0], queries) - 1)[:, None] - columns
    hides_some, keeps_some = (least < low) | (greatest > high), (greatest >= low) & (least <= high)
    if ((states == tiling.FULL) & hides_some).any() or ((states == tiling.EMPTY) & keeps_some).any():
        return None
    if low == 1 - keys:  # nothing is hidden to the right
        return {"window": None} if high == queries - 1 else {"window": (0, None), "offset": -high}
    return {"causal": True, "offset": -low, "window": None if high == queries - 1 else (high - low, None)}
