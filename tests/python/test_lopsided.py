"""Calls with so few tiles that a GPU splits them, or keeps several copies of dQ."""

import pytest
import torch

import exattn
from cases import Case, check_case
from checking import assert_near, check
from serving import Serving, check_serving
from test_options import EVERYTHING, at_each_size

TALL = Case(2500, 200, batch=1, heads=2, kv_heads=1, only_on="cuda")  # few tiles of keys
DEEP = Case(1100, 4200, batch=1, heads=1, only_on="cuda")  # few tiles of queries, yet too many rows for decoding
FLAT = Case(70, 9000, batch=1, heads=1, only_on="cuda")  # long chains of key tiles on each block of dQ
LOPSIDED = [
    *at_each_size(TALL, DEEP.but(causal=True, sinks=True, buffers="float32")),
    TALL.but(batch=3, keys=77, size=72, q_lengths=(2500, 0, 130), kv_lengths=(70, 77, 0), strides="odd"),
    TALL.but(size=320, value_size=40, queries=1100),
    TALL.but(keys=600, size=128, mask="hqk", key_range="random"),
    TALL.but(packed=(2100, 0, 3, 1900), packed_keys=(77, 5, 0, 140), spare=7, dropout=0.1),
    TALL.but(**EVERYTHING | {"window": (3000, 2400)}, bias="hqk"),
    DEEP.but(size=192, value_size=128, heads=2, kv_heads=1, layout="bhsd"),
    DEEP.but(size=320, value_size=40),
    DEEP.but(size=72, batch=3, kv_lengths=(4200, 0, 130), sinks=True, strides="odd"),
    DEEP.but(key_range="chunks", d_lse=True),
    DEEP.but(mask="qk", tiled=True, softcap=5.0),
    DEEP.but(bias="qk", holes=True, alibi="h", dropout=0.2),
    DEEP.but(packed=(3900, 30), spare=7),
    TALL.but(keys=2500, causal=True, buffers="float32"),
    *at_each_size(FLAT),
    FLAT.but(queries=200, heads=3, kv_heads=1, size=80, causal=True, buffers="float32"),
    FLAT.but(batch=3, q_lengths=(70, 0, 33), kv_lengths=(9000, 500, 131), key_range="padding", dropout=0.1),
    FLAT.but(packed=(70, 0, 130), packed_keys=(9000, 77, 4000), spare=5, d_lse=True),
    # Only the last wave is split.
    *(
        Case(2300, 1800, size, batch=1, heads=10, kv_heads=10 // group, only_on="cuda")
        for size in (64, 128)
        for group in (1, 5)
    ),
    Case(packed=(2600, 40, 900, 0, 1500, 300), heads=8, kv_heads=1, causal=True, only_on="cuda"),
    # The gradient of a bias has few tiles.
    *(Case(100, batch=40, heads=3, size=32, bias=axes, only_on="cuda") for axes in ("hqk", "qk", "b11k", "h11", "q1")),
    TALL.but(bias="1k", window=(2400, 50)),
    TALL.but(packed=(2100, 0, 3, 1900), packed_keys=(77, 5, 0, 140), bias="h1k"),
    # Tiles learn where to look, as judging every block would take longer.
    FLAT.but(queries=700, mask="qk", tiled=True),
    FLAT.but(queries=700, heads=2, bias="hqk", holes=True, narrow=True),
    FLAT.but(queries=2300, keys=2300, heads=8, kv_heads=1, size=128, key_range="chunks"),
    FLAT.but(packed=(1300, 5, 1100), heads=8, kv_heads=1, size=128, mask="hqk"),
]
PREFILL = Serving(1100, 4200, batch=1, heads=1, kv_heads=1, size=128, causal=True, only_on="cuda")


@pytest.mark.cases(LOPSIDED)
def test_both_passes(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(
    [
        PREFILL.but(page=16),
        PREFILL.but(types="-/e4m3/int8", scales="-/token/head"),
        PREFILL.but(types="e4m3/e4m3/e4m3", scales="128/128/128"),
    ]
)
def test_prefill_from_a_cache(backend, case):
    check_serving(backend, case)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("levels", [(30, 130, 20, 5, -3, -110, -45), (-300, -290, -310), (0, 0, 1e4)], ids=str)
def test_splits_whose_scores_lie_far_apart(backend, dtype, levels):
    q, k, v = torch.randn(1, DEEP.queries, 1, 64), *torch.randn(2, 1, DEEP.keys, 1, 64)
    q[..., 0], k[0, :, 0, 0] = 8, torch.tensor(levels)[torch.arange(DEEP.keys) // 128 % len(levels)]
    check(*(t.to("cuda", dtype) for t in (q, k, v)))


@pytest.mark.only_on("cuda")
def test_every_key_counts_once(backend):
    marks = torch.eye(64, dtype=torch.bfloat16, device="cuda")[torch.arange(DEEP.keys) % 64][None, :, None]
    q = marks.new_zeros(1, DEEP.queries, 1, 64)
    out, lse = exattn.attention(q, marks, marks, causal=True, out=q.float(), return_lse=True)
    seen = torch.arange(DEEP.keys - DEEP.queries, DEEP.keys, device="cuda") + 1
    assert_near("counts", out * seen[:, None, None], marks.double().cumsum(1)[:, seen - 1], 0.05)
    assert_near("lse", lse, seen.double().log(), 1e-5)


@pytest.mark.parametrize(
    ("case", "forward", "backward"),
    [
        (TALL, False, True),
        (DEEP, True, False),
        (Case(197, 197, batch=256), False, False),
        (DEEP.but(batch=88), False, False),
    ],
    ids=str,
)
def test_only_what_would_leave_a_gpu_idle_is_split(case, forward, backward):
    q, k = ((case.batch, rows, case.heads, case.size) for rows in (case.queries, case.keys))
    assert [exattn.explain(q, k, k, backward=way, device="h100").splits > 1 for way in (False, True)] == [
        forward,
        backward,
    ]
