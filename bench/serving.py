"""Steps of an engine that batches continuously: packed queries over a shuffled pool of pages."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import exattn
from bench import decoding, peers
from bench.cells import Cell
from bench.machine import Machine
from bench.models import pairs, shortened, skewed


class Step(NamedTuple):
    queries: list[int]
    keys: list[int]
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    page: int = 16
    dtype: torch.dtype | None = None  # of the queries and the cache


PROMPTS, WAITING = skewed(24, 400, 4096), skewed(127, 2000, 16384)
STEPS = {
    "prefill n8192": Step([8192], [8192]),
    "prefill n8192 pages of 256": Step([8192], [8192], page=256),
    "prefill 24 prompts": Step(PROMPTS, PROMPTS),
    "chunk 512 of 32768": Step([512], [32768]),
    "chunk 2048 and 127 decodes": Step([2048] + [1] * 127, [6144, *WAITING]),
    "chunk 64 of 131072 and 31 decodes": Step([64] + [1] * 31, [131072] + [512] * 31),
    "127 decodes": Step([1] * 127, WAITING),
    "127 decodes h64/4": Step([1] * 127, WAITING, 64, 4),
    "127 decodes h16/2 d256": Step([1] * 127, WAITING, 16, 2, 256),
    "127 drafts of 4 h64/8": Step([4] * 127, WAITING, 64),
    "e4m3 prefill n8192": Step([8192], [8192], dtype=torch.float8_e4m3fn),
    "e4m3 127 decodes": Step([1] * 127, WAITING, dtype=torch.float8_e4m3fn),
    "e4m3 127 drafts of 4 h64/8": Step([4] * 127, WAITING, 64, dtype=torch.float8_e4m3fn),
}


def table_of(machine: Machine, counts: list[int]) -> Tensor:
    """Deals the pages of a pool to sequences that need so many each."""
    pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    return torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(machine.device)


def cell(machine: Machine, name: str, step: Step) -> Cell:
    """PyTorch has neither pages nor 8 bits, and gets the same values packed, in the machine's type."""
    device, queries, keys = machine.device, shortened(machine, step.queries), shortened(machine, step.keys)
    counts, dtype = [-(-n // step.page) for n in keys], step.dtype or machine.dtype
    table, lengths = table_of(machine, counts), decoding.lengths(machine, *keys)
    q = machine.normal(sum(queries), step.heads, step.size).to(dtype)
    pools = [machine.normal(sum(counts), step.page, step.kv_heads, step.size).to(dtype) for _ in "kv"]
    slots = (table[..., None] * step.page + torch.arange(step.page, device=device)).flatten(1)
    used = slots[torch.arange(slots.shape[1], device=device) < lengths[:, None]]
    unpaged = [q.to(machine.dtype), *(pool.to(machine.dtype).flatten(0, 1)[used] for pool in pools)]

    pytorch = peers.packed_pytorch(device, queries, keys, peers.CAUSAL)
    contenders = {n: peers.reading(f, *unpaged) for n, f in pytorch.items()} | peers.paged(device, queries, keys, table)
    contenders["exattn"] = partial(
        exattn.attention, cu_seqlens=peers.offsets(device, queries), kv_lengths=lengths, page_table=table, causal=True
    )
    return Cell(name, 4 * step.heads * step.size * sum(map(pairs, queries, keys)), [q, *pools], contenders.copy)


def cells(machine: Machine) -> Iterator[Cell]:
    return (cell(machine, name, step) for name, step in STEPS.items())
