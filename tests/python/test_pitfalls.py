"""Kinds of fault that attention kernels are prone to. Limits, dropout, merging and bad lengths have their own files."""

import math

import pytest
import torch

import exattn
import reference
from cases import Case, build, check_case
from checking import assert_near, call_of, check, compare, expect, integers, normal, rounding_step, run
from exattn import flash_attn, flash_attn_3

INF = math.inf


def filled(backend, dtype, value, *shape):
    return torch.full(shape, value, dtype=dtype, device=backend.device)


def assert_finite(results):
    assert [name for name, tensor in results.items() if not tensor.isfinite().all()] == []


class TestEmptyRows:
    @pytest.mark.cases(
        [
            Case(packed=(1, 1), packed_keys=(0, 4)),
            Case(packed=(0, 0, 1023), packed_keys=(0, 1, 2045), size=128, heads=1),
            Case(
                packed=(1,) * 24, packed_keys=tuple(0 if n in (1, 10) else 150 for n in range(24)), heads=8, kv_heads=2
            ),
        ]
    )
    def test_sequences_without_queries_or_keys_leave_the_others_alone(self, backend, case):
        check_case(backend, torch.bfloat16, case)

    def test_a_row_with_no_key_is_exactly_empty(self, backend, dtype):
        q, k, v = normal(backend, dtype, (1, 6, 2, 8), (1, 10, 2, 8), (1, 10, 2, 8))
        keeps = torch.arange(6, device=backend.device)[:, None] < 5
        for option in ({"mask": keeps}, {"bias": filled(backend, dtype, 0, 6, 10).where(keeps, -INF)}):
            results = check(q, k, v, **option)
            assert_near("out", results["out"][:, 5:], 0)
            assert_near("dq", results["dq"][:, 5:], 0)
            assert_near("lse", results["lse"][..., 5:], -INF)

    def test_no_query_heads_give_zero_gradients(self, backend):
        q, k, v = normal(backend, torch.bfloat16, (2, 5, 0, 8), (2, 7, 1, 8), (2, 7, 1, 8))
        results = run(call_of(q, k, v))
        assert_near("dk", results["dk"], 0)
        assert_near("dv", results["dv"], 0)


class TestWindows:
    @pytest.mark.parametrize(
        ("queries", "keys", "options", "counts"),
        [
            (2, 5, {"causal": True}, [4, 5]),
            (2, 5, {"causal": True, "offset": 0}, [1, 2]),
            (128, 128, {"causal": True, "window": (-1, 0)}, range(1, 129)),
            (300, 300, {"causal": True, "window": (128, None)}, [min(i, 128) + 1 for i in range(300)]),
            (256, 256, {"window": (16, 16)}, [min(i, 16) + 1 + min(255 - i, 16) for i in range(256)]),
            (8, 1500, {"window": (1023, 0)}, [1024] * 8),
            (3, 8, {}, [8] * 3),
        ],
        ids=["bottom right", "top left", "open", "w + 1 keys", "both sides", "few queries", "natural log"],
    )
    def test_the_lse_of_equal_scores_counts_the_keys(self, backend, queries, keys, options, counts):
        q, k = (filled(backend, torch.float16, 0, 1, rows, heads, 64) for rows, heads in ((queries, 8), (keys, 2)))
        _, lse = exattn.attention(q, k, k, return_lse=True, **options)
        assert_near("lse", lse, [math.log(count) for count in counts], 1e-5)


class TestExtremeScores:
    @pytest.mark.parametrize("keys", [1, 200])
    @pytest.mark.parametrize("dropout", [0.0, 0.01])
    @pytest.mark.parametrize("value", [133120.0, -10000.0])
    def test_huge_equal_inputs(self, backend, value, dropout, keys):
        for dtype in set(backend.dtypes) - {torch.float16}:
            x = filled(backend, dtype, value, 1, keys, 1, 64)
            results = run(call_of(x, x, x, dropout=dropout, seed=1))
            assert_finite(results)
            if not dropout:
                assert_near("out", results["out"], x, rounding_step(dtype) * abs(value))

    @pytest.mark.only_on("cpu")
    @pytest.mark.parametrize(("factor", "scale"), [(2.0**64, 0.3 * 2.0**-123), (2.0**-64, 0.6 * 2.0**125)])
    def test_products_beyond_float32_under_a_scale_that_brings_them_back(self, backend, factor, scale):
        q, k, v, d_out = normal(backend, torch.bfloat16, *[(1, 70, 1, 64)] * 4)
        found = run(call_of(q * factor, k * factor, v, d_out, scale=scale))
        found["dq"], found["dk"] = found["dq"] * factor, found["dk"] * factor
        compare(found, expect(call_of(q, k, v, d_out, scale=scale * factor**2)))

    def test_huge_equal_tokens_under_dropout(self, backend):
        """What an encoder layer makes of a constant input."""
        for dtype in set(backend.dtypes) - {torch.float16}:
            q, k, v = ((1e4 * t).repeat(1, 70, 1, 1) for t in normal(backend, dtype, *[(1, 1, 16, 64)] * 3))
            assert_finite(run(call_of(q, k, v, dropout=0.01, seed=1)))

    @pytest.mark.parametrize("scale", [1e4, -1e12, 1e30])
    def test_scores_of_any_size_pick_one_value(self, backend, scale):
        q, k, v = normal(backend, torch.bfloat16, *[(1, 200, 2, 64)] * 3)
        q[..., 1:], k[:, 77, :, 0], k[:, 150, :, 0] = 0, 8, -8
        q[..., 0] = q[..., 0].sign()
        results = run(call_of(q, k, v, scale=scale))
        assert_finite(results)
        assert_near("out", results["out"], v[:, 77:78].where(q[..., :1] * scale > 0, v[:, 150:151]), 1e-6)

    @pytest.mark.parametrize("masked", [False, True])
    def test_scores_far_below_zero_are_not_outdone_by_a_tiles_padding(self, backend, dtype, masked):
        q, k, v = normal(backend, dtype, *[(1, 320, 2, 64)] * 3)
        q, k = q * 0.1, k * 0.1
        q[..., 0], k[..., 0] = 1, -960
        check(q, k, v, mask=filled(backend, torch.bool, True, 320, 320) if masked else None)

    @pytest.mark.parametrize("first", [-INF, -3e4, -100.0, 100.0])
    def test_the_first_and_last_tiles_lie_far_from_the_rest(self, backend, dtype, first):
        q, k, v = normal(backend, dtype, (1, 70, 2, 64), *[(1, 700, 2, 64)] * 2)
        bias = filled(backend, dtype, first, 700)
        bias[260:440] = 0
        check(q, k, v, bias=bias)

    @pytest.mark.only_on("cuda")
    @pytest.mark.parametrize("levels", [(130, 20, 12, 5, -3, -110), (-90, 0, 300, -5, 1e3, 0)], ids=str)
    @pytest.mark.parametrize(("size", "value_size"), [(64, 64), (96, 96), (192, 128), (256, 256), (512, 512)])
    def test_scores_that_leap_between_tiles_in_each_kernel(self, backend, dtype, size, value_size, levels):
        q, k, v = normal(backend, dtype, (1, 400, 2, size), (1, 768, 2, size), (1, 768, 2, value_size))
        q[..., 0], k[..., 0] = 8, torch.tensor(levels, device=backend.device).repeat_interleave(128)[:, None]
        check(q, k, v, scale=0.125)
        check(q, k, v, scale=0.125, mask=filled(backend, torch.bool, True, 400, 768))

    @pytest.mark.parametrize(("sign", "window"), [(1, (None, 0)), (-1, (200, 0))], ids=["rising", "falling"])
    @pytest.mark.parametrize("size", [64, 128, 256])
    @pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
    def test_scores_that_leap_in_a_tile_that_hides_still_higher_ones(self, backend, narrow, size, sign, window):
        q, k, v = normal(backend, torch.float32, *[(1, 700, 2, size)] * 3)
        q[..., 0], q[..., 1:], k[..., 0] = sign, 0, 0
        for first_key, level in ((150, 12), (270, 128), (330, 256), (560, 448)):
            k[:, first_key:, :, 0] = level
        q, k, v = (t.to(narrow) for t in (q, k, v))
        out, lse = exattn.attention(q, k, v, scale=1.0, window=window, return_lse=True)
        exact_out, exact_lse = reference.attention(q.double(), k.double(), v.double(), scale=1.0, window=window)
        assert_near("out", out, exact_out, 4 * rounding_step(out.dtype))
        assert_near("lse", lse, exact_lse, 1e-3)

    def test_the_keys_behind_a_first_one_that_takes_nearly_all_weight_keep_their_digits(self, backend, dtype):
        q, k = (filled(backend, dtype, 0, 1, rows, 2, 64) for rows in (300, 640))
        v = torch.full_like(k, 1024)
        q[..., 0], k[:, 0, :, 0], v[:, :128] = 1, 18, 0
        out = exattn.attention(q, k, v, scale=1.0)
        exact = 512 * 1024 / (math.exp(18) + 639)
        assert_near("out", out, exact, 2 * rounding_step(dtype) * exact)

    @pytest.mark.only_on("cuda")
    @pytest.mark.parametrize("keys", [1 << 14, 1 << 18])
    def test_very_many_keys_behind_such_a_one_still_count(self, backend, dtype, keys):
        q, k = filled(backend, dtype, 0, 1, 384, 132, 64), filled(backend, dtype, 0, 1, keys, 1, 64)
        q[..., 0], k[:, 0, :, 0] = 1, 18
        out = torch.full_like(q, torch.nan, dtype=torch.float32)
        assert_near("out", exattn.attention(q, k, torch.ones_like(k), scale=1.0, out=out), 1, 2**-10)

    def test_one_large_key_channel(self, backend, dtype):
        q, k, v = normal(backend, dtype, *[(1, 2, 8, 8)] * 3)
        k[..., 3] += 70
        q[:, 0, :, 3], q[:, 1, :, 3] = 2.48, -4.25
        check(q, k, v)

    def test_one_key_leaves_nothing_for_dq_and_dk(self, backend, dtype):
        q, k, v = (3 * t for t in normal(backend, dtype, (4, 5, 2, 16), *[(4, 1, 2, 16)] * 2))
        results = check(q, k, v, d_out=torch.ones_like(q))
        assert_near("dq", results["dq"], 0, 1e-3)
        assert_near("dk", results["dk"], 0, 1e-3)

    def test_the_lowest_finite_bias_is_only_a_bias(self, backend, dtype):
        q, k, v = normal(backend, dtype, *[(1, 150, 2, 64)] * 3)
        bias = filled(backend, torch.float32, 0, 150, 150)
        bias[1], bias[:, :140] = torch.finfo(torch.float32).min, torch.finfo(torch.float32).min
        results = run(call_of(q, k, v, bias=bias))
        assert_finite(results)
        tolerance = 4 * rounding_step(dtype)
        assert_near("out", results["out"][:, 1:2], v.double().mean(1, keepdim=True), tolerance)
        assert_near("out", results["out"][:, 2:], exattn.attention(q[:, 2:], k[:, 140:], v[:, 140:]), tolerance)

    @pytest.mark.parametrize("scale", [0.0, -1.0])
    def test_a_scale_never_multiplies_the_mask(self, backend, dtype, scale):
        (v,) = normal(backend, dtype, (1, 8, 2, 16))
        results = check(torch.zeros_like(v), torch.zeros_like(v), v, causal=True, scale=scale)
        means = v.double().cumsum(1) / torch.arange(1, 9, device=backend.device).view(8, 1, 1)
        assert_near("out", results["out"], means, 4 * rounding_step(dtype))


class TestNaN:
    @pytest.mark.parametrize("options", [{}, {"softcap": 20.0}], ids=str)
    @pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
    def test_a_nan_that_a_row_sees_reaches_it(self, backend, dtype, name, options):
        inputs = dict(zip("qkv", normal(backend, dtype, *[(1, 300, 1, 64)] * 3), strict=True))
        if name == "bias":
            inputs["bias"] = filled(backend, dtype, 0, 1, 300, 300)
        inputs[name][0, 200, ..., 5] = torch.nan
        reached = exattn.attention(**inputs, causal=True, **options)[0, :, 0, 5].isnan().nonzero().flatten().tolist()
        assert reached == (list(range(200, 300)) if name in "kv" else [200])

    def test_queries_that_are_all_nan(self, backend, dtype):
        (k,) = normal(backend, dtype, (2, 16, 4, 8))
        out, lse = exattn.attention(torch.full_like(k, torch.nan), k, k, return_lse=True)
        assert out.isnan().all()
        assert lse.isnan().all()

    @pytest.mark.parametrize("poison", [math.nan, INF])
    @pytest.mark.parametrize("by", ["mask", "key_range", "window"])
    def test_a_masked_key_may_hold_anything(self, backend, dtype, by, poison):
        q, k, v = normal(backend, dtype, (1, 20, 2, 64), *[(1, 200, 2, 64)] * 2)
        option = {
            "mask": torch.arange(200, device=backend.device) != 150,
            "key_range": (integers(backend, [151]), None),
            "window": (29, 0),
        }[by]
        clean = exattn.attention(q, k, v, **{by: option})
        k[:, 150] = poison
        assert_near("out", exattn.attention(q, k, v, **{by: option}), clean, 4 * rounding_step(dtype))

    @pytest.mark.parametrize("poison", [math.nan, INF])
    def test_a_masked_key_reaches_no_gradient(self, backend, dtype, poison):
        q, k, v = normal(backend, dtype, (1, 20, 2, 64), *[(1, 200, 2, 64)] * 2)
        call = call_of(q, k, v, mask=torch.arange(200, device=backend.device) != 150)
        expected = expect(call)
        k[:, 150] = poison
        compare(run(call), expected)

    @pytest.mark.cases(
        [
            Case(1, 128, batch=4, heads=8, kv_lengths=(32, 64, 96, 48)),
            Case(packed=(144, 288, 130), spare=2),
            Case(packed=(12, 8, 8, 12), q_lengths=(9, 8, 8, 12), kv_lengths=(9, 8, 8, 12), causal=True),
        ]
    )
    def test_rows_past_a_length_add_nothing_and_get_zeros(self, backend, dtype, case):
        check_case(backend, dtype, case)

    def test_padding_adds_nothing_where_the_keys_are_cut_in_two(self, backend, dtype):
        lengths = (9, 8, 3, 12)  # the third sequence has no key in the second half
        call = build(Case(12, batch=4, q_lengths=lengths, kv_lengths=lengths), dtype, backend.device)
        halves = [
            {"k": call.k[:, start : start + 6], "v": call.v[:, start : start + 6], "q": call.q}
            | call.options
            | {"kv_lengths": (call.options["kv_lengths"] - start).clamp(0, 6)}
            for start in (0, 6)
        ]
        parts = [exattn.attention(**half, return_lse=True, out=call.q.float().clone()) for half in halves]
        out, lse = exattn.merge(*zip(*parts, strict=True))
        _, dks, dvs = zip(*(exattn.backward(call.d_out, **half, out=out, lse=lse) for half in halves), strict=True)
        compare({"out": out.to(dtype), "lse": lse, "dk": torch.cat(dks, 1), "dv": torch.cat(dvs, 1)}, expect(call))

    def test_a_bias_past_the_lengths_may_hold_anything(self, backend, dtype):
        q, k, v, bias = normal(backend, dtype, *[(1, 150, 2, 64)] * 3, (150, 150))
        bias[100:], bias[:, 70:] = torch.nan, torch.nan
        check(q, k, v, bias=bias, q_lengths=integers(backend, [100]), kv_lengths=integers(backend, [70]))


class TestStrides:
    def test_inputs_that_start_a_few_elements_into_a_buffer(self, backend, dtype):
        buffers = normal(backend, dtype, *[(6 * 64 * 4 * 64 + shift,) for shift in (1, 2, 3)])
        check(*(buffer[-6 * 64 * 4 * 64 :].view(6, 64, 4, 64) for buffer in buffers))

    @pytest.mark.parametrize("shape", [(1, 90, 2, 64), (3, 90, 1, 64), (3, 1, 2, 64), (3, 90, 2, 1)], ids=str)
    def test_keys_and_values_that_repeat_along_an_axis(self, backend, dtype, shape):
        q, k, v = normal(backend, dtype, (3, 70, 2, 64), shape, shape)
        check(q, k.expand(3, 90, 2, 64), v.expand(3, 90, 2, 64), causal=True)

    @pytest.mark.parametrize("name", ["mask", "bias"])
    def test_one_query_under_a_mask_or_bias_cut_from_a_larger_one(self, backend, dtype, name):
        q, k, v, larger = normal(backend, dtype, (2, 1, 4, 64), *[(2, 33, 2, 64)] * 2, (2, 4, 50, 50))
        check(q, k, v, **{name: (larger > 0 if name == "mask" else larger)[:, :, 32:33, 1:34]})

    def test_an_lse_stored_with_the_heads_last(self, backend, dtype):
        q, k, v, d_out = normal(backend, dtype, *[(2, 128, 4, 64)] * 4)
        out, lse = exattn.attention(q, k, v, return_lse=True)
        dense, turned = (exattn.backward(d_out, q, k, v, out, x) for x in (lse, lse.mT.contiguous().mT))
        assert all(map(torch.equal, dense, turned))

    def test_calls_of_one_shape_share_no_plan(self, backend):
        for strides in ("dense", "heads_first", "odd"):
            for dtype in backend.dtypes:
                check_case(backend, dtype, Case(64, heads=4, kv_heads=1, strides=strides))


@pytest.mark.one_per_device
@pytest.mark.parametrize("interface", [flash_attn, flash_attn_3], ids=["2", "3"])
def test_a_sequence_longer_than_the_stated_maximum_gets_its_full_result(backend, interface):
    q, k, v, d_out = normal(backend, torch.bfloat16, *[(1000, 1, 64)] * 4)
    offsets, leaves = integers(backend, [0, 1000]), [t.clone().requires_grad_() for t in (q, k, v)]
    out = interface.flash_attn_varlen_func(*leaves, offsets, offsets, 128, 128)
    results = dict(zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, leaves, d_out)), strict=True))
    compare(results, expect(call_of(q, k, v, d_out, cu_seqlens=offsets)))


class TestScoreOptions:
    def test_a_sink_counts_once(self, backend, dtype):
        q, v = filled(backend, dtype, 0, 1, 1, 1, 64), filled(backend, dtype, 1, 1, 1024, 1, 64)
        out = exattn.attention(q, v, v, window=(2, 0), sinks=filled(backend, torch.float32, 0, 1))
        assert_near("out", out, 0.75, rounding_step(dtype))

    def test_a_sink_counts_once_however_the_keys_are_split(self, backend, dtype):
        q, v = filled(backend, dtype, 0, 1, 1, 1, 64), filled(backend, dtype, 1, 1, 8192, 1, 64)
        out = exattn.attention(q, v, v, sinks=filled(backend, torch.float32, math.log(8192), 1))
        assert_near("out", out, 0.5, rounding_step(dtype))

    @pytest.mark.parametrize("sink", [-INF, -1e4, 1e4])
    def test_sinks_far_from_the_scores(self, backend, dtype, sink):
        q, k, v = normal(backend, dtype, (1, 30, 2, 64), *[(1, 20, 2, 64)] * 2)
        check(q, k, v, causal=True, sinks=filled(backend, dtype, sink, 2))

    def test_the_cap_is_c_times_tanh_of_s_over_c(self, backend, dtype):
        q, k = filled(backend, dtype, 1, 1, 1, 1, 1), integers(backend, [0, 100]).to(dtype).view(1, 2, 1, 1)
        _, lse = exattn.attention(q, k, k, softcap=15.0, return_lse=True)
        assert_near("lse", lse, math.log1p(math.exp(15 * math.tanh(100 / 15))), 15 * rounding_step(dtype))

    @pytest.mark.cases(
        [Case(1024, size=128, heads=32, causal=True, softcap=10.0, only_on="cuda"), Case(64, bias="bhqk")]
    )
    def test_their_backward_passes_end_with_every_gradient(self, backend, case):
        check_case(backend, torch.bfloat16, case)
