"""Sums of tens of thousands of terms of one sign, which are taken in segments.

A few distinct queries and keys are repeated, so the exact results are those of a small call in which a bias counts each
key's copies. Equal terms also round alike, which is the worst case for drift.
"""

import math

import pytest
import torch

import exattn
from cases import Case
from checking import call_of, compare, expect, normal, rounding_step, run
from serving import E4M3, INT8, stored_as

DISTINCT = 37
LEVELS = (0.0, 3.0, -1.0)  # of the scores in each third of the keys, so that segments have different weights


def small_call(backend, dtype, case):
    """The first key is a sink for some rows."""
    rows, keys, kv_heads = min(case.queries, DISTINCT), len(LEVELS) * DISTINCT, case.kv_heads or case.heads
    shapes = [(1, rows, case.heads), (1, keys, kv_heads)]
    q, k = normal(backend, dtype, *[(*shape, case.size) for shape in shapes])
    d_out, v = normal(backend, dtype, *[(*shape, case.value_size or case.size) for shape in shapes])
    part = torch.arange(keys, device=backend.device)[:, None] // DISTINCT
    q[..., 0], k[..., 0] = case.size**0.5, torch.tensor(LEVELS, device=backend.device)[part]
    q[:, ::4, :, 1], k[..., 1], k[:, 0, :, 1] = case.size**0.5, 0, 12
    copies = torch.full((keys,), max(case.keys // keys, 1), device=backend.device)
    copies[0] = 1
    options = {"bias": copies.log()} | ({"softcap": case.softcap} if case.softcap else {})
    return call_of(q, k, (v + 1 + part[..., None]).to(dtype), (d_out + 1) / 64, **options), copies


def long_options(backend, case, keys):
    """They choose the kernel, and change no weight."""
    options = {"softcap": case.softcap} if case.softcap else {}
    if case.mask:
        options["mask"] = torch.ones(keys, dtype=torch.bool, device=backend.device)
    if case.bias:
        options["bias"] = torch.zeros(keys, device=backend.device)
    return options


def with_a_step_for_drift(expected, dtype):
    return {n: e._replace(allowance=rounding_step(dtype) * e.exact.abs().max()) for n, e in expected.items()}


LOPSIDED = [Case(40, 70_000, size=16, heads=1), Case(70_000, 111, size=16, heads=2, kv_heads=1)]
# With so many tiles on both sides, a GPU splits no walk.
SQUARE = Case(34_000, 36_000, heads=1, only_on="cuda")
KINDS = ({}, {"mask": "k"}, {"softcap": 50.0}, {"bias": "k"})


@pytest.mark.cases(
    [
        *(case.but(**kind) for case in LOPSIDED for kind in KINDS[::3]),
        *(SQUARE.but(size=size, **kind) for size in (64, 128, 256) for kind in KINDS),
        *(SQUARE.but(size=size) for size in (32, 80, 96, 160)),
        SQUARE.but(size=192, value_size=128),
        SQUARE.but(size=512),
    ]
)
def test_both_passes(backend, dtype, case):
    small, copies = small_call(backend, dtype, case)
    times, first = case.queries // DISTINCT, copies.cumsum(0) - copies
    q, d_out = (x.repeat(1, times, 1, 1) for x in (small.q, small.d_out))
    k, v = (x.repeat_interleave(copies, 1) for x in (small.k, small.v))
    results = run(call_of(q, k, v, d_out, **long_options(backend, case, k.shape[1])))
    expected = expect(small)
    for name in ("dk", "dv"):
        found, exact = results[name], expected[name]
        results[name] = found[:, first + copies // 2]
        share = times / copies[:, None, None]
        expected[name] = exact._replace(
            exact=exact.exact * share, plain_error=exact.plain_error * times, delta_effect=exact.delta_effect * share
        )
    results = {"lse": results["lse"][..., -DISTINCT:], "dk": results["dk"], "dv": results["dv"]} | {
        name: results[name][:, -DISTINCT:] for name in ("out", "dq")
    }
    compare(results, with_a_step_for_drift(expected, dtype))


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("cache", [None, "paged", E4M3, INT8], ids=str)
@pytest.mark.cases(
    [
        Case(1, 140_000, size=32, batch=2, heads=4, kv_heads=1),
        *(
            Case(queries, 140_000, size=size, batch=300, heads=heads, kv_heads=1, only_on="cuda")
            for queries, heads, size in ((1, 1, 128), (1, 8, 64), (4, 16, 128), (2, 4, 256), (148, 2, 128))
        ),
    ]
)
def test_serving(backend, case, cache, invariant):
    dtype = backend.dtypes[-1]
    small, copies = small_call(backend, dtype, case)
    options = {"batch_invariant": invariant}
    stored = [small.k, small.v]
    if cache in (E4M3, INT8):
        stored = [stored_as(x.float() * 8, cache) for x in stored]
        small.k, small.v = ((x.float() / 8).to(dtype) for x in stored)
        options |= {"k_scale": 1 / 8, "v_scale": 1 / 8}
    k, v = (x.view(torch.uint8).repeat_interleave(copies, 1).view(x.dtype) for x in stored)
    if cache == "paged":
        keys, padding = k.shape[1], -k.shape[1] % 16
        k, v = (torch.cat([x, x[:, :padding] * math.nan], 1).view(-1, 16, *x.shape[2:]) for x in (k, v))
        options["page_table"] = torch.arange(len(k), device=backend.device).expand(case.batch, -1)
        options["kv_lengths"] = torch.full((case.batch,), keys, device=backend.device)
    else:
        k, v = (x.expand(case.batch, -1, -1, -1) for x in (k, v))
    q = small.q.repeat(case.batch, case.queries // small.q.shape[1], 1, 1)
    out, lse = exattn.attention(q, k, v, **options, return_lse=True)
    results = {"out": out[-1:, -DISTINCT:], "lse": lse[-1:, :, -DISTINCT:]}
    compare(results, with_a_step_for_drift(expect(small), dtype))
