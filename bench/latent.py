"""Decoding from DeepSeek's latent cache: one key head of 576 columns, whose first 512 are also the values."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import exattn
from bench import decoding, peers
from bench.cells import Cell
from bench.machine import Machine
from bench.models import pairs
from bench.peers import Attention

SIZE, VALUE_SIZE, PAGE, SCALE = 576, 512, 64, 192**-0.5
KEYS = {"cpu": 4096, "cuda": 8192}
# batch, tokens of each sequence, heads
SHAPES = {
    "cpu": [(2, 1, 16), (2, 1, 128), (2, 2, 128)],
    "cuda": [(64, 1, 16), (64, 1, 64), (64, 1, 128), (64, 2, 128), (4, 1, 128)],
}


def cache_of(machine: Machine, batch: int) -> tuple[Tensor, dict[str, Any]]:
    """A pool, and the keywords that describe it."""
    keys = KEYS[machine.device]
    table, lengths = decoding.shuffled_table(machine, batch, keys, PAGE), decoding.lengths(machine, *[keys] * batch)
    return machine.normal(table.numel(), PAGE, 1, SIZE), {"page_table": table, "kv_lengths": lengths}


def in_656_bytes(pool: Tensor) -> Tensor:
    """vLLM's and FlashMLA's rows: 512 e4m3, a float32 scale for each 128 of those, and 64 rotary columns."""
    codes, scales = exattn.quantize(pool[..., 0, :VALUE_SIZE].unflatten(-1, (4, 128)), torch.float8_e4m3fn)
    parts = (codes, scales, pool[..., VALUE_SIZE:].contiguous())
    return torch.cat([part.flatten(2).view(torch.uint8) for part in parts], -1)[:, :, None]


def views(rows: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments that read such rows in place."""
    k, scale = rows[..., :512].view(torch.float8_e4m3fn), rows[..., 512:528].view(torch.float32)
    return {"k": k, "v": k, "k_scale": scale, "v_scale": scale, "k_tail": rows[..., 528:].view(dtype)}


def standard(q: Tensor, keys: Tensor, added: Tensor | float = 0.0) -> Tensor:
    """Two batched products, with all of a sequence's tokens and heads as the rows."""
    scores = ((q * SCALE).flatten(1, 2) @ keys.mT).unflatten(1, q.shape[1:3]) + added
    return (scores.softmax(-1).flatten(1, 2) @ keys[..., :VALUE_SIZE]).unflatten(1, q.shape[1:3])


def fa3(device: str, pool: Tensor, table: Tensor, tokens: int) -> dict[str, Attention]:
    """They take the rotary columns as the queries and keys, and the others' queries as `qv`."""

    def call(attention: Attention, q: Tensor) -> Tensor:
        (qv, rotary), (v, k) = (t.split(VALUE_SIZE, -1) for t in (q.flatten(0, 1), pool))
        return attention(rotary, k, v, qv=qv, softmax_scale=SCALE).unflatten(0, q.shape[:2])

    found = peers.paged(device, [tokens] * len(table), [table.shape[1] * pool.shape[1]] * len(table), table)
    return {name: partial(call, attention) for name, attention in found.items()}


def flash_mla(device: str, *cache: Tensor | None, **options: Any) -> dict[str, Attention]:
    """Its first call makes a plan, which an engine shares among its layers. So that is not timed."""
    if not (module := peers.flash_mla(device)):
        return {}
    call, plan = partial(module.flash_mla_with_kvcache, softmax_scale=SCALE, **options), module.get_mla_metadata()[0]
    return {"flashmla": lambda q: call(q, *cache, VALUE_SIZE, plan)[0]}


def cells(machine: Machine) -> Iterator[Cell]:
    """Standard attention has no pages, and reads the same tokens without them."""
    device, keys = machine.device, KEYS[machine.device]
    for batch, tokens, heads in SHAPES[device]:
        pool, paged = cache_of(machine, batch)
        table, lengths = paged.values()
        causal = torch.where(peers.in_window(tokens, keys, peers.CAUSAL), 0, -torch.inf)[:, None].to(pool)
        contenders: dict[str, Attention] = {
            "standard": partial(standard, keys=pool[table].view(batch, keys, SIZE), added=causal),
            **fa3(device, pool, table, tokens),
            **flash_mla(device, pool, table, lengths, causal=True),
            "exattn": partial(exattn.attention, k=pool, v=pool[..., :VALUE_SIZE], causal=True, scale=SCALE, **paged),
        }
        operations = 2 * batch * heads * pairs(tokens, keys) * (SIZE + VALUE_SIZE)
        q = machine.normal(batch, tokens, heads, SIZE)
        yield Cell(f"b{batch} q{tokens} n{keys} h{heads}", operations, [q], contenders.copy)


def report(machine: Machine, rounds: int) -> None:
    """Each kind of cache, beside the first."""
    batch, _, heads = SHAPES[machine.device][0]
    (pool, paged), q = cache_of(machine, batch), machine.normal(batch, 1, heads, SIZE)
    wide, narrow = ({"k": k, "v": k[..., :VALUE_SIZE]} for k in (pool, pool.to(torch.float8_e4m3fn)))
    caches = {"wide": wide, "e4m3": narrow, "e4m3, scales, tail": views(in_656_bytes(pool), pool.dtype)}
    calls = {
        name: (sum(t.nbytes for part, t in cache.items() if part.startswith("k")), cache | paged | {"q": q})
        for name, cache in caches.items()
    }
    decoding.compare(machine, rounds, f"latent b{batch} n{KEYS[machine.device]} h{heads}", calls)
