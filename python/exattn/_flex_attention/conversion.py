"""Converts a BlockMask's tables once, since that waits for the device, and its mask function as often as needed."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakTensorKeyDictionary

from exattn import _native
from exattn._flex_attention.band import band_options
from exattn._frameworks.pytorch.framework import FRAMEWORK
from exattn._frameworks.pytorch.score.reading import Record, replay, symbols_read
from exattn._frameworks.pytorch.score.tables import keep_for_graphs
from exattn._masks import flex, tiling

_MOST_KEPT = 8  # for one BlockMask


class Request(NamedTuple):
    record: Record  # of mask_mod
    batch: int
    heads: int
    lengths: tuple[int, int]
    block_size: tuple[int, int]

    def tile_counts(self, tables: Sequence[Tensor]) -> tuple[int, ...]:
        """Where the tables broadcast, mask_mod still gets each sequence's and each head's own index."""
        planes, read = list(tiling.four_axes(tables[1], "block_mask.kv_indices").shape[:2]), symbols_read(self.record)
        for axis, (name, size) in enumerate((("sequences", self.batch), ("heads", self.heads))):
            if planes[axis] not in (1, size):
                raise ValueError(f"block_mask is for {planes[axis]} {name}, but query has {size}")
            planes[axis] = size if 1 + axis in read else planes[axis]
        return (*planes, *(-(-length // _native.MASK_TILE) for length in self.lengths))


def _contents(tables: Sequence[Tensor]) -> Tensor:
    return torch.cat([table.flatten() for table in tables])


def _stamp(tables: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [(table.shape, None if table.is_inference() else (id(table), table._version)) for table in tables]


class Conversion:
    def __init__(self, request: Request, tables: Sequence[Tensor]) -> None:
        self._request, self._stamp, self._contents = request, _stamp(tables), _contents(tables)
        device, (record, _, _, lengths, block_size) = tables[0].device, request
        batch, heads, *_ = request.tile_counts(tables)
        tiling.refuse_past_limits(batch, heads, *lengths)
        self._states = flex.block_states(tables, block_size, lengths).expand(batch, heads, -1, -1)
        states = FRAMEWORK.to_numpy(self._states)
        self._known = tiling.states_of_tiles(states, block_size, lengths)
        self.band: dict[str, Any] | None = None  # options that stand for the whole mask
        if not record[2]:
            self.band = band_options(record, states, block_size, lengths)
            return
        self._partial = [indices for _, indices in tiling.partial_tiles(FRAMEWORK, device, self._known, *lengths)]
        is_partial = self._known == tiling.PARTIAL
        others = np.where(self._known == tiling.FULL, _native.TILE_FULL, _native.TILE_EMPTY)
        tiles = np.where(is_partial, is_partial.cumsum().reshape(is_partial.shape) - 1, others)
        self._tiles = FRAMEWORK.move(tiles.astype(np.int32), device)
        self._numbers = FRAMEWORK.move(np.arange(is_partial.sum(), dtype=np.int32).reshape(-1, 1, 1, 1), device)

    def is_of(self, tables: Sequence[Tensor], may_wait: bool) -> bool:
        """PyTorch does not count every write, nor any to an inference tensor, nor those between a graph's replays."""
        if _stamp(tables) != self._stamp:
            return False
        if tables[0].is_cpu or (may_wait and any(table.is_inference() for table in tables)):
            return torch.equal(_contents(tables), self._contents)
        is_same = (_contents(tables) == self._contents).all()
        torch._assert_async(is_same, "the tables of block_mask have changed since exattn.flex_attention read them")
        return True

    def _keeps(self, tensors: Sequence[Tensor]) -> tiling.Keeps:
        record, block_size = self._request.record, self._request.block_size
        keeps = flex.on_tiles(functools.partial(replay, record, tensors, None))
        are_whole_tiles = not any(size % _native.MASK_TILE for size in block_size)
        return keeps if are_whole_tiles else flex.in_partial_blocks(keeps, self._states, block_size)

    @functools.cached_property
    def _fixed(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            return tiling.resolve(FRAMEWORK, self._states.device, self._keeps(()), self._known, *self._request.lengths)[
                2:
            ]

    def tiles_and_bits(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """If mask_mod reads tensors, it runs again, without a wait."""
        with _disable_current_modes(), torch.no_grad():
            if not tensors:
                return self._fixed
            keeps, start = self._keeps(tensors), 0
            bits = self._tiles.new_empty((len(self._numbers), *tiling.BITS_SHAPE))
            for indices in self._partial:
                dense = tiling.evaluate(FRAMEWORK, keeps, indices)
                _native.build_block_mask(FRAMEWORK.handle, dense, self._numbers[start : start + len(dense)], bits)
                start += len(dense)
            return self._tiles, bits


_CONVERSIONS = WeakTensorKeyDictionary()  # by kv_indices, and then by the request


def converted(request: Request, tables: Sequence[Tensor]) -> Conversion:
    is_capturing = tables[0].is_cuda and torch.cuda.is_current_stream_capturing()
    kept: dict[Request, Conversion] = _CONVERSIONS.setdefault(tables[1], {})
    with _disable_current_modes():
        conversion = kept.get(request)
        if conversion is None or not conversion.is_of(tables, may_wait=not is_capturing):
            if is_capturing:
                raise NotImplementedError(
                    "block_mask is new or has changed, and a capture cannot read it; make this call once before"
                )
            if len(kept) == _MOST_KEPT:
                kept.clear()
            with torch.inference_mode(False):
                conversion = kept[request] = Conversion(request, tables)
    if is_capturing:
        keep_for_graphs(conversion)
    return conversion
