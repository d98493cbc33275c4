"""Functions of the score, under a causal mask: four that models use, and two that have no fast form."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

import exattn
from bench import peers, races
from bench.cells import Cell
from bench.machine import Machine

Score: TypeAlias = Callable[..., Tensor]

SHAPES = {"cpu": (1, 2048, 4, 128), "cuda": (4, 4096, 16, 128)}  # batch, tokens, heads and head size
CHECKED_ROWS = 64
INTERPRETED: dict[str, Score] = {
    "fading": lambda s, b, h, i, j: s * torch.exp((j - i) / 1024),
    "gated": lambda s, b, h, i, j: s * torch.sigmoid(s),
}


def common(machine: Machine) -> dict[str, Score]:
    batch, tokens, heads, _ = SHAPES[machine.device]
    normal = partial(machine.normal, dtype=torch.float32)
    relative, pairs, gates = (
        normal(heads, 2 * tokens),
        normal(32, 32),
        -normal(batch, heads, tokens).abs().cumsum(-1) / 256,
    )
    buckets = torch.randint(32, (batch, tokens), device=machine.device)
    return {
        "distance": lambda s, b, h, i, j: s + (j - i) * torch.exp2(-(h + 1) / 2),
        "relative table": lambda s, b, h, i, j: s + relative[h, i - j + tokens],
        "forget gate": lambda s, b, h, i, j: s + gates[b, h, i] - gates[b, h, j],
        "pair of buckets": lambda s, b, h, i, j: s * 1.5 + pairs[buckets[b, i], buckets[b, j]],
    }


def last_rows(score: Score, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In float64."""
    batch, head, key = (torch.arange(q.shape[axis], device=q.device) for axis in (0, 2, 1))
    query = key[-CHECKED_ROWS:, None]
    scores = torch.einsum("bqhd,bkhd->bhqk", q[:, -CHECKED_ROWS:].double(), k.double()) * q.shape[-1] ** -0.5
    scores = score(scores, batch.view(-1, 1, 1, 1), head.view(-1, 1, 1), query, key).where(key <= query, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double())


def _inputs(machine: Machine) -> tuple[list[Tensor], float]:
    """And the operations of a forward pass."""
    shape = SHAPES[machine.device]
    inputs = [machine.normal(*shape) for _ in "qkv"]
    return inputs, 2 * inputs[0].numel() * shape[1]


def rates(machine: Machine, rounds: int, functions: dict[str, Score]) -> None:
    (q, k, v), operations = _inputs(machine)
    makers = {
        n: races.forward(partial(exattn.attention, causal=True, score=f), (q, k, v)) for n, f in functions.items()
    }
    seconds, results = machine.race(makers, rounds)
    unit, per_unit = machine.rate_unit
    for name, score in functions.items():
        if name not in seconds:
            raise SystemExit(f"{name}: exattn did not run")
        error = races.distance(results[name][0][:, -CHECKED_ROWS:], last_rows(score, q, k, v))
        if error > (1e-4 if machine.dtype == torch.float32 else 0.02):
            raise SystemExit(f"{name}: exattn does not agree with float64, by {error:.2g}")
        path, rate = exattn.explain(q, k, v, causal=True, score=score).score_path, operations / seconds[name] / per_unit
        print(f"forward  {name:15} d{q.shape[-1]} causal n{q.shape[1]}  {rate:6.1f} {unit}  {path}", flush=True)


def interpreted(machine: Machine, rounds: int) -> None:
    rates(machine, rounds, INTERPRETED)


def report(machine: Machine, rounds: int) -> None:
    """On the CPU they race compiled FlexAttention. On a GPU they run alone, which needs no compiler."""
    if machine.device != "cpu":
        rates(machine, rounds, common(machine))
        return
    (inputs, operations), ratios = _inputs(machine), []
    for name, score in common(machine).items():
        contenders: dict[str, peers.Attention] = {
            "flex": peers.flex(lambda b, h, i, j: j <= i, inputs[0].shape[1], score, "cpu"),
            "exattn": partial(exattn.attention, causal=True, score=score),
        }
        ratios.append(
            races.score(machine, "scores", Cell(name, operations, inputs, contenders.copy), races.forward, rounds)
        )
    print(races.summary("scores", ratios))
