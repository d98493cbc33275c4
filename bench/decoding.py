"""Generation: a few queries over a long cache, whose limit is the memory's bandwidth."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import exattn
from bench import peers, races
from bench.cells import Cell
from bench.machine import Machine
from bench.peers import Attention

# batch, keys, heads, key heads, head size
SHAPES = {
    "cpu": [(1, 512, 12, 12, 64), (8, 4096, 32, 8, 128), (1, 32768, 32, 8, 128), (1, 65536, 8, 1, 128)],
    "cuda": [
        (batch, keys, 32, 8, 128) for batch, keys in ((1, 4096), (1, 131072), (16, 8192), (128, 2048), (64, 32768))
    ],
}
PAGE = 16
Cache = list[Tensor]


def shuffled_table(machine: Machine, batch: int, keys: int, page: int = PAGE) -> Tensor:
    return torch.randperm(batch * keys // page, device=machine.device, dtype=torch.int32).view(batch, -1)


def paged(cache: Tensor, table: Tensor) -> Tensor:
    return cache.view(table.numel(), -1, *cache.shape[2:])[table.flatten().argsort()]


def lengths(machine: Machine, *values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=machine.device)


def over_each(attention: Attention, caches: list[Cache], **options: Any) -> Attention:
    return lambda q: [attention(q, *cache, **options) for cache in caches][-1]


def one_token_each(packed: Attention) -> Attention:
    return lambda q, *cache: packed(q.squeeze(1), *cache)[:, None]


def cells(machine: Machine) -> Iterator[Cell]:
    """PyTorch has no pages, and reads the same tokens without them in both cells."""
    for batch, keys, heads, kv_heads, size in SHAPES[machine.device]:
        cache_bytes = 2 * batch * keys * kv_heads * size * machine.dtype.itemsize
        copies = 1 if machine.device == "cpu" else max(1, min(16, (400 << 20) // cache_bytes))  # to outgrow L2
        caches = [[machine.normal(batch, keys, kv_heads, size) for _ in "kv"] for _ in range(copies)]
        q, used = machine.normal(batch, 1, heads, size), lengths(machine, *[keys] * batch)
        for table in (None, shuffled_table(machine, batch, keys)):
            stores = caches if table is None else [[paged(t, table) for t in cache] for cache in caches]
            contenders = {name: over_each(f, caches) for name, f in peers.pytorch(machine.device, "cudnn").items()}
            others = peers.fa3(machine.device, "flash_attn_with_kvcache", cache_seqlens=used)
            others["exattn"] = partial(exattn.attention, kv_lengths=used)
            contenders |= {name: over_each(f, stores, page_table=table) for name, f in others.items()}
            if table is not None and (
                fork := peers.paged(machine.device, [1] * batch, [keys] * batch, table).get("vllm-fa3")
            ):
                contenders["vllm-fa3"] = over_each(one_token_each(fork), stores)
            name = f"b{batch} n{keys} h{heads}/{kv_heads}{'' if table is None else f' pages of {PAGE}'}"
            yield Cell(name, 0, [q], contenders.copy, bytes_read=copies * cache_bytes)


def compare(machine: Machine, rounds: int, title: str, calls: dict[str, tuple[int, dict[str, Any]]]) -> None:
    """Times calls of exattn, each given as its cache's bytes in use and its arguments, beside the first."""
    makers = {name: races.forward(partial(exattn.attention, **call), []) for name, (_, call) in calls.items()}
    seconds, _ = machine.race(makers, rounds)
    if len(seconds) < len(calls):
        raise SystemExit(f"{title}: exattn did not run every call")
    for name, time in seconds.items():
        rate, speed = calls[name][0] / time, next(iter(seconds.values())) / time
        share = f"{rate / 1e9:7.1f} GB/s, {rate / machine.bandwidth:4.0%} of a copy"
        print(f"{title:26} {name:28} {time * 1e6:9.1f} us  {share}  {speed:5.2f}x", flush=True)


def in_q8_0(name: str, x: Tensor) -> dict[str, Any]:
    """The arguments for ggml's rows, in which each 32 int8 follow their float16 scale."""
    codes, scales = exattn.quantize(x.unflatten(-1, (-1, 32)).flatten(2, 3), torch.int8)
    blocks = torch.cat([scales.half().view(torch.int8), codes], -1).unflatten(2, (x.shape[2], -1))
    scales = blocks[..., :2].view(torch.float16)[..., 0]
    return {name: blocks.flatten(-2)[..., 2:], f"{name}_scale": scales, f"{name}_gap": 2}


def narrow_caches(machine: Machine, rounds: int) -> None:
    batch, keys = (1, 32768) if machine.device == "cpu" else (16, 32768)
    wide = {name: machine.normal(batch, keys, 8, 128) for name in "kv"}
    common = {"q": machine.normal(batch, 1, 32, 128), "kv_lengths": lengths(machine, *[keys] * batch)}
    table = shuffled_table(machine, batch, keys)

    def call(dtype: torch.dtype, per: Any, table: Tensor | None = None) -> tuple[int, dict[str, Any]]:
        cache = {}
        for name, x in wide.items():
            cache[name], cache[f"{name}_scale"] = exattn.quantize(
                x if table is None else paged(x, table), dtype, per=per
            )
        return sum(t.nbytes for t in cache.values()), common | cache | {"page_table": table}

    calls = {
        str(machine.dtype).removeprefix("torch."): (2 * wide["k"].nbytes, common | wide),
        "e4m3, head scales": call(torch.float8_e4m3fn, "head"),
        "int8, head scales": call(torch.int8, "head"),
        "e4m3, head scales, pages": call(torch.float8_e4m3fn, "head", table),
        "e4m3, token scales, pages": call(torch.float8_e4m3fn, "token", table),
    }
    if machine.device == "cpu":
        calls["q8_0"] = 2 * wide["k"].numel() * 34 // 32, common | in_q8_0("k", wide["k"]) | in_q8_0("v", wide["v"])
    compare(machine, rounds, f"8 bits b{batch} n{keys}", calls)


def prefills(machine: Machine, rounds: int) -> None:
    tokens = 512 if machine.device == "cpu" else 8192
    plain, table = {name: machine.normal(1, tokens, 8, 128) for name in "kv"}, shuffled_table(machine, 1, tokens)
    common = {"q": machine.normal(1, tokens, 32, 128), "kv_lengths": lengths(machine, tokens), "causal": True}
    caches = {
        "plain": plain,
        f"pages of {PAGE}": {name: paged(x, table) for name, x in plain.items()} | {"page_table": table},
        "e4m3": {name: x.to(torch.float8_e4m3fn) for name, x in plain.items()},
    }
    calls = {name: (2 * cache["k"].nbytes, common | cache) for name, cache in caches.items()}
    compare(machine, rounds, f"prefill n{tokens}", calls)


def unaligned_caches(machine: Machine, rounds: int) -> None:
    keys = 1024 if machine.device == "cpu" else 8192

    def call(batch: int, queries: int, size: int) -> tuple[int, dict[str, Any]]:
        cache = {name: machine.normal(batch, keys, 8, size) for name in "kv"}
        others = {"q": machine.normal(batch, queries, 32, size), "kv_lengths": lengths(machine, *[keys] * batch)}
        return 2 * cache["k"].nbytes, cache | others

    for batch, queries in ((16, 1), (1, keys // 4)):
        calls = {f"head size {size}": call(batch, queries, size) for size in (104, 100)}
        compare(machine, rounds, f"b{batch} q{queries} n{keys}", calls)


def invariance(machine: Machine, rounds: int) -> None:
    gpu_shapes = [(1, 1, 32768), (64, 1, 4096), (1, 8192, 8192)]
    for batch, queries, keys in [(1, 1, 16384), (1, 512, 512)] if machine.device == "cpu" else gpu_shapes:
        call = {name: machine.normal(batch, keys, 8, 128) for name in "kv"}
        size, call["q"] = 2 * call["k"].nbytes, machine.normal(batch, queries, 32, 128)
        calls = {str(flag): (size, call | {"causal": True, "batch_invariant": flag}) for flag in (False, True)}
        compare(machine, rounds, f"b{batch} q{queries} n{keys}", {f"batch_invariant={n}": c for n, c in calls.items()})


def report(machine: Machine, rounds: int) -> None:
    """What no peer offers. Each line ends with its speed over that of the first line under its title."""
    for part in (narrow_caches, prefills, unaligned_caches, invariance):
        part(machine, rounds)
