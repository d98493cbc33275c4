"""A step of a latent model, cut in two: requests that attend to the cache as it is, and long chunks of prompts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from exattn.vllm._step import Step

# At DeepSeek's sizes, expanding a key costs as much as 170 queries save by it.
MOST_ABSORBED_QUERIES = 128


@dataclass
class Piece:
    """As many of the prompts' keys, laid end to end, as may be expanded at once."""

    pages: Tensor
    rows: Tensor
    cu_seqlens: Tensor
    cu_seqlens_k: Tensor
    offset: Tensor


@dataclass
class LatentStep:
    """vLLM's layer reads all fields but the last."""

    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    decode: Step
    prefill: None = None  # so vLLM plans no prefill of its own
    pieces: list[Piece] = field(default_factory=list)


def absorbed(step: Step) -> LatentStep:
    return LatentStep(step.num_actual_tokens, step.seq_lens.shape[0], step.num_actual_tokens, 0, step)


def _pieces(step: Step, first: int, keys: int, page_size: int, most_keys: int) -> Iterator[Piece]:
    """Of the requests from `first` on. `keys` may be more than they have."""
    lengths, table = step.seq_lens[first:], step.block_table[first:]
    cu_seqlens = step.query_start_loc[first:] - step.query_start_loc[first]
    bounds = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    starts, earlier = bounds[:-1], lengths - cu_seqlens.diff()
    for start in range(0, keys, most_keys):
        end = min(start + most_keys, keys)
        numbers = torch.arange(start, end, dtype=torch.int32, device=table.device).minimum(bounds[-1] - 1)
        requests = torch.searchsorted(bounds[1:], numbers, right=True)
        positions = (numbers - starts[requests]).long()
        pages, rows = table[requests, positions // page_size].long(), positions % page_size
        yield Piece(pages, rows, cu_seqlens, bounds.clamp(start, end) - start, earlier - (start - starts).clamp(min=0))


def split(
    step: Step, offsets: Sequence[int], lengths: Sequence[int], most_queries: int, page_size: int, most_keys: int
) -> LatentStep:
    """`offsets` and `lengths` are the host's copies, and a length may be too large. Short requests come first."""
    long = (n for n, (start, end) in enumerate(itertools.pairwise(offsets)) if end - start > most_queries)
    if (first := next(long, None)) is None:
        return absorbed(step)
    decode = replace(
        step,
        num_actual_tokens=offsets[first],
        query_start_loc=step.query_start_loc[: first + 1],
        seq_lens=step.seq_lens[:first],
        block_table=step.block_table[:first],
    )
    pieces = list(_pieces(step, first, sum(lengths[first:]), page_size, most_keys))
    return LatentStep(step.num_actual_tokens, first, offsets[first], len(lengths) - first, decode, pieces=pieces)
