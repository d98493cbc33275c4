"""Times the cells of a group. A cell's ratio is the best peer's time over ours."""

import statistics
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from bench.cells import Cell
from bench.machine import Call, Machine, Maker
from bench.peers import Attention

Pass = Callable[[Attention, Sequence[Tensor]], Maker]


def forward(attention: Attention, inputs: Sequence[Tensor]) -> Maker:
    return lambda: lambda: [attention(*inputs)]


def backward(attention: Attention, inputs: Sequence[Tensor]) -> Maker:
    def make() -> Call:
        leaves = [t.detach().requires_grad_() for t in inputs]
        out = attention(*leaves)
        d_out = out.new_empty(out.shape).normal_(generator=torch.Generator(out.device).manual_seed(0))
        return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)

    return make


def distance(result: Tensor, other: Tensor) -> float:
    return ((result.float() - other).norm() / other.float().norm()).nan_to_num(torch.inf).item()


def score(machine: Machine, group: str, cell: Cell, way: Pass, rounds: int) -> float | None:
    """None if exattn did not run, or agrees with no peer."""
    seconds, results = machine.race({name: way(f, cell.inputs) for name, f in cell.contenders().items()}, rounds)
    work = cell.bytes_read or cell.operations * (2.5 if way is backward else 1)
    unit, per_unit = ("GB/s", 1e9) if cell.bytes_read else machine.rate_unit
    rates = {name: work / time / per_unit for name, time in seconds.items()}
    figures = [*(f"{name} {rate:5.1f}" for name, rate in rates.items()), unit]
    if "exattn" in seconds:
        ceiling, noun = (machine.bandwidth, "copy") if cell.bytes_read else (machine.product_rate, "product")
        figures.append(f"{work / seconds['exattn'] / ceiling:4.0%} of a {noun}")
    ours, ratio, verdict = results.pop("exattn", None), None, ""
    if ours and results:
        error = min(abs(max(map(distance, ours, theirs)) - cell.apart) for theirs in results.values())
        if error < (cell.tolerance or (0.05 if cell.apart else 1e-4 if ours[0].dtype == torch.float32 else 0.02)):
            ratio = min(seconds[name] for name in results) / seconds["exattn"]
        verdict = f"{ratio:.2f}x" if ratio else f"WRONG by {error:.2g}"
    print(f"{way.__name__:8} {cell.name:34}", *figures, verdict, sep="  ", flush=True)
    if ratio:
        chart_name = group if group == way.__name__ else f"{group}-{way.__name__}"
        chart = machine.record.chart(chart_name, chart_name.replace("-", " ").capitalize(), "", unit)
        for name, rate in rates.items():
            chart.add(name, cell.name, rate)
    return ratio


def summary(group: str, ratios: Iterable[float | None]) -> str:
    ratios = list(ratios)
    scored = [ratio for ratio in ratios if ratio]
    figures = f", geometric mean {statistics.geometric_mean(scored):.2f}x, worst {min(scored):.2f}x" if scored else ""
    return f"{group}: {len(scored)} of {len(ratios)} cells{figures}"
