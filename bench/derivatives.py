"""Forward mode, and a Hessian-vector product."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

import exattn
from bench import peers, races
from bench.machine import Call, Machine
from bench.peers import Attention

Tensors: TypeAlias = tuple[Tensor, ...]

SHAPES = {"cpu": (1, 4096, 1, 128), "cuda": (2, 4096, 16, 128)}  # batch, tokens, heads and head size


def _point_and_direction(machine: Machine) -> tuple[Tensors, Tensors]:
    tensors = tuple(machine.normal(*SHAPES[machine.device]) for _ in range(6))
    return tensors[:3], tensors[3:]


def _first_head(tensors: Sequence[Tensor]) -> Tensors:
    return tuple(x[:1, :, :1].double() for x in tensors)


def _check(name: str, results: Sequence[Tensor], exact: Sequence[Tensor]) -> None:
    error = max(map(races.distance, _first_head(results), exact))
    if error > (1e-4 if results[0].dtype == torch.float32 else 0.03):
        raise SystemExit(f"{name}: exattn does not agree with float64, by {error:.2g}")


def _race(
    machine: Machine, calls: dict[str, Call], rounds: int
) -> tuple[dict[str, float], dict[str, Sequence[Tensor]]]:
    seconds, results = machine.race({name: partial(lambda call: call, call) for name, call in calls.items()}, rounds)
    if missing := [name for name in calls if name not in seconds]:
        raise SystemExit(f"{missing[0]} did not run")
    return seconds, results


def _with_tangent(attention: Attention, point: Tensors, direction: Tensors) -> Sequence[Tensor]:
    return torch.func.jvp(attention, point, direction)[:2]


def jvp(machine: Machine, rounds: int) -> None:
    """The output together with its tangent, when q, k and v all move."""
    point, direction = _point_and_direction(machine)
    for causal in (False, True):
        attention, standard = (partial(f, causal=causal) for f in (exattn.attention, peers.standard))
        calls: dict[str, Call] = {
            "forward": races.forward(attention, point)(),
            "jvp": partial(_with_tangent, attention, point, direction),
        }
        seconds, results = _race(machine, calls, rounds)
        _check("jvp", results["jvp"], _with_tangent(standard, _first_head(point), _first_head(direction)))
        print(
            f"jvp d{point[0].shape[-1]} {'causal' if causal else 'full  '} n{point[0].shape[1]}",
            *(f"{name} {time * 1e3:.3f} ms" for name, time in seconds.items()),
            f"{seconds['jvp'] / seconds['forward']:.2f} forward passes",
            sep="  ",
            flush=True,
        )


def _loss(attention: Attention, *inputs: Tensor) -> Tensor:
    return attention(*inputs).square().sum()


def forward_over_reverse(attention: Attention, point: Tensors, direction: Tensors) -> Sequence[Tensor]:
    return torch.func.jvp(torch.func.grad(partial(_loss, attention), (0, 1, 2)), point, direction)[1]


def reverse_over_reverse(attention: Attention, point: Tensors, direction: Tensors) -> Sequence[Tensor]:
    leaves = [x.detach().requires_grad_() for x in point]
    return torch.autograd.grad(
        torch.autograd.grad(_loss(attention, *leaves), leaves, create_graph=True), leaves, direction
    )


def hvp(machine: Machine, rounds: int) -> None:
    """From the inputs to the product, for the sum of the output's squares. Each side's better order counts."""
    point, direction = _point_and_direction(machine)
    exact = reverse_over_reverse(peers.standard, _first_head(point), _first_head(direction))
    orders: list[Callable[..., Sequence[Tensor]]] = [forward_over_reverse, reverse_over_reverse]
    times, peaks = {}, {}
    for name, attention in (("standard", peers.standard), ("exattn", exattn.attention)):
        calls: dict[str, Call] = {f"{name} {f.__name__}": partial(f, attention, point, direction) for f in orders}
        seconds, results = _race(machine, calls, rounds)
        memory = {label: machine.peak_bytes(call) for label, call in calls.items()}
        for label in calls:
            if name == "exattn":
                _check("hvp", results[label], exact)
            print(
                f"{label.replace('_', ' '):30} {seconds[label] * 1e3:9.2f} ms {memory[label] / 2**20:7.0f} MiB",
                flush=True,
            )
        times[name], peaks[name] = min(seconds.values()), min(memory.values())
    print(
        f"hvp d{point[0].shape[-1]} full n{point[0].shape[1]}  {times['standard'] / times['exattn']:.2f}x standard "
        f"attention's speed, in 1/{peaks['standard'] / peaks['exattn']:.1f} of its memory"
    )
