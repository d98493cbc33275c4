"""Offsets and lengths that point outside their tensors: refused on the CPU, and harmless and reported on a GPU."""

import pytest
import torch

import exattn
from checking import assert_same_bits, call_of, integers, normal, run

ROWS = 300
BAD_LENGTHS = [(-1, 100), (100, ROWS + 1), (2**31 - 1, -(2**31)), (2**32 + 5, -(2**63))]
BAD_OFFSETS = [
    (0, 250, 100, ROWS),
    (0, 100, 200, ROWS + 1),
    (-7, 100, 200, ROWS),
    (ROWS, 200, 100, 0),
    (0, ROWS, 0, ROWS),
    (0, 2**31 - 1, -(2**31), ROWS),
    (0, 2**32 + 5, 2**63 - 1, -(2**63)),
]
HOSTILE = [
    *((name, values) for name in ("q_lengths", "kv_lengths") for values in BAD_LENGTHS),
    *((name, values) for name in ("cu_seqlens", "cu_seqlens_k") for values in BAD_OFFSETS),
    ("offset", (2**31 - 1, -(2**31))),
    ("offset", (2**63 - 1, -(2**63))),
]


def hostile_call(backend, guards, name, values, size=64):
    packed = name.startswith("cu_")
    tensors = normal(backend, torch.bfloat16, *[(ROWS, 2, size) if packed else (2, ROWS, 2, size)] * 4)
    good = {"cu_seqlens": (0, 100, 200, ROWS)} if packed else {"q_lengths": (ROWS, 200), "kv_lengths": (ROWS, 200)}
    width = torch.int32 if max(values) < 2**31 else torch.int64
    lists = {key: guards.copy(integers(backend, numbers, width)) for key, numbers in (good | {name: values}).items()}
    return call_of(*map(guards.copy, tensors), causal=True, **lists)


@pytest.mark.parametrize(("name", "values"), HOSTILE, ids=str)
def test_they_are_reported_where_they_are_checked(backend, guards, monkeypatch, name, values):
    if backend.device == "cuda":
        monkeypatch.setenv("EXATTN_CHECK", "1")
    call = hostile_call(backend, guards, name, values)
    out = torch.zeros_like(call.q)
    with pytest.raises(ValueError, match=name):
        exattn.attention(call.q, call.k, call.v, out=out, **call.options)
    assert not out.any()


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize(("name", "values"), HOSTILE, ids=str)
def test_they_reach_nothing_outside_the_tensors(backend, guards, reports, name, values):
    for size in (64, 128, 256, 512):
        call = hostile_call(backend, guards, name, values, size)
        results = run(call)
        guards.check()
        out = exattn.attention(call.q, call.k, call.v, out=torch.zeros_like(call.q), **call.options)
        assert out.isfinite().all(), f"at size {size}, NaN from around the inputs reached the output"
        if name.endswith("lengths"):
            call.options[name].clamp_(0, ROWS)
            assert_same_bits(run(call), results)
        assert len(reports) == 3 and all(report.startswith(f"{name}[") for report in reports)
        reports.clear()


def test_key_ranges_may_hold_any_integer(backend):
    q, k, v, d_out = normal(backend, torch.bfloat16, *[(2, 150, 2, 64)] * 4)

    def results(start, end):
        key_range = tuple(integers(backend, bounds, torch.int64)[:, None] for bounds in (start, end))
        return run(call_of(q, k, v, d_out, key_range=key_range))

    assert_same_bits(results([0, 150], [150, 0]), results([-(2**63), 2**32], [2**32 + 5, -(2**32) + 5]))


def test_a_tile_that_points_past_the_bits(backend, guards, reports, monkeypatch):
    (q,) = normal(backend, torch.bfloat16, (1, 128, 1, 64))
    bits = guards.copy(torch.zeros(1, 128, 4, dtype=torch.int32, device=backend.device))
    mask = exattn.BlockMask(128, 128, integers(backend, [[[[1]]]]), bits)
    if backend.device == "cuda":
        assert not exattn.attention(q, q, q, mask=mask).any()
        assert reports[0].startswith("mask.tiles")
        monkeypatch.setenv("EXATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"^mask\.tiles"):
        exattn.attention(q, q, q, mask=mask)


@pytest.mark.parametrize("option", [{"causal": True}, {"window": (3, 3)}, {"alibi": torch.ones(2)}], ids=list)
@pytest.mark.parametrize("rows", [9, 200])
def test_key_lengths_alone_do_not_shift_a_padded_batch(backend, option, rows):
    (q,), lengths = normal(backend, torch.bfloat16, (2, rows, 2, 64)), integers(backend, [rows, 5])
    option = {name: x.to(backend.device) if torch.is_tensor(x) else x for name, x in option.items()}
    forms = [(q, {}), (q, {"page_table": integers(backend, [[1], [0]])})]
    for x, form in [*forms, (q.flatten(0, 1), {"cu_seqlens": integers(backend, [0, rows, 2 * rows])})]:
        with pytest.raises(ValueError, match=rf"^kv_lengths\[1\] is 5 of {rows} keys .* q_lengths .* offset"):
            exattn.attention(x, x, x, kv_lengths=lengths, **option, **form)
            exattn.check()
        for remedy in ({"q_lengths": lengths}, {"offset": 0}):
            exattn.attention(x, x, x, kv_lengths=lengths, **option, **form, **remedy)
    exattn.attention(q, q, q, kv_lengths=lengths)
    exattn.attention(q, q, q, kv_lengths=integers(backend, [rows, 0]), **option)
    exattn.attention(q[:, 1:], q, q, kv_lengths=lengths, **option)


@pytest.mark.only_on("cuda")
@pytest.mark.unguarded
def test_a_replayed_graph_reports_to_the_next_call(backend, monkeypatch):
    monkeypatch.delenv("EXATTN_CHECK", raising=False)
    q, k = normal(backend, torch.bfloat16, (2, 1, 2, 64), (2, ROWS, 2, 64))
    lengths, out, graph = integers(backend, [ROWS, 7]), torch.zeros_like(q), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        exattn.attention(q, k, k, kv_lengths=lengths)
    graph.replay()
    exattn.check()
    lengths[1] = ROWS + 1
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=rf"^kv_lengths\[1\] is {ROWS + 1}, .* earlier call on cuda:0"):
        exattn.attention(q, k, k, out=out)
    assert not out.any()
    assert exattn.attention(q, k, k, out=out).any()
