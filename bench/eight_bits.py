"""Attention whose queries, keys and values all have 8 bits: its speed, and its error."""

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


def cells(machine: Machine) -> Iterator[Cell]:
    """PyTorch has no FP8 attention, and gets the same values in the machine's type."""
    tokens, heads, lengths = (2048, 4, [2048]) if machine.device == "cpu" else (16384, 16, [4096, 16384])
    for length in lengths:
        inputs = [machine.normal(tokens // length, length, heads, 128).to(torch.float8_e4m3fn) for _ in "qkv"]
        wide = [t.to(machine.dtype) for t in inputs]
        everyone = {
            f"{name}-wide": peers.reading(f, *wide) for name, f in peers.pytorch(machine.device, "cudnn").items()
        }
        everyone |= peers.fa3(machine.device) | {"exattn": exattn.attention}
        for causal in (False, True):
            contenders: dict[str, Attention] = {name: partial(f, causal=causal) for name, f in everyone.items()}
            name, operations = f"e4m3 d128 {'causal' if causal else 'full'} n{length}", 4 * wide[0].numel() * length
            yield Cell(name, operations / (1 + causal), inputs, contenders.copy, tolerance=0.02)


def inputs_with_outliers(machine: Machine) -> dict[str, list[Tensor]]:
    def normal() -> Tensor:
        return machine.normal(1, 1024 if machine.device == "cpu" else 4096, 2, 128, dtype=torch.float32)

    scattered = [normal() + 10 * normal() * (torch.rand_like(normal()) < 0.001) for _ in "qkv"]
    channel, tokens = [normal() for _ in "qkv"], [normal() for _ in "qkv"]
    channel[1][..., 7] += 30
    tokens[2][:, :4] *= 40
    return {
        "one element in 1,000, by N(0, 100)": scattered,
        "one column of k, by 30": channel,
        "four rows of v, 40 times": tokens,
    }


def quantized(inputs: list[Tensor], dtype: torch.dtype, per: Any, hadamard: bool) -> Tensor:
    arguments: dict[str, Any] = {}
    for name, x in zip("qkv", inputs, strict=True):
        pair = exattn.quantize(x, dtype, per=per, hadamard=hadamard and name != "v")
        arguments[name], arguments[f"{name}_scale"] = pair
    return exattn.attention(**arguments)


def report(machine: Machine, rounds: int) -> None:
    """What finer scales and the Hadamard rotation each gain: the output's relative error against float64."""
    for title, inputs in inputs_with_outliers(machine).items():
        q, k, v = inputs
        exact = peers.standard(q.double(), k.double(), v.double())
        wide = exattn.attention(q.bfloat16(), k.bfloat16(), v.bfloat16())
        print(f"outliers: {title}; bfloat16 has {races.distance(wide, exact):.4f}")
        for name, dtype in (("e4m3", torch.float8_e4m3fn), ("int8", torch.int8)):
            for hadamard in (False, True):
                outs = {per: quantized(inputs, dtype, per, hadamard) for per in ("tensor", 128, "token")}
                figures = (f"per {per} {races.distance(out, exact):.4f}" for per, out in outs.items())
                print(f"    {name} {'rotated' if hadamard else 'plain  '}", *figures, sep="  ", flush=True)
