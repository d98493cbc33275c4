"""The bytes that a GPU really moves, by Nsight Compute's counters, beside `exattn.explain` and standard attention."""

import csv
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import exattn
from bench import peers, races
from bench.machine import Machine

# L2's traffic is counted at the multiprocessors. L2's own counters would add prefetches, and miss merged requests.
COUNTERS = {
    "dram__bytes_read.sum": "memory",
    "dram__bytes_write.sum": "memory",
    "l1tex__m_xbar2l1tex_read_bytes.sum": "l2",
    "l1tex__m_l1tex2xbar_write_bytes.sum": "l2",
}
SEPARATOR = "spin_kernel"  # what torch.cuda._sleep launches
CAUSAL = {"causal": True}


class Problem(NamedTuple):
    name: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    size: int
    options: dict[str, Any]
    with_standard: bool = False

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        keys = (self.batch, self.keys, self.kv_heads, self.size)
        return [(self.batch, self.queries, self.heads, self.size), keys, keys]


PROBLEMS = [
    *(Problem(f"causal n{n}", 16384 // n, n, n, 16, 16, 128, CAUSAL, n <= 4096) for n in (1024, 2048, 4096, 16384)),
    Problem("full n4096", 4, 4096, 4096, 16, 16, 128, {}),
    Problem("causal n4096 d64", 4, 4096, 4096, 32, 32, 64, CAUSAL),
    Problem("causal n4096 d256", 4, 4096, 4096, 8, 8, 256, CAUSAL),
    Problem("causal n8192 h32/8", 2, 8192, 8192, 32, 8, 128, CAUSAL),
    Problem("causal n65536 h4/1", 1, 65536, 65536, 4, 1, 128, CAUSAL),
    Problem("full n131072 h1", 1, 131072, 131072, 1, 1, 128, {}),
    Problem("causal n262144 h1", 1, 262144, 262144, 1, 1, 128, CAUSAL),
    Problem("window 1024 n16384", 1, 16384, 16384, 16, 16, 128, {"window": (1024, 0)}),
    Problem("cross 32768 x 1024", 1, 32768, 1024, 16, 16, 128, {}),
    Problem("full n16384", 1, 16384, 16384, 16, 16, 128, {}),
    Problem("full n8192 h32/8", 1, 8192, 8192, 32, 8, 128, {}),
    Problem("causal n32768 h16/2", 1, 32768, 32768, 16, 2, 128, CAUSAL),
    Problem("causal n100000 h2", 1, 100000, 100000, 2, 2, 128, CAUSAL),
    Problem("decode b16 n8192", 16, 1, 8192, 32, 8, 128, {}),
    Problem("decode b1 n131072", 1, 1, 131072, 32, 8, 128, {}),
]


def calls() -> Iterator[tuple[Problem, races.Pass, str]]:
    for problem in PROBLEMS:
        for way in (races.forward, races.backward) if problem.queries > 1 else (races.forward,):
            for name in ("exattn", "standard") if problem.with_standard else ("exattn",):
                yield problem, way, name


def run_profiled() -> None:
    """What the profiler's child does. Each call starts with L2 full of other data, none of it waiting to be written."""
    other_data = torch.zeros(2**26, device="cuda")
    for problem, way, name in calls():
        attention = partial(exattn.attention if name == "exattn" else peers.standard, **problem.options)
        call = way(attention, [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in problem.shapes])()
        other_data.sum()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda._sleep(1)
            torch.cuda.synchronize()


def bytes_of_calls(table: str) -> list[Counter[str]]:
    """From the profiler's rows, one for each kernel and counter."""
    moved: list[Counter[str]] = []
    is_over = True
    for row in csv.DictReader(line for line in table.splitlines() if line.startswith('"')):
        if is_over and SEPARATOR not in row["Kernel Name"]:
            moved.append(Counter())
        is_over = SEPARATOR in row["Kernel Name"]
        if not is_over:
            moved[-1][COUNTERS[row["Metric Name"]]] += int(row["Metric Value"].replace(",", ""))
    return moved


def measure() -> list[Counter[str]]:
    settings = ["--csv", "--print-units=base", "--profile-from-start=off", "--cache-control=none"]
    command = ["ncu", *settings, "--clock-control=none", "--metrics", ",".join(COUNTERS), sys.executable, "-m"]
    run = subprocess.run([*command, __name__], capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if run.returncode:
        raise SystemExit(f"traffic: Nsight Compute failed:\n{run.stdout[-2000:]}{run.stderr[-2000:]}")
    return bytes_of_calls(run.stdout)


def report(machine: Machine, rounds: int) -> None:
    if machine.device == "cpu" or not shutil.which("ncu"):
        print("skipped: it needs a GPU, and Nsight Compute's ncu on the PATH")
        return
    torch.cuda.empty_cache()
    chart = machine.record.chart("traffic", "Traffic to and from memory, 16,384 tokens in all, causal", "tokens", "MB")
    for (problem, way, name), moved in zip(calls(), measure(), strict=True):
        q, k, v = (torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in problem.shapes)
        model = exattn.explain(q, k, v, backward=way is races.backward, **problem.options)
        ours = {"memory": model.memory_bytes, "l2": model.l2_bytes}
        figures = (
            f"{level} {moved[level] / 1e6:8.0f} MB, model {predicted / moved[level]:.2f}x"
            for level, predicted in (ours if name == "exattn" else {"memory": model.standard_bytes}).items()
        )
        print(
            f"{way.__name__:8} {problem.name:19} {name:8} least {model.least_bytes / 1e6:4.0f} MB", *figures, sep="  "
        )
        if problem.with_standard:
            chart.add(f"{name}, {way.__name__}", problem.queries, moved["memory"] / 1e6)


if __name__ == "__main__":
    run_profiled()
