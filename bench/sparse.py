"""Keys that each token chooses, over a latent cache, as in DeepSeek's sparse attention."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import exattn
from bench import latent, peers
from bench.cells import Cell
from bench.latent import SCALE, SIZE, VALUE_SIZE
from bench.machine import Machine
from bench.peers import Attention

CHOSEN = {"cpu": 512, "cuda": 2048}
# queries, keys, heads
SHAPES = {"cpu": [(64, 4096, 128)], "cuda": [(4096, 32768, 128), (4096, 32768, 64), (128, 131072, 128)]}
DECODES = {"cpu": (2, 128), "cuda": (64, 128)}  # batch, heads


def choose(machine: Machine, queries: int, keys: int) -> Tensor:
    return torch.rand(queries, keys, device=machine.device).topk(CHOSEN[machine.device]).indices.int()


def gathered(rows: Tensor, chosen: Tensor, q: Tensor) -> Tensor:
    """Standard attention over a copy of each token's keys."""
    return latent.standard(q.view(len(chosen), 1, -1, SIZE), rows[chosen]).view(*q.shape[:3], -1)


def prefill(machine: Machine, queries: int, keys: int, heads: int) -> Cell:
    """FlashAttention-3 takes each token as a sequence, and its keys as pages of one, as vLLM calls it."""
    cache, chosen = machine.normal(1, keys, 1, SIZE), choose(machine, queries, keys)
    contenders: dict[str, Attention] = {"standard": partial(gathered, cache.view(keys, SIZE), chosen)}
    contenders |= latent.fa3(machine.device, cache.view(keys, 1, 1, SIZE), chosen, 1)
    if module := peers.flash_mla(machine.device):
        contenders["flashmla"] = lambda q: module.flash_mla_sparse_fwd(q[0], cache[0], chosen[:, None], SCALE)[0][None]
    contenders["exattn"] = partial(
        exattn.attention, k=cache, v=cache[..., :VALUE_SIZE], key_indices=chosen[None, :, None], scale=SCALE
    )
    operations, q = 2 * chosen.numel() * heads * (SIZE + VALUE_SIZE), machine.normal(1, queries, heads, SIZE)
    return Cell(f"q{queries} n{keys} h{heads}", operations, [q], contenders.copy)


def decode(machine: Machine, batch: int, heads: int) -> Cell:
    """From rows of 656 bytes. The peers get slots in the pool, where exattn gets positions and reads the table."""
    (pool, paged), keys = latent.cache_of(machine, batch), latent.KEYS[machine.device]
    rows, chosen = latent.in_656_bytes(pool), choose(machine, batch, keys)
    slots = paged["page_table"].gather(1, chosen.long() // latent.PAGE) * latent.PAGE + chosen % latent.PAGE
    cache = latent.views(rows, pool.dtype)
    pool[..., :VALUE_SIZE] = cache["k"].float() * cache["k_scale"].repeat_interleave(128, -1)
    contenders: dict[str, Attention] = {
        "standard": partial(gathered, pool.view(-1, SIZE), slots),
        **latent.flash_mla(machine.device, rows, None, None, is_fp8_kvcache=True, indices=slots[:, None]),
        "exattn": partial(exattn.attention, **cache, **paged, key_indices=chosen[:, None, None], scale=SCALE),
    }
    operations, q = 2 * chosen.numel() * heads * (SIZE + VALUE_SIZE), machine.normal(batch, 1, heads, SIZE)
    return Cell(f"decode b{batch} n{keys} h{heads} e4m3", operations, [q], contenders.copy)


def cells(machine: Machine) -> Iterator[Cell]:
    for shape in SHAPES[machine.device]:
        yield prefill(machine, *shape)
    yield decode(machine, *DECODES[machine.device])


def report(machine: Machine, rounds: int) -> None:
    """The backward pass, which no peer has. Its rate counts five products for each named pair."""
    queries, keys, heads = SHAPES[machine.device][0]
    q, k = machine.normal(1, queries, heads, SIZE), machine.normal(1, keys, 1, SIZE)
    d_out, v = machine.normal(1, queries, heads, VALUE_SIZE), k[..., :VALUE_SIZE]
    chosen = choose(machine, queries, keys)[None, :, None]
    out, lse = exattn.attention(q, k, v, key_indices=chosen, return_lse=True)
    turn = machine.timer(lambda: lambda: exattn.backward(d_out, q, k, v, out, lse, key_indices=chosen)).turn
    seconds, (unit, per_unit) = statistics.median(turn() for _ in range(rounds)), machine.rate_unit
    rate = 2 * chosen.numel() * heads * (3 * SIZE + 2 * VALUE_SIZE) / seconds / per_unit
    print(f"backward q{queries} n{keys} h{heads} {seconds * 1e3:9.2f} ms {rate:7.1f} {unit}", flush=True)
