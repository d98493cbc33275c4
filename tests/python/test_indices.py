"""Keys that each row names by `key_indices`, in both passes."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import exattn
import reference
from cases import Case, build, check_case
from checking import assert_near, assert_same_bits, call_of, compare, expect, integers, normal, run
from serving import Serving, check_serving, latent

BASE = Case(queries=21, keys=300, heads=8, kv_heads=2, indices=70)
WIDE = BASE.but(queries=9, heads=40)  # a group that is too large for the narrow products
LATENT = Case(queries=3, keys=150, batch=1, size=576, value_size=512, kv_heads=1, indices=100)
SERVED = Serving(keys=700, indices=150)


def latent_call(case, dtype, device):
    call = build(case, dtype, device)
    call.v = call.k[..., : case.value_size]
    return call


def check_call(call):
    results = run(call)
    compare(results, expect(call))
    return results


def test_smoke_forward(backend):
    check_serving(backend, Serving(queries=5, keys=200, heads=32, size=128, indices=70), torch.bfloat16)


def test_smoke_latent_forward(backend):
    check_serving(backend, latent(queries=2, keys=300, batch=1, heads=64, indices=200), torch.bfloat16)


def test_smoke_latent_pages(backend):
    check_serving(backend, latent(keys=300, heads=16, page=64, indices=130, pattern="top"), torch.bfloat16)


def test_smoke_gradients(backend):
    check_case(backend, torch.bfloat16, Case(queries=5, keys=200, batch=1, heads=32, kv_heads=2, size=128, indices=70))


def test_smoke_latent_gradients(backend):
    check_call(latent_call(LATENT.but(heads=64), torch.bfloat16, backend.device))


@pytest.mark.cases(
    [
        *(BASE.but(heads=2 * group, size=size) for group, size in ((1, 64), (7, 128), (16, 256), (7, 37), (20, 37))),
        BASE.but(queries=4, keys=200, batch=1, heads=130, kv_heads=1),
        BASE.but(size=192, value_size=128, heads=2),
        *(case.but(key_block=block, indices=n) for case in (BASE, WIDE) for block, n in ((3, 47), (64, 3))),
        BASE.but(key_block=1000, indices=2),
        *(BASE.but(indices=count) for count in (0, 1, 64, 129)),
        *(case.but(pattern=pattern, indices=200) for case in (BASE, WIDE) for pattern in ("top", "late", "crowded")),
        *(BASE.but(index_axes=axes) for axes in ("1h", "b1", "11")),
        Case(queries=2, keys=5000, batch=1, heads=4, kv_heads=1, indices=3001),
        Case(queries=1, keys=1500, batch=1, heads=24, kv_heads=1, indices=2500, sinks=True),
        Case(queries=1130, keys=400, batch=1, heads=2, kv_heads=1, indices=37),
        Case(queries=1130, keys=70, batch=1, heads=1, indices=5, pattern="crowded"),
        Case(queries=1, keys=300, batch=1, heads=2, kv_heads=1, indices=300, key_block=64),
    ]
)
def test_shapes(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases([LATENT.but(heads=16, key_block=3, indices=45), LATENT.but(heads=64), LATENT.but(heads=128)])
def test_latent(backend, case):
    check_call(latent_call(case, backend.dtypes[case.heads // 64 % len(backend.dtypes)], backend.device))


OPTIONS = [
    {"causal": True, "keys": 40},
    {"window": (100, 20), "offset": (150, -5)},
    {"causal": True, "q_lengths": (9, 4), "kv_lengths": (130, 300), "key_block": 3},
    {"kv_lengths": (0, 299), "key_block": 64, "indices": 4},
    {"key_range": "random"},
    {"mask": "bhqk"},
    {"mask": "qk", "tiled": True, "key_block": 3},
    {"bias": "bhqk", "holes": True},
    {"bias": "k", "narrow": True, "key_block": 3},
    {"alibi": "bh", "key_block": 3},
    {"softcap": 2.0, "spread": 3.0, "scale": -0.2},
    {"sinks": True, "d_lse": True},
    {"dropout": 0.3, "keys": 60},
    {"layout": "bhsd", "strides": "heads_first", "int64": True},
    {"strides": "odd", "buffers": "same"},
    {"strides": "every_other", "buffers": "float32"},
    {"packed": (5, 0, 17, 1), "packed_keys": (200, 9, 70, 0), "spare": 3},
    {"packed": (30, 11), "causal": True, "indices": 9, "key_block": 3, "index_axes": "b1", "dropout": 0.2},
    {"packed": (7, 3), "packed_keys": (90, 200), "q_lengths": (5, 3), "kv_lengths": (80, 150), "bias": "hqk"},
    {"causal": True, "mask": "b1qk", "bias": "h1k", "alibi": "h", "softcap": 5.0, "sinks": True, "dropout": 0.1},
]


@pytest.mark.cases([case.but(**option) for option in OPTIONS for case in (BASE.but(queries=9), WIDE)])
def test_options(backend, case):
    check_case(backend, backend.dtypes[len(str(case)) % len(backend.dtypes)], case)


@pytest.mark.cases(
    [
        *(SERVED.but(page=page, kv_lengths=(700, 333)) for page in (1, 16, 48)),
        SERVED.but(page=16, queries=3, heads=40, causal=True, key_block=3, indices=50, size=128),
        SERVED.but(page=48, key_block=64, indices=5, kv_lengths=(650, 100), int64=True),
        SERVED.but(page=64, packed=(1, 20, 3), packed_keys=(500, 20, 130), causal=True, index_axes="b1"),
        SERVED.but(page=16, window=(200, 0), sinks=True, alibi="h", bias="bhqk"),
        SERVED.but(types="-/e4m3/e4m3", scales="-/tensor/tensor", size=128),
        SERVED.but(types="-/int8/e5m2", scales="-/token/head", page=16, heads=40),
        SERVED.but(types="e4m3/e4m3/e4m3", scales="token/16/16", queries=4, size=128),
        SERVED.but(invariant=True, page=16, indices=1500),
        latent(keys=400, batch=1, heads=128, page=64, indices=300, queries=2),
        latent(keys=400, heads=16, page=1, indices=2100),
        latent(keys=400, heads=64, page=64, indices=200, types="-/e4m3/e4m3", scales="-/tensor/tensor"),
    ]
)
def test_caches(backend, case):
    check_serving(backend, case)


def test_a_key_that_is_named_twice_counts_twice(backend, dtype):
    q, k = torch.zeros(2, 1, 3, 1, 64, dtype=dtype, device=backend.device)
    v = torch.eye(64, dtype=dtype, device=backend.device)[None, :3, None]
    indices = integers(backend, [[2, 0, 2, 2], [-1, -1, -1, -1], [-1, 1, -1, -1]])[None, :, None]
    out, lse = exattn.attention(q, k, v, key_indices=indices, return_lse=True)
    assert_near("out", out[0, :, 0, :3], [[0.25, 0, 0.75], [0, 0, 0], [0, 1, 0]])
    assert_near("lse", lse[0, 0], torch.tensor([4.0, 0, 1]).log(), 1e-6)


@pytest.mark.cases([BASE, WIDE, BASE.but(key_block=3, indices=20), LATENT.but(heads=16)])
def test_keys_that_are_not_named_may_hold_anything(backend, case):
    call = (latent_call if case.size == 576 else build)(case, torch.bfloat16, backend.device)
    indices = call.options["key_indices"]
    indices.masked_fill_(indices % 3 == 0, -1)  # key 0 among them, which a loader might read in place of none
    before = run(call)
    unnamed = torch.arange(case.keys, device=backend.device) // case.key_block % 3 == 0
    call.k[:, unnamed], call.v[:, unnamed] = torch.nan, torch.inf
    assert_same_bits(run(call), before)
    assert not before["dk"][:, unnamed].any() and not before["dv"][:, unnamed].any()


@pytest.mark.cases([case.but(**hides) for case in (BASE, WIDE) for hides in ({"mask": "k"}, {"bias": "k"}, {})])
def test_named_keys_that_are_hidden_may_hold_anything(backend, case):
    call = build(case, torch.bfloat16, backend.device)
    hidden = torch.arange(case.keys, device=backend.device) >= 200
    if case.mask or case.bias:
        call.options |= {"mask": ~hidden} if case.mask else {"bias": torch.where(hidden, -torch.inf, 0)}
    else:
        call.options["key_range"] = (None, integers(backend, [[200]]))
    expected = expect(call)
    call.k[:, 200:250], call.v[:, 230:] = torch.nan, torch.inf
    compare(run(call), expected)


@pytest.mark.cases([BASE, WIDE, BASE.but(mask="k")])
def test_a_nan_reaches_the_rows_that_name_it(backend, case):
    call = build(case, torch.bfloat16, backend.device)
    if case.mask:
        call.options["mask"][7] = True
    call.v[:, 7, :, 3] = torch.nan
    out = exattn.attention(call.q, call.k, call.v, **call.options)
    sees = (call.options["key_indices"] == 7).any(-1).repeat_interleave(case.heads // case.kv_heads, -1)
    assert sees.any() and torch.equal(out[..., 3].isnan(), sees) and out[..., 4:].isfinite().all()


@pytest.mark.cases([BASE, WIDE.but(key_block=3)])
@pytest.mark.parametrize("danger", ["scores", "values", "bias"])
def test_huge_numbers(backend, case, danger):
    call = build(case.but(spread=300.0 if danger == "scores" else 1.0), torch.bfloat16, backend.device)
    if danger == "values":  # their sums overflow before they are divided
        call.q, call.v, call.d_out = call.q / 64, call.v.abs().clamp(max=3) * 1e38, call.d_out / 2**40
    if danger == "bias":  # which leaves the LSE no bits for a row's sum
        call.q, call.options["bias"] = call.q * 0, torch.full((1,), -(2.0**30), device=backend.device)
    check_call(call)


@pytest.mark.cases([WIDE.but(queries=150, keys=90, batch=1), BASE.but(queries=1, indices=2000), BASE.but(queries=300)])
def test_the_same_bits_on_every_run_and_at_any_number_of_threads(backend, guards, case):
    call = build(case.but(dropout=0.1, sinks=True, buffers="float32"), torch.bfloat16, backend.device)
    first, threads = {name: t.clone() for name, t in run(call).items()}, torch.get_num_threads()
    try:
        for count, filling in ((1, 0), (3, 0x3C), (7, 0xFF)):
            torch.set_num_threads(count)
            guards.filling = filling
            assert_same_bits(run(call), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.cases([BASE.but(indices=700), WIDE.but(indices=700)])
def test_batch_invariant_rows_keep_their_bits_alone(backend, case):
    call = build(case, torch.bfloat16, backend.device)
    q, k, v, indices = call.q, call.k, call.v, call.options["key_indices"]
    whole = exattn.attention(q, k, v, key_indices=indices, batch_invariant=True)
    alone = exattn.attention(q[1:, 4:5], k[1:], v[1:], key_indices=indices[1:, 4:5], batch_invariant=True)
    assert_same_bits({"out": alone}, {"out": whole[1:, 4:5]})


BAD_INDICES = [(-2, 1), (300, 1), (100, 3), (5, 64), (2**31 - 1, 3), (-(2**31), 1), (2**32 + 5, 1), (2**63 - 1, 64)]


def call_with_bad_index(backend, guards, index, block):
    call = build(BASE.but(key_block=block, int64=index >= 2**31), torch.bfloat16, backend.device)
    call.k, call.v, call.options["key_indices"] = map(guards.copy, (call.k, call.v, call.options["key_indices"]))
    call.options["key_indices"][1, 20, 1, 69] = index
    return call


@pytest.mark.parametrize(("index", "block"), BAD_INDICES)
def test_bad_indices_are_refused_where_they_are_checked(backend, guards, monkeypatch, index, block):
    monkeypatch.setenv("EXATTN_CHECK", "1")
    call = call_with_bad_index(backend, guards, index, block)
    out = torch.zeros_like(call.q)
    with pytest.raises(ValueError, match=rf"^key_indices holds {index} "):
        exattn.attention(call.q, call.k, call.v, out=out, **call.options)
    assert not out.any()


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize(("index", "block"), BAD_INDICES)
def test_bad_indices_name_no_key_and_are_reported_late(backend, guards, reports, index, block):
    call = call_with_bad_index(backend, guards, index, block)
    results = run(call)
    assert len(reports) == 2 and all(report.startswith("key_indices") for report in reports)
    call.options["key_indices"][1, 20, 1, 69] = -1
    assert_same_bits(run(call), results)
    assert len(reports) == 2


@pytest.mark.one_per_device
def test_each_bad_argument_is_named(backend):
    q, k, bias = normal(backend, torch.bfloat16, (2, 5, 4, 16), (2, 9, 2, 16), (5, 9))

    def zeros(*shape):
        return integers(backend, 0).expand(shape)

    good = zeros(2, 5, 2, 3)
    for exception, start, options in (
        (TypeError, "key_indices has type float32", {"key_indices": good.float()}),
        (TypeError, "key_indices must be", {"key_indices": [0]}),
        (ValueError, "key_indices has rank 3", {"key_indices": good[0]}),
        (ValueError, "key_indices .* batch", {"key_indices": zeros(3, 5, 2, 3)}),
        (ValueError, "key_indices .* queries", {"key_indices": zeros(2, 1, 2, 3)}),
        (ValueError, "key_indices .* key heads", {"key_indices": zeros(2, 5, 4, 3)}),
        (ValueError, "key_block is 2, but key_indices is missing", {"key_block": 2}),
        (TypeError, "key_block", {"key_indices": good, "key_block": 1.5}),
        *((ValueError, "key_block", {"key_indices": good, "key_block": n}) for n in (0, -1, 2**29, 2**63 - 1)),
    ):
        with pytest.raises(exception, match=f"^{start}"):
            exattn.attention(q, k, k, **options)
    out, lse = exattn.attention(q, k, k, key_indices=good, bias=bias, return_lse=True)
    with pytest.raises(NotImplementedError, match=r"^d_bias .* key_indices"):
        exattn.backward(out, q, k, k, out, lse, key_indices=good, bias=bias, d_bias=torch.empty_like(bias))
    with pytest.raises(NotImplementedError, match=r"^bias requires grad.* key_indices"):
        exattn.attention(q, k, k, key_indices=good, bias=bias.requires_grad_())


@pytest.mark.only_on("cpu")
@pytest.mark.one_per_device
def test_cost_follows_the_named_pairs(backend):
    """All pairs would take hours."""
    q, k, v = normal(backend, torch.float32, (1, 2**15, 1, 4), (1, 2**20, 1, 4), (1, 2**20, 1, 4))
    indices = torch.randint(2**20, (1, 2**15, 1, 2))
    call = call_of(q, k, v, key_indices=indices)
    results = run(call)
    leaves = [t.double().requires_grad_() for t in (q, k, v)]
    out, _ = reference.attention(leaves[0].transpose(0, 1), *(t[0, indices[0, :, 0]] for t in leaves[1:]))
    gradients = torch.autograd.grad(out, leaves, call.d_out.transpose(0, 1))
    for name, exact in zip(("out", "dq", "dk", "dv"), (out.detach().transpose(0, 1), *gradients), strict=True):
        assert_near(name, results[name], exact, 1e-4)


@pytest.mark.unguarded
def test_explain_and_the_flop_counter_count_the_named_pairs():
    q, k, indices = (1, 4096, 16, 128), (1, 2**20, 1, 128), (1, 4096, 1, 8)
    for backward, products in ((False, 2), (True, 5)):
        explanation = exattn.explain(q, k, k, key_indices=indices, key_block=64, backward=backward, dtype="float32")
        assert explanation.operations == 2 * products * 4096 * 16 * 512 * 128
        assert explanation.assumes_values and explanation.workspace_bytes < 2**31
    call = build(BASE.but(key_block=3), torch.float32, "cpu")
    with FlopCounterMode(display=False) as counter:
        exattn.attention(call.q, call.k, call.v, **call.options)
    assert counter.get_total_flops() == 4 * 2 * 21 * 8 * 210 * 64


@pytest.mark.unguarded
def test_compiled():
    call = build(BASE.but(key_block=3, causal=True), torch.float32, "cpu")
    attend = torch.compile(exattn.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    leaves = [t.clone().requires_grad_() for t in (call.q, call.k, call.v)]
    out = attend(*leaves, **call.options)
    found = dict(zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, leaves, call.d_out)), strict=True))
    assert_same_bits(found, run(call))


@pytest.mark.unguarded
def test_jax_gradients():
    jax = pytest.importorskip("jax")
    call = build(BASE.but(key_block=3), torch.float32, "cpu")
    expected = run(call)
    with jax.default_device(jax.devices("cpu")[0]):
        q, k, v, d_out, indices = (
            jax.numpy.asarray(t.numpy()) for t in (call.q, call.k, call.v, call.d_out, call.options["key_indices"])
        )

        def attend(q, k, v, **options):
            return exattn.attention(q, k, v, key_indices=indices, key_block=3, **options)

        out, pullback = jax.vjp(jax.jit(attend), q, k, v)
        for name, found in zip(("out", "dq", "dk", "dv"), (out, *pullback(d_out)), strict=True):
            assert_close(torch.tensor(found.tolist()), expected[name])
        with pytest.raises(NotImplementedError, match=r"^bias is differentiated.* key_indices"):
            jax.grad(lambda bias: attend(q, k, v, bias=bias).sum())(jax.numpy.zeros(300))
