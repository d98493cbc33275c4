"""Reads Transformers' mask functions as one run of keys for each query."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

MaskFunction = Callable[..., Any]  # of (batch, head, query, key)

CAUSAL, FULL = "causal_mask_function", "bidirectional_mask_function"
CAUSAL_WINDOW = {"and_masks", CAUSAL, "sliding_window_overlay"}
_LOCAL = {"sliding_window_overlay", "sliding_window_bidirectional_overlay"}
# Each of these, and so their conjunction, keeps a run of keys around the query's own.
_RUNS = {FULL, "chunked_overlay", "packed_sequence_mask_function", "remap_positions_for_packed_sequence"}
_RUNS |= CAUSAL_WINDOW | _LOCAL
_FILE = masking_utils.causal_mask_function.__code__.co_filename


def terms_of(function: Any) -> Iterator[str]:
    """The names of Transformers' functions that this one was made from. torch.compile shows only the outermost."""
    if not isinstance(function, FunctionType) or function.__code__.co_filename != _FILE:
        yield "another"
        return
    yield function.__code__.co_qualname.partition(".")[0]
    for cell in () if is_dynamo_compiling() else function.__closure__ or ():
        held = cell.cell_contents
        for term in held if isinstance(held, tuple) else (held,):
            if callable(term):
                yield from terms_of(term)


class _Unions(TorchFunctionMode):
    def __init__(self) -> None:
        self.found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found = self.found or func in (Tensor.__or__, Tensor.bitwise_or)
        return func(*args, **kwargs or {})


def keeps_runs(keeps: MaskFunction, terms: set[str], reach: int | None, device: torch.device) -> bool:
    if not terms <= _RUNS or (reach is None and terms & _LOCAL):
        return False
    if not is_dynamo_compiling():
        return True
    # An overlay hidden in a conjunction shows itself by the union that it takes.
    index, unions = torch.zeros(1, dtype=torch.int64, device=device), _Unions()
    with unions:
        keeps(index, index, index, index)
    return not unions.found


def runs(keeps: MaskFunction, batch: int, positions: Tensor, rows: Tensor, reach: int | None) -> tuple[Tensor, Tensor]:
    """A run ends where a key does not see its neighbour, or about `reach` keys away. `rows` index `positions`."""
    count = positions.shape[0]
    index, sequences = torch.arange(count, device=rows.device), torch.arange(batch, device=rows.device)[:, None]

    def sees(query: Tensor, key: Tensor) -> Tensor:
        inside = key.clamp(0, count - 1)
        seen: Tensor = keeps(sequences, 0, positions[query], positions[inside])
        return (seen & (key == inside)).expand(batch, -1)

    start = index.masked_fill(sees(index[None], index[None] - 1), 0).cummax(1).values[:, rows]
    last = index.masked_fill(sees(index[None], index[None] + 1), count).flip(1).cummin(1).values.flip(1)[:, rows]
    rows = rows[None]
    if reach is not None:
        start = start.maximum(rows - reach + (~sees(rows, rows - reach)).long())
        last = last.minimum(rows + reach - (~sees(rows, rows + reach)).long())
    if is_dynamo_compiling():  # where the terms are hidden
        beyond = sees(rows, start - 1) | sees(rows, last + 1)
        torch._assert_async(~beyond.any(), "exattn cannot read this mask inside torch.compile; build it outside")
    return start, last + 1
