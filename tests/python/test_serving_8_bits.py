"""Caches and queries of 8 bits, against float64. serving.py states the bound."""

import ml_dtypes
import numpy as np
import pytest
import torch

import exattn
import reference
from checking import assert_near, assert_same_bits, compare, normal
from serving import E4M3, E5M2, INT8, Serving, build, check_serving

TYPES = ("e4m3", "e5m2", "int8")
CACHE = Serving(keys=900, kv_lengths=(900, 389), causal=True)
SHAPES = [CACHE, CACHE.but(queries=4, page=16, size=128), CACHE.but(queries=135, heads=2, kv_heads=1, page=48)]


@pytest.mark.cases(
    [
        CACHE.but(queries=queries, heads=4, size=size, types=f"-/{name}/{name}", scales="-/head/head")
        for name, size in zip(TYPES, (128, 256, 64), strict=True)
        for queries in (1, 70)
    ]
)
def test_each_type_of_cache_under_each_type_of_query(backend, dtype, case):
    check_serving(backend, case, dtype)


@pytest.mark.cases(
    [
        *(
            shape.but(types=f"-/{name}/{name}", scales=f"-/{kind}/{kind}")
            for row, shape in enumerate(SHAPES)
            for column, kind in enumerate(("-", "tensor", "head", "plane", "row", "token", "2", "8", "128"))
            for name in [TYPES[(row + column) % 3]]
        ),
        *(
            shape.but(types=types, scales=scales)
            for shape in SHAPES
            for types, scales in (
                ("-/e4m3/-", "-/token/-"),
                ("-/-/int8", "-/-/token"),
                ("-/int8/e5m2", "-/4/-"),
                ("-/e5m2/e4m3", "-/tensor/token"),
            )
        ),
        *(
            CACHE.but(queries=2, page=page, size=size, types="-/e4m3/e4m3", scales="-/token/token", **layout)
            for page, size in ((1, 64), (3, 256), (256, 128), (None, 128))
            for layout in ({}, {"layout": "bhsd", "strides": "heads_first"})
        ),
        *(
            Serving(packed=(1, 140, 2), packed_keys=(900, 300, 2), page=page, types="-/int8/e4m3", scales="-/token/16")
            for page in (None, 64)
        ),
        Serving(keys=40000, batch=1, size=128, page=16, types="-/e4m3/e4m3", scales="-/token/head", only_on="cuda"),
    ]
)
def test_scales_and_mixed_types(backend, case):
    check_serving(backend, case)


@pytest.mark.cases(
    [
        CACHE.but(queries=queries, size=size, strides=strides, types="-/e4m3/int8", scales="-/token/4")
        for queries in (1, 70)
        for size, strides in ((72, "dense"), (13, "dense"), (64, "odd"), (40, "slice"), (64, "every_other"))
    ]
    + [CACHE.but(strides="rows_innermost", types="-/e5m2/e5m2")]
)
def test_odd_strides_and_head_sizes(backend, case):
    check_serving(backend, case)


@pytest.mark.cases(
    [
        shape.but(types=types, **rows)
        for shape in SHAPES
        for types in ("-/bf16/bf16", "-/f16/-", "-/int8/f16")
        for rows in ({}, {"size": 139, "strides": "odd"})
    ]
)
def test_float32_queries_over_any_cache(backend, case):
    check_serving(backend, case, torch.float32)


FP8 = Serving(300, keys=400, heads=2, kv_heads=1, types="e4m3/e4m3/e4m3")
FP8_SCALES = ("-/-/-", "plane/plane/plane", "128/128/128", "token/token/token")
FP8_MASKS = [
    {},
    {"causal": True},
    {"packed": (130, 1, 200), "packed_keys": (140, 300, 200), "causal": True, "spare": 3},
    {"mask": "bhqk", "kv_lengths": (400, 131)},
]


@pytest.mark.cases(
    [
        *(
            FP8.but(size=size, scales=scales, **mask, only_on=None if (a + b + c) % 3 == 0 else "cuda")
            for a, size in enumerate((64, 128, 256))
            for b, scales in enumerate(FP8_SCALES)
            for c, mask in enumerate(FP8_MASKS)
        ),
        *(FP8.but(size=size, scales="128/128/128", zero_scale=True, causal=size == 64) for size in (64, 128, 256)),
        *(FP8.but(size=size, scales="head/tensor/head", causal=True) for size in (72, 96, 160, 192)),
        FP8.but(scales="128/128/128", layout="bhsd", strides="heads_first", buffers="float32"),
        FP8.but(scales="64/32/256", window=(100, 20), softcap=9.0, alibi="h", sinks=True, bias="qk", dropout=0.2),
        FP8.but(scales="token/token/token", strides="odd"),
        FP8.but(scales="token/head/head", page=16, causal=True),
        *(FP8.but(size=size, scales="token/tensor/head", page=64, window=(90, 0)) for size in (128, 256)),
        *(FP8.but(size=size, types="e4m3/e4m3/-", scales="token/128/-", causal=True) for size in (64, 128, 256)),
        FP8.but(size=128, types="e4m3/e4m3/-", scales="head/head/-", page=16),
        *(
            FP8.but(queries=1100, keys=1100, size=size, scales="128/128/128", zero_scale=size == 128, only_on="cuda")
            for size in (64, 72, 128, 256)
        ),
        *(
            FP8.but(queries=queries, heads=8, size=size, scales=scales, page=16, causal=True)
            for queries in (1, 4)
            for size, scales in ((64, "token/token/token"), (128, "tensor/head/head"), (128, "-/-/-"))
        ),
        FP8.but(scales="plane/plane/plane", spread=3.0, invariant=True),
        FP8.but(queries=1, keys=2000, heads=8, scales="token/token/token", page=16),
        FP8.but(types="int8/int8/int8", scales="token/token/head"),
        FP8.but(types="e5m2/e4m3/-", scales="128/-/-"),
        FP8.but(types="e4m3/-/-", queries=2, heads=8),
        FP8.but(queries=2100, keys=4200, heads=8, size=128, scales="128/128/128", causal=True, only_on="cuda"),
    ]
)
def test_queries_of_8_bits(backend, case):
    check_serving(backend, case)


@pytest.mark.parametrize("narrow", [E4M3, E5M2, INT8], ids=TYPES)
@pytest.mark.parametrize("queries", [1, 130])
def test_every_code_is_widened_exactly(backend, dtype, narrow, queries):
    codes = torch.arange(256, device=backend.device).to(torch.uint8)
    codes = codes.where(codes.view(narrow).float().isfinite(), 0).view(narrow).view(2, 1, 1, 128)
    q = torch.zeros(2, queries, 1, 128, dtype=dtype, device=backend.device)
    assert_near("out", exattn.attention(q, codes, codes, k_scale=1, v_scale=1), codes.double())


@pytest.mark.parametrize("narrow", [E4M3, E5M2], ids=TYPES[:2])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_that_a_row_sees_reaches_it(backend, narrow, name):
    q, k, v = normal(backend, torch.bfloat16, (2, 1, 4, 64), (2, 700, 1, 64), (2, 700, 1, 64))
    {"k": k, "v": v}[name][0, 555] = torch.nan
    out = exattn.attention(q, k.to(narrow), v.to(narrow))
    assert out[0].isnan().all() and out[1].isfinite().all()


def test_scales_may_be_numbers(backend):
    request = build(Serving(types="-/e4m3/e4m3"), torch.bfloat16, backend.device)
    request.exact["k"] *= 0.25
    request.exact["v"] *= 0.5
    numbers = exattn.attention(**request.arguments, k_scale=0.25, v_scale=0.5, return_lse=True)
    compare(dict(zip(("out", "lse"), numbers, strict=True)), request.expect())


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("name", TYPES)
def test_numpy_arrays(backend, name):
    request = build(Serving(page=16, types="/".join([name] * 3), scales="head/token/4"), None, "cpu")
    kind = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "int8": np.int8}[name]
    tensors = {n: t for n, t in request.arguments.items() if torch.is_tensor(t)}
    out = exattn.attention(
        **{n: t.view(INT8).numpy().view(kind) if n in "qkv" else t.numpy() for n, t in tensors.items()}
    )
    assert out.dtype == ml_dtypes.bfloat16
    assert_same_bits({"out": torch.from_numpy(out.view(np.int16)).view(torch.bfloat16)}, request.run())


@pytest.mark.parametrize("invariant", [False, True])
def test_131072_equal_scores_over_ones_give_one(backend, invariant):
    v = torch.ones(1, 131072, 1, 128, device=backend.device).to(E4M3)
    for queries in (1, 9) if backend.device == "cpu" else (1, 9, 200, 17000):
        q = torch.zeros(1, queries, 1, 128, device=backend.device).to(E4M3)
        assert_near("out", exattn.attention(q, v, v, out=q.float(), batch_invariant=invariant), 1, 1e-4)


@pytest.mark.parametrize("queries", [1, 200])
def test_small_weights_beside_a_large_one_still_count(backend, queries):
    q, k = (torch.zeros(1, rows, 1, 128, device=backend.device) for rows in (queries, 4096))
    q[..., 0], k[:, 5, :, 0] = 1, 8
    out = exattn.attention(q.to(E4M3), k.to(E4M3), torch.ones_like(k).to(E4M3), scale=1.0)
    assert_near("out", out, 1, 2**-8)


def test_e4m3_is_more_accurate_than_e5m2(backend):
    inputs = normal(backend, torch.float64, (2, 130, 32, 128), (2, 130, 2, 128), (2, 130, 2, 128))
    exact, _ = reference.attention(*inputs)
    errors = [(exattn.attention(*(t.to(narrow) for t in inputs)) - exact).norm() for narrow in (E4M3, E5M2)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.cases(
    [
        FP8.but(queries=130, keys=200, batch=1, heads=32, kv_heads=2, size=256),
        Serving(8, 1100, 256, batch=1, heads=32, kv_heads=16, window=(1023, 0), page=16, types="-/e4m3/e4m3"),
    ]
)
def test_shapes_that_have_failed_elsewhere(backend, case):
    check_serving(backend, case, torch.bfloat16)
