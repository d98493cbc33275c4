"""The same bits on every run, whatever the threads, the workspace and the way of asking."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import exattn
from cases import Case, build
from checking import assert_same_bits, run

SMALL = Case(400, batch=1, heads=4, kv_heads=1)
OPTIONS = {"window": (200, 50), "bias": "qk", "sinks": True, "dropout": 0.1, "mask": "qk"}
REPEATED = [
    SMALL.but(causal=True, buffers="float32"),  # float32 shows what rounding to 16 bits would hide
    SMALL.but(batch=2, **OPTIONS, buffers="float32"),
    *(
        Case(3000, size=size, heads=8, kv_heads=2, causal=causal, buffers="float32", only_on="cuda")
        for size in (64, 128, 256, 512)
        for causal in (False, True)
    ),
    Case(2048, 128, 128, batch=100, heads=1, only_on="cuda"),
    Case(1500, size=128, heads=8, **OPTIONS, only_on="cuda"),
]


def copied(results):
    return {name: tensor.clone() for name, tensor in results.items()}


@pytest.mark.cases(REPEATED)
def test_every_run_gives_the_same_bits_whatever_the_workspace_holds(backend, case, guards):
    with torch.device(backend.device):
        call = build(case, torch.bfloat16, backend.device)
    first = copied(run(call))
    for guards.filling in (0xFF, 0x00, 0x01, 0x7F) * (2 if backend.device == "cuda" else 1):
        assert_same_bits(first, run(call))
        guards.check()


@pytest.mark.only_on("cuda")
@pytest.mark.cases([Case(1500, size=size, heads=4, kv_heads=2, causal=True) for size in (64, 128, 192)])
def test_float32_gives_the_same_bits_on_every_run(backend, case):
    call = build(case, torch.float32, backend.device)
    first = copied(run(call))
    for _ in range(8):
        assert_same_bits(first, run(call))


@pytest.mark.unguarded
@pytest.mark.one_per_device
@pytest.mark.cases(
    [
        Case(260, 140, 16, batch=1, kv_heads=1, causal=True, buffers="float32"),
        Case(1500, size=128, heads=4, kv_heads=2, causal=True, buffers="float32", only_on="cuda"),
    ]
)
def test_1000_runs_give_the_same_bits(backend, case):
    call = build(case, torch.bfloat16, backend.device)
    first = copied(run(call))
    for _ in range(1000):
        assert_same_bits(first, run(call))


@pytest.mark.only_on("cpu")
@pytest.mark.cases([*REPEATED, Case(3, 3000, batch=1, heads=1)])
def test_the_number_of_threads_changes_no_bit(backend, case, request):
    call, threads = build(case, torch.float32, "cpu"), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    first = copied(run(call))
    for count in (2, 3, 7):
        torch.set_num_threads(count)
        assert_same_bits(first, run(call))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_out_is_the_same_without_lse_or_autograd(backend, size):
    call = build(SMALL.but(size=size, causal=True), torch.float16, backend.device)
    assert_same_bits({"out": exattn.attention(call.q, call.k, call.v, causal=True)}, run(call))


@pytest.mark.unguarded
def test_eight_threads_call_at_once_on_streams_of_their_own(backend):
    cases = [Case(100 + 30 * n, causal=n % 2 == 0, mask="qk" if n % 3 == 0 else None) for n in range(8)]
    calls = [build(case, torch.bfloat16, backend.device) for case in cases]
    alone, start, on_gpu = [run(call) for call in calls], threading.Barrier(len(calls)), backend.device == "cuda"
    if on_gpu:
        torch.cuda.synchronize()

    def repeat(call, expected):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            start.wait()
            for results in [run(call) for _ in range(5)]:
                assert_same_bits(expected, results)

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(repeat, calls, alone))
