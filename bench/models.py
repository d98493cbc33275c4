"""One layer's attention as today's models are trained, and not as papers measure."""

import random
from collections.abc import Iterator
from functools import partial

import torch

import exattn
from bench import peers
from bench.cells import Cell, Shape, of_shape
from bench.machine import Machine
from bench.peers import CAUSAL, Attention, Window

SHORTER = {"cpu": 8, "cuda": 1}  # by how many times, where lengths vary
SHAPES: dict[str, Shape] = {
    "one shard n2048 h8/1 d128": (1, 2048, 2048, 8, 1, 128, 128, True),
    "one shard n8192 h8/1 d128": (1, 8192, 8192, 8, 1, 128, 128, True),
    "n4096 h28/4 d128": (1, 4096, 4096, 28, 4, 128, 128, True),
    "n8192 h16/2 d256": (1, 8192, 8192, 16, 2, 256, 256, True),
    "image n4608 h24 d128": (1, 4608, 4608, 24, 24, 128, 128, False),
    "video n32760 h12 d128": (1, 32760, 32760, 12, 12, 128, 128, False),
    "short n128 h12 d64": (256, 128, 128, 12, 12, 64, 64, False),
    "n512 h12 d32": (64, 512, 512, 12, 12, 32, 32, False),
    "64 latents over 262144 h4": (1, 64, 262144, 4, 4, 64, 64, False),
    "16 tokens b16384 h4": (16384, 16, 16, 4, 4, 64, 64, False),
}
# batch, tokens, heads, head size
BIASED_SHAPES = {"window bias": (8192, 64, 3, 32), "pair bias": (384, 384, 4, 32), "learned bias": (8, 1024, 16, 64)}


def skewed(count: int, median: int, most: int) -> list[int]:
    """Lengths as requests have them, the same in every run."""
    draw = random.Random(count)
    return [min(most, 1 + int(median * draw.lognormvariate(0, 0.8))) for _ in range(count)]


def shortened(machine: Machine, lengths: list[int]) -> list[int]:
    return [-(-length // SHORTER[machine.device]) for length in lengths]


def pairs(queries: int, keys: int, window: Window = CAUSAL) -> int:
    """How many a window keeps, with the last query at the last key."""
    (left, right), position = window, torch.arange(keys - queries, keys)
    first = (position - (keys if left is None else left)).clamp(min=0)
    return int(((position + right).clamp(max=keys - 1) - first + 1).sum())


def packed(
    machine: Machine, name: str, lengths: list[int], heads: int, kv_heads: int, size: int, window: Window
) -> Cell:
    device, lengths = machine.device, shortened(machine, lengths)
    contenders = peers.packed_pytorch(device, lengths, lengths, window) | peers.packed_fa3(device, lengths, window)
    contenders["exattn"] = partial(exattn.attention, cu_seqlens=peers.offsets(device, lengths), window=window)
    inputs = [machine.normal(sum(lengths), count, size) for count in (heads, kv_heads, kv_heads)]
    return Cell(name, 4 * heads * size * sum(pairs(n, n, window) for n in lengths), inputs, contenders.copy)


def windowed(machine: Machine, width: int, heads: int, kv_heads: int, size: int) -> Cell:
    device, (tokens,), window = machine.device, shortened(machine, [8192]), (width - 1, 0)
    contenders = {n: peers.batched(f) for n, f in peers.packed_pytorch(device, [tokens], [tokens], window).items()}
    contenders |= peers.fa3(device, window_size=window) | {"exattn": partial(exattn.attention, window=window)}
    inputs = [machine.normal(1, tokens, count, size) for count in (heads, kv_heads, kv_heads)]
    name = f"window {width} h{heads}/{kv_heads} d{size}"
    return Cell(name, 4 * heads * size * pairs(tokens, tokens, window), inputs, contenders.copy)


def biased(machine: Machine, name: str, batch: int, tokens: int, heads: int, size: int) -> Cell:
    """The batch shares the bias, which is an input and so gets its gradient."""

    def with_bias(attention: Attention) -> Attention:
        return lambda q, k, v, bias, **options: attention(q, k, v, bias=bias, **options)

    everyone = peers.pytorch(machine.device, "cudnn", "efficient") | {"exattn": exattn.attention}
    contenders, (batch,) = {n: with_bias(f) for n, f in everyone.items()}, shortened(machine, [batch])
    inputs = [*(machine.normal(batch, tokens, heads, size) for _ in "qkv"), machine.normal(1, heads, tokens, tokens)]
    return Cell(f"{name} n{tokens} h{heads} d{size}", 4 * inputs[0].numel() * tokens, inputs, contenders.copy)


def cells(machine: Machine) -> Iterator[Cell]:
    yield packed(machine, "packed chat h32/8 d128", skewed(48, 250, 2048), 32, 8, 128, CAUSAL)
    yield packed(machine, "packed encoder h12 d64 window 64+64", skewed(160, 150, 1024), 12, 12, 64, (64, 64))
    yield windowed(machine, 128, 64, 8, 64)
    yield windowed(machine, 1024, 16, 8, 256)
    for name, shape in SHAPES.items():
        yield of_shape(machine, name, shape, peers.fastest(machine.device))
    for name, sizes in BIASED_SHAPES.items():
        yield biased(machine, name, *sizes)
