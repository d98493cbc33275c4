"""Times the cells of a group. A cell's ratio is the best peer's time over ours."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bench.cells import Cell
from bench.machine import Call, Machine, Maker
from bench.peers import Attention

Pass = Callable[[Attention, Sequence[Tensor]], Maker]
Ratios = dict[str, float | None]  # for each of OURS in a race; None if it did not run, or agrees with no peer
UNORDERED = "exattn-unordered"  # deterministic=False, which is how the peers' backward passes run
OURS = ("exattn", UNORDERED)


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


def errors(cell: Cell, ours: Sequence[Tensor], theirs: dict[str, Sequence[Tensor]]) -> dict[str, float]:
    """The distance from each peer, as a multiple of the cell's tolerance."""
    tolerance = cell.tolerance or (0.05 if cell.apart else 1e-4 if ours[0].dtype == torch.float32 else 0.02)
    return {name: abs(max(map(distance, ours, other)) - cell.apart) / tolerance for name, other in theirs.items()}


def score(machine: Machine, group: str, cell: Cell, way: Pass, rounds: int) -> Ratios:
    contenders = cell.contenders()
    if way is backward and machine.device != "cpu":
        contenders[UNORDERED] = partial(contenders["exattn"], deterministic=False)
    seconds, results = machine.race({name: way(f, cell.inputs) for name, f in contenders.items()}, rounds)
    work = cell.bytes_read or cell.operations * (2.5 if way is backward else 1)
    unit, per_unit = ("GB/s", 1e9) if cell.bytes_read else machine.rate_unit
    rates = {name: work / time / per_unit for name, time in seconds.items()}
    figures = [*(f"{name} {rate:5.1f}" for name, rate in rates.items()), unit]
    if "exattn" in seconds:
        ceiling, noun = (machine.bandwidth, "copy") if cell.bytes_read else (machine.product_rate, "product")
        figures.append(f"{seconds['exattn'] * 1e6:.1f} us, {work / seconds['exattn'] / ceiling:.0%} of a {noun}")
    theirs = {name: result for name, result in results.items() if name not in OURS}
    ratios: Ratios = {name: None for name in OURS if name in contenders}
    for name in (name for name in ratios if name in results and theirs):
        apart = errors(cell, results[name], theirs)
        if min(apart.values()) < 1:
            ratios[name] = ratio = min(seconds[peer] for peer in theirs) / seconds[name]
            figures += [f"{ratio:.2f}x", *(f"({peer} differs)" for peer, error in apart.items() if error > 5)]
        else:
            figures.append(f"WRONG by {min(apart.values()):.2g} times the tolerance")
    print(f"{way.__name__:8} {cell.name:35}", *figures, sep="  ", flush=True)
    if all(ratios.values()):
        machine.record.seconds.setdefault(group, {})[f"{way.__name__} {cell.name}"] = seconds
        chart_name = group if group == way.__name__ else f"{group}-{way.__name__}"
        chart = machine.record.chart(chart_name, chart_name.replace("-", " ").capitalize(), "", unit)
        for name, rate in rates.items():
            chart.add(name, cell.name, rate)
    return ratios


def summary(group: str, cells: dict[str, Ratios]) -> str:
    lines = []
    for name in OURS:
        if not (ratios := {cell: found[name] for cell, found in cells.items() if name in found}):
            continue
        scored = {cell: ratio for cell, ratio in ratios.items() if ratio}
        lines.append(f"{group}{name.removeprefix('exattn')}: {len(scored)} of {len(ratios)} cells")
        if scored:
            lines[-1] += f", geometric mean {statistics.geometric_mean(scored.values()):.2f}x"
            lines[-1] += f", worst {min(scored.values()):.2f}x"
        lines += (f"    a peer is faster in {cell}: {ratio:.3f}x" for cell, ratio in scored.items() if ratio < 1)
    return "\n".join(lines)
