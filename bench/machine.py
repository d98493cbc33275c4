"""How time and memory are measured on each kind of device."""

import itertools
import os
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bench.record import Record

Call = Callable[[], Sequence[Tensor]]
Maker = Callable[[], Call]  # does what is not to be timed, and returns the call to time


class Timer(NamedTuple):
    turn: Callable[[], float]  # the seconds of one call
    results: Sequence[Tensor]


@dataclass
class Machine(ABC):
    device: str
    dtype: torch.dtype
    record: Record = field(default_factory=Record)

    @property
    def rate_unit(self) -> tuple[str, float]:
        return ("GFLOP/s", 1e9) if self.device == "cpu" else ("TFLOP/s", 1e12)

    @property
    def memory_bytes(self) -> int:
        if self.device == "cpu":
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return torch.cuda.mem_get_info()[1]

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def race(self, makers: dict[str, Maker], rounds: int) -> tuple[dict[str, float], dict[str, Sequence[Tensor]]]:
        """Each contender's median seconds over alternating rounds, and its results. One that raises is left out."""
        timers = {}
        for name, make in makers.items():
            try:
                timers[name] = self.timer(make)
            except Exception as error:
                print(f"    {name} left out: {error!r:.200}")
        turns = [{name: timer.turn() for name, timer in timers.items()} for _ in range(rounds)]
        seconds = {name: statistics.median(turn[name] for turn in turns) for name in timers}
        return seconds, {name: timer.results for name, timer in timers.items()}

    @cached_property
    def bandwidth(self) -> float:
        """The bytes that a large copy reads and writes in a second."""
        source, target = torch.zeros(2, 2**26 if self.device == "cpu" else 2**28, device=self.device)
        # In a CUDA graph, a plain copy would go to the copy engines, which are slower than a kernel.
        return 2 * source.nbytes / self.race({"copy": lambda: lambda: [torch.neg(source, out=target)]}, 3)[0]["copy"]

    @cached_property
    def product_rate(self) -> float:
        """The operations in a second of a large matrix product."""
        side = 2048 if self.device == "cpu" else 8192
        a, b, c = self.normal(3, side, side)
        return 2 * side**3 / self.race({"product": lambda: lambda: [torch.mm(a, b, out=c)]}, 3)[0]["product"]

    @abstractmethod
    def timer(self, make: Maker) -> Timer: ...

    @abstractmethod
    def wall_seconds(self, call: Callable[[], object], times: int) -> float:
        """Of one call as a program makes it, the host's work included."""

    @abstractmethod
    def peak_bytes(self, call: Callable[[], object]) -> int:
        """The most that the call's own tensors hold at once."""


class Cpu(Machine):
    WINDOW = 0.05

    def __str__(self) -> str:
        return f"CPU, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"

    def timer(self, make: Maker) -> Timer:
        call = make()

        def best_of_a_short_while() -> float:
            end = time.perf_counter() + self.WINDOW
            times = [self.wall_seconds(call, 1)]
            while time.perf_counter() < end:
                times.append(self.wall_seconds(call, 1))
            return min(times)

        return Timer(best_of_a_short_while, call())

    def wall_seconds(self, call: Callable[[], object], times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            call()
        return (time.perf_counter() - start) / times

    def peak_bytes(self, call: Callable[[], object]) -> int:
        os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # or the profiler reports a missing GPU as an error
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


class Gpu(Machine):
    # A short turn after a rest repeats well. WINDOW_MS=300 REST_MS=0 measures under the card's power limit instead.
    WINDOW = float(os.environ.get("WINDOW_MS", "10")) / 1000
    REST = float(os.environ.get("REST_MS", "60")) / 1000
    # That limit has a memory, so each contender first runs untimed. Otherwise it would pay for the one before it.
    LEAD_IN = 0 if REST else 1

    def __str__(self) -> str:
        return f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"

    def timer(self, make: Maker) -> Timer:
        """Replays a CUDA graph, so that the host's work does not count."""
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            call = make()
            call(), call()
            side.synchronize()
            with torch.cuda.graph(graph, stream=side):
                results = call()
        torch.cuda.synchronize()
        for result in results:
            result.detach().fill_(torch.nan)  # work that escaped the capture, and so the clock, must not count

        def replay(times: int, untimed: int, owner_of_the_inputs: Call = call) -> float:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            for _ in range(untimed):
                graph.replay()
            start.record()
            for _ in range(times):
                graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000 / times

        once = replay(1, 1)
        times, untimed = (max(1, int(seconds / once)) for seconds in (self.WINDOW, self.LEAD_IN))

        def turn() -> float:
            time.sleep(self.REST)
            return replay(times, untimed)

        return Timer(turn, results)

    def wall_seconds(self, call: Callable[[], object], times: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / times

    def peak_bytes(self, call: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
