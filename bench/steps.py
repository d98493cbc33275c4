"""Times whole steps of a model, with each way of attention in turn."""

import math
import statistics
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bench import races
from bench.machine import Machine

LOSS_SCALE = 1024  # or small gradients vanish in float16


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for parameter in model.parameters():  # so that no way pays for the optimizer's state
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def compare(
    machine: Machine, name: str, title: str, ways: dict[str, Callable[[], Callable[[], object]]], rounds: int
) -> None:
    """A way does what is not to be timed, and returns the step. The ratio is the best other way's time over ours."""
    for make in ways.values():  # cuDNN makes a plan for each new length, which is not counted
        make()()
    peaks = {way: machine.peak_bytes(make()) for way, make in ways.items()}
    # The host's speed drifts, so each round gives a ratio of its own, and the ways take turns to go first.
    turns = [{way: machine.wall_seconds(ways[way](), 1) for way in [*ways][:: (-1) ** n]} for n in range(rounds)]
    seconds = {way: statistics.median(turn[way] for turn in turns) for way in ways}
    best = min(ways.keys() - {"exattn"}, key=seconds.__getitem__)
    low, ratio, high = np.quantile([turn[best] / turn["exattn"] for turn in turns], (0.25, 0.5, 0.75))
    figures = (f"{way} {seconds[way] * 1e3:8.1f} ms {peaks[way] / 2**20:6.0f} MiB" for way in ways)
    print(f"{title:18}", *figures, f"{ratio:.2f}x (quartiles {low:.2f} and {high:.2f})", sep="  ", flush=True)
    for way in ways:
        machine.record.chart(f"{name}-time", f"Time, {name}", "", "ms").add(way, title, seconds[way] * 1e3)
        machine.record.chart(f"{name}-memory", f"Peak memory, {name}", "", "MiB").add(way, title, peaks[way] / 2**20)


def check_agreement(name: str, model: torch.nn.Module, losses: Mapping[str, Callable[[], Tensor]]) -> list[str]:
    """Returns the ways that run. An untrained model's loss hardly feels attention, so gradients must agree too."""
    parameters, results = list(model.parameters()), {}
    for way, find_loss in losses.items():
        try:
            loss = find_loss()
            results[way] = loss.item(), torch.autograd.grad(loss * LOSS_SCALE, parameters)
        except Exception as error:
            if way in ("sdpa", "exattn"):
                raise
            print(f"    {way} left out: {error!r:.200}")
    loss_tolerance, gradient_tolerance = (1e-5, 1e-3) if parameters[0].dtype == torch.float32 else (5e-3, 0.2)
    our_loss, ours = results.pop("exattn")
    for way, (their_loss, theirs) in results.items():
        apart = max(map(races.distance, ours, theirs))
        print(f"loss: exattn {our_loss:.5f}, {way} {their_loss:.5f}; gradients at most {apart:.1e} apart", flush=True)
        if not (math.isclose(our_loss, their_loss, rel_tol=loss_tolerance) and apart < gradient_tolerance):
            raise SystemExit(f"{name}: exattn does not agree with {way}")
    return [*results, "exattn"]


def train(
    machine: Machine,
    name: str,
    title: str,
    model: torch.nn.Module,
    losses: Mapping[str, Callable[[], Tensor]],
    rounds: int,
) -> None:
    """`losses` has the model's forward pass with each way of attention."""
    ways = check_agreement(name, model, losses)
    optimizer = make_optimizer(model)

    def using(way: str) -> Callable[[], None]:
        def step() -> None:
            torch.autograd.backward(losses[way]())
            optimizer.step()
            optimizer.zero_grad()

        return step

    turns = rounds if machine.device == "cpu" else 4 * rounds
    compare(machine, name, title, {way: partial(using, way) for way in ways}, turns)
