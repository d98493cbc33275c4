"""Very many calls, and allocations that fail."""

import faulthandler
import gc
import itertools
import random
import resource
import sys

import pytest
import torch

import exattn
from cases import Case, build
from checking import assert_same_bits, integers, normal, run
from exattn._frameworks import base
from exattn._frameworks.pytorch.framework import FRAMEWORK as TORCH

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


@pytest.fixture(autouse=True)
def end_a_hang():
    """No exception would reach a thread that is stuck in C."""
    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def memory_in_use():
    """Python's blocks, resident bytes, and bytes on the GPU."""
    sys._clear_type_cache()  # it holds up to 4,096 names, by chance
    gc.collect()
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * resource.getpagesize()
    return sys.getallocatedblocks(), resident, torch.cuda.memory_allocated()


def test_100000_calls_of_changing_shapes_leave_memory_flat(backend):
    ones, draw = torch.ones(3, 40, 4, 64, dtype=torch.bfloat16, device=backend.device), random.Random(0)
    worst = torch.zeros((), device=backend.device)

    def call(number):
        batch, heads, size = draw.randint(1, 2), draw.randint(1, 2), draw.choice((8, 16, 24, 64))
        q, k = (ones.as_strided((batch, draw.randint(1, most), heads, size), ones.stride()) for most in (9, 40))
        if number % 100 == 0:
            with pytest.raises(ValueError, match=r"^k has"):
                exattn.attention(q, ones, ones)
        if number % 20:
            exattn.attention(q, k, k, causal=number % 2)
            return
        out = exattn.attention(q.requires_grad_(), k, k, softcap=30.0)
        (dq,) = torch.autograd.grad(out, q, out.detach())
        torch.maximum(worst, (out.detach() - 1).abs().max() + dq.abs().max(), out=worst)

    for number in range(10_000):
        call(number)
    settled = memory_in_use()
    for number in range(10_000, 100_000):
        call(number)
    blocks, resident, on_gpu = (now - before for now, before in zip(memory_in_use(), settled, strict=True))
    assert worst < 0.05
    assert blocks < 500  # a block for each refusal would be 900
    assert resident < 2**21
    assert on_gpu <= 0


def each_function(backend):
    """Calls that return their results by name."""
    call = build(Case(70, causal=True, mask="qk", tiled=True, bias="h1k", sinks=True), torch.bfloat16, backend.device)
    out, lse = exattn.attention(call.q, call.k, call.v, return_lse=True)
    return [
        lambda: run(call),
        lambda: dict(enumerate(exattn.merge([out, call.v], [lse, lse]))),
        lambda: dict(enumerate(t.float() for t in exattn.quantize(call.k, torch.int8))),
    ]


def fail_allocation(monkeypatch, failing):
    """Counts from 0 through the results and workspaces that exattn allocates."""
    numbers = itertools.count()

    def unreliable(allocate):
        def attempt(*arguments):
            if next(numbers) == failing:
                raise torch.OutOfMemoryError("on purpose")
            return allocate(*arguments)

        return attempt

    monkeypatch.setattr(base, "_MOST_KEPT_WORDS", 0)
    for name in ("empty", "empty_like", "empty_output"):
        monkeypatch.setattr(TORCH, name, unreliable(getattr(TORCH, name)))


def test_each_allocation_may_fail(backend, monkeypatch):
    for function in each_function(backend):
        expected = function()
        for failing in itertools.count():
            with monkeypatch.context() as patches:
                fail_allocation(patches, failing)
                try:
                    assert_same_bits(expected, function())
                    break
                except torch.OutOfMemoryError:
                    assert_same_bits(expected, function())
        assert failing >= 2


def test_a_call_without_its_workspace_touches_no_output(backend, monkeypatch):
    q, k, out = normal(backend, torch.bfloat16, *[(1, 200, 2, 64)] * 3)
    before, mask = out.clone(), integers(backend, range(200)) % 3 == 0  # cutting it into tiles takes a workspace
    fail_allocation(monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError, match="on purpose"):
        exattn.attention(q, k, k, mask=mask, out=out)
    assert torch.equal(out, before)
