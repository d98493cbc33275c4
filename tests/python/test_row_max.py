"""return_max: each row's largest score against float64, in every kind of call."""

import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import exattn
import reference
from adapters import Allocations
from checking import Expected, assert_near, assert_same_bits, compare, integers, largest_error, normal
from serving import Serving, build, latent

PREFILL = Serving(queries=300, keys=333, batch=1, heads=2, kv_heads=1)
SHORT = Serving(queries=49, keys=49, batch=5, heads=3, kv_heads=3, size=32)
DECODING = Serving(keys=1300, kv_lengths=(1300, 515), causal=True)
MIXED = Serving(packed=(1, 140, 1, 0, 3, 70), packed_keys=(1500, 300, 2, 50, 900, 70), heads=4, causal=True, spare=2)


def wave(score, batch, head, query, key):
    """Neither linear nor monotone in the score."""
    return score * torch.cos(0.1 * (query + head)) + torch.sin(score + 0.3 * key)


def distance(score, batch, head, query, key):
    return score - 0.02 * (head + 1) * (query - key).abs()


def every_third(score, batch, head, query, key):
    return torch.where((key + batch) % 3 == 0, score, -torch.inf)


def expect(request, **more):
    """The bound is the LSE's. Short sums of e4m3 products may move a score by 2^-10 of the sum of their sizes."""
    request.options = request.options | more
    options = request.options | {"largest": True}
    exact = reference.attention(**request.exact, **options)[1]
    rough = {n: t.to(request.dtype) if n in ("bias", "sinks") else t for n, t in options.items()}
    plain = reference.attention(*(t.to(request.dtype) for t in request.exact.values()), **rough)[1]
    allowance = 0.0
    if request.case.types.startswith("e4m3/e4m3") and request.arguments["q"].is_cuda:
        sizes = reference.attention(*(t.abs() for t in request.exact.values()), **options)[1]
        allowance = sizes.nan_to_num(0, 0, 0) / 2**10
    return request.expect() | {"row_max": Expected(exact, largest_error(plain, exact), 0.0, request.dtype, allowance)}


@functools.lru_cache(maxsize=2)
def prepared(case, dtype, device, score):
    request = build(case, dtype, device)
    return request, expect(request, score=score)


def check(backend, case, dtype=None, score=None):
    dtype = dtype or backend.dtypes[case.seed % len(backend.dtypes)]
    request, expected = prepared(case, dtype, backend.device, score)
    compare(request.run(return_max=True, score=score), expected, f"{backend.name} {request.dtype} {case}\n")


@pytest.mark.cases([PREFILL.but(size=size, causal=size != 128) for size in (64, 128, 256, 37)] + [SHORT, DECODING])
def test_each_type_and_head_size(backend, dtype, case):
    check(backend, case, dtype)


@pytest.mark.cases(
    [
        PREFILL.but(scale=-0.2),
        PREFILL.but(scale=-0.1, causal=True, size=128),
        PREFILL.but(scale=0.0, causal=True),
        PREFILL.but(softcap=2.0, size=128),
        PREFILL.but(softcap=3.0, scale=-0.3, window=(70, 9)),
        PREFILL.but(spread=30.0, size=128),
        PREFILL.but(size=192, value_size=128, layout="bhsd", strides="odd"),
        PREFILL.but(alibi="h", sinks=True, causal=True),
        PREFILL.but(bias="hqk", holes=True),
        PREFILL.but(mask="qk", key_range="random"),
        PREFILL.but(mask="hqk", tiled=True),
        PREFILL.but(dropout=0.5, buffers="float32"),
        PREFILL.but(batch=3, q_lengths=(300, 0, 77), kv_lengths=(5, 9, 0)),
        PREFILL.but(keys=100, causal=True),
        PREFILL.but(keys=0),
        PREFILL.but(queries=130, keys=5000, heads=1),
        PREFILL.but(invariant=True, causal=True),
        PREFILL.but(queries=700, keys=20000, size=128, only_on="cuda"),
        PREFILL.but(queries=2100, keys=2100, batch=3, heads=8, size=128, causal=True, only_on="cuda"),
    ]
)
def test_prefill(backend, case):
    check(backend, case)


@pytest.mark.cases(
    [
        *(SHORT.but(queries=n, keys=n, size=size, causal=True) for n, size in ((1, 64), (17, 128), (64, 64))),
        SHORT.but(bias="hqk", sinks=True, scale=-0.2),
        SHORT.but(packed=(3, 0, 16, 1, 7, 17, 2, 200, 4, 4, *[2] * 20), causal=True, spare=3, softcap=1.5),
    ]
)
def test_short_sequences(backend, case):
    check(backend, case)


@pytest.mark.cases(
    [
        DECODING.but(queries=3, size=128, page=16),
        DECODING.but(size=256, heads=32, kv_heads=1, scale=-0.1),
        DECODING.but(queries=16, heads=16, size=72, softcap=2.0, sinks=True),
        DECODING.but(kv_lengths=(0, 1), sinks=True),
        DECODING.but(window=(200, 0), page=3, alibi="h"),
        DECODING.but(invariant=True, page=64),
        *(Serving(keys=9000, batch=1, heads=4, kv_heads=1, size=128, page=page) for page in (None, 16)),
        Serving(keys=40001, batch=1, size=128, page=16, sinks=True, only_on="cuda"),
        MIXED,
        MIXED.but(page=16, size=128),
        MIXED.but(packed=(1, 1500, 2), packed_keys=(3000, 4000, 70), page=16, types="-/e4m3/e4m3", only_on="cuda"),
    ]
)
def test_decoding_and_pages(backend, case):
    check(backend, case)


@pytest.mark.cases(
    [
        DECODING.but(size=128, types="-/e4m3/e4m3", scales="-/token/head", page=16),
        DECODING.but(queries=4, types="-/int8/int8", scales="-/token/token"),
        DECODING.but(size=128, types="e4m3/e4m3/e4m3", scales="head/head/head"),
        PREFILL.but(types="-/e5m2/e4m3", scales="-/tensor/token", page=48, causal=True),
        PREFILL.but(size=128, types="e4m3/e4m3/e4m3", scales="head/head/head", causal=True),
        PREFILL.but(size=128, types="e4m3/e4m3/e4m3", scales="token/128/128"),
        PREFILL.but(size=128, types="int8/int8/-", scales="token/token/-"),
    ]
)
def test_8_bits(backend, case):
    check(backend, case)


@pytest.mark.cases(
    [
        *(latent(keys=700, heads=heads, page=64, kv_lengths=(700, 65)) for heads in (16, 128)),
        latent(queries=2, keys=700, heads=16, types="-/e4m3/e4m3", scales="-/tensor/tensor", causal=True),
        latent(queries=2, keys=300, batch=1, heads=64, indices=200),
        Serving(queries=5, keys=200, heads=32, size=128, indices=70),
        Serving(queries=21, keys=300, indices=70, pattern="crowded"),
        Serving(queries=3, keys=700, indices=5, key_block=64, page=16, scale=-0.2),
    ]
)
def test_latent_caches_and_key_indices(backend, case):
    check(backend, case)


@pytest.mark.parametrize("score", [wave, distance, every_third])
@pytest.mark.cases([PREFILL.but(size=128, causal=True), SHORT, MIXED.but(page=16)])
def test_score_functions(backend, case, score):
    check(backend, case, score=score)


@pytest.mark.parametrize("queries", [1, 40, 200])
@pytest.mark.parametrize("size", [64, 128])
def test_it_is_the_true_maximum_and_not_a_running_one(backend, dtype, queries, size):
    """Scores creep up by less than would make a kernel rescale, and are exact in every type."""
    keys = 2000
    q, k = torch.zeros(1, queries, 2, size), torch.zeros(1, keys, 1, size)
    q[..., :2], k[0, :, 0, 0], k[0, :, 0, 1] = 1, torch.arange(keys) // 128 / 8, torch.arange(keys) % 128 / 1024
    q, k = q.to(backend.device, dtype), k.to(backend.device, dtype)
    _, found = exattn.attention(q, k, k, scale=1.0, causal=True, return_max=True)
    assert_near("row_max", found, torch.arange(keys - queries, keys) / 1024, 1e-5)


@pytest.mark.parametrize("queries", [2, 150])
def test_nans_and_rescued_rows(backend, dtype, queries):
    q, k, v = normal(backend, dtype, (1, queries, 2, 64), *[(1, 300, 2, 64)] * 2)
    mask = (torch.arange(300, device=backend.device) != 7).repeat(queries, 1)
    _, clean = exattn.attention(q, k, v, mask=mask, return_max=True)
    k[:, 7], v[:, 7], mask[0, 7] = torch.nan, torch.inf, True
    _, found = exattn.attention(q, k, v, mask=mask, return_max=True)
    assert found[..., 0].isnan().all()
    assert_near("row_max", found[..., 1:], clean[..., 1:], 1e-4)


def test_a_row_that_a_bias_hides_has_that_bias(backend, dtype):
    q, k = normal(backend, dtype, (1, 150, 2, 64), (1, 200, 2, 64))
    bias = torch.full((150, 200), -1e9, device=backend.device)
    assert_near("row_max", exattn.attention(q, k, k, bias=bias, return_max=True)[1], -1e9, 256)


@pytest.mark.cases([PREFILL.but(causal=True), DECODING, MIXED.but(page=16)])
def test_same_bits(backend, case):
    request = build(case, backend.dtypes[0], backend.device)
    assert_same_bits(request.run(return_max=True), request.run(return_max=True))


@pytest.mark.unguarded
@pytest.mark.one_per_device
def test_every_route_gives_it_without_a_gradient(backend):
    q, k = normal(backend, torch.bfloat16, (2, 70, 2, 64), (2, 90, 2, 64))
    lengths = integers(backend, [90, 50])

    def attend(q):
        return exattn.attention(q, k, k, kv_lengths=lengths, return_max=True)

    def dispatched(q):
        with Allocations():
            return attend(q)

    def mapped(q):
        return [x[1] for x in torch.vmap(attend)(torch.stack([q.flip(1), q]))]

    out, lse, largest = exattn.attention(q, k, k, kv_lengths=lengths, return_lse=True, return_max=True)
    assert (largest.dtype, largest.shape) == (lse.dtype, lse.shape)
    (dq,) = torch.autograd.grad(exattn.attention(q.requires_grad_(), k, k, kv_lengths=lengths).sum(), q)
    for route in (attend, dispatched, mapped, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        found, row_max = route(q)
        assert not row_max.requires_grad
        assert_close((found, row_max, *torch.autograd.grad(found.sum(), q)), (out, largest, dq), atol=0.02, rtol=0.02)


def test_numpy():
    q, k = torch.randn(1, 9, 2, 8), torch.randn(1, 11, 2, 8)
    _, found = exattn.attention(q.numpy(), k.numpy(), k.numpy(), scale=1.0, return_max=True)
    assert isinstance(found, np.ndarray)
    assert_close(torch.from_numpy(found), torch.einsum("bqhd,bkhd->bhqk", q, k).amax(-1))
