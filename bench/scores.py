"""Functions of the score, under a causal mask, against compiled FlexAttention."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

import exattn
from bench import peers
from bench.cells import Cell, is_causal
from bench.machine import Machine
from bench.peers import Attention

Score: TypeAlias = Callable[..., Tensor]

SHAPES = {"cpu": (1, 2048, 4, 128), "cuda": (4, 4096, 16, 128)}  # batch, tokens, heads and head size


def cell(machine: Machine, name: str, score_of: Callable[..., Score], *trained: Tensor) -> Cell:
    """`score_of` makes the function from the tensors that are trained with it."""
    shape = SHAPES[machine.device]

    def scored(attention: Attention) -> Attention:
        return lambda q, k, v, *tables, **options: attention(q, k, v, score=score_of(*tables), **options)

    def contenders() -> dict[str, Attention]:
        stages = {"bwd_num_stages": 2} if trained else {}  # its usual three then outgrow shared memory
        flex = peers.flex(is_causal, shape[1], machine.device, **stages)
        return {"flex": scored(flex), "exattn": scored(partial(exattn.attention, causal=True))}

    inputs = [*(machine.normal(*shape) for _ in "qkv"), *trained]
    without = "backward" if machine.device == "cpu" else "forward" if trained else ""
    return Cell(name, 2 * inputs[0].numel() * shape[1], inputs, contenders, without=without)


def common(machine: Machine) -> Iterator[Cell]:
    """Those that models use."""
    batch, tokens, heads, _ = SHAPES[machine.device]
    normal = partial(machine.normal, dtype=torch.float32)
    table, pairs = normal(heads, 2 * tokens), normal(32, 32)
    gates = -normal(batch, heads, tokens).abs().cumsum(-1) / 256
    buckets = torch.randint(32, (batch, tokens), device=machine.device)

    def relative(table: Tensor) -> Score:
        return lambda s, b, h, i, j: s + table[h, i - j + tokens]

    yield cell(machine, "distance", lambda: lambda s, b, h, i, j: s + (j - i) * torch.exp2(-(h + 1) / 2))
    yield cell(machine, "relative table", partial(relative, table))
    yield cell(machine, "forget gate", lambda: lambda s, b, h, i, j: s + gates[b, h, i] - gates[b, h, j])
    yield cell(machine, "pair of buckets", lambda: lambda s, b, h, i, j: s * 1.5 + pairs[buckets[b, i], buckets[b, j]])
    if machine.device != "cpu":
        yield cell(machine, "trained table", relative, table)


def interpreted(machine: Machine) -> Iterator[Cell]:
    """Two that have no fast form."""
    yield cell(machine, "fading", lambda: lambda s, b, h, i, j: s * torch.exp((j - i) / 1024))
    yield cell(machine, "gated", lambda: lambda s, b, h, i, j: s * torch.sigmoid(s))
