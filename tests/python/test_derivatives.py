"""Forward mode and second derivatives against float64. test_tangents.py has PyTorch's transforms and the refusals.

The bound is that of gradients: three times the error of plain attention in the same type, plus a rounding step.
t_out and t_lse are the tangents of the results, and dq, dk, dv and d_bias here those of the gradients.
"""

import functools

import pytest
import torch
from torch.autograd import forward_ad

import exattn
import reference
from adapters import Allocations
from cases import Case, arranged, build
from checking import (
    GRADIENTS,
    Expected,
    as_block_mask,
    assert_same_bits,
    call_of,
    compare,
    largest_error,
    normal,
)
from exattn._frameworks.base import Framework

BASE = Case(queries=150, keys=270, batch=1, d_lse=True)
PAIR = BASE.but(batch=2, keys=140)
PACKED = BASE.but(packed=(70, 0, 1, 140), spare=2)


def inputs_of(call):
    return {name: x for name, x in call.differentiable.items() if name != "sinks"}


def direction_of(call, names=("q", "k", "v", "bias"), strides="dense"):
    """It holds NaN wherever the inputs do."""

    def like(x):
        return arranged(torch.randn(x.shape).to(x.device, x.dtype).where(~x.isnan(), torch.nan), strides)

    return {name: like(x) for name, x in inputs_of(call).items() if name in names}


def exattn_of(call):
    """A function from the inputs to (out, lse), with the default order of axes."""

    def turned(x):
        return x.transpose(-3, -2) if call.layout == "bhsd" else x

    options = call.options | {"layout": call.layout} | ({"mask": as_block_mask(call)} if call.tiled else {})

    def attend(q, k, v, **bias):
        out, lse = exattn.attention(turned(q), turned(k), turned(v), **options | bias, return_lse=True)
        return turned(out), lse

    return attend


def leaves_of(inputs):
    return {name: x.detach().requires_grad_() for name, x in inputs.items()}


def gradients(results, leaves, incoming, **keywords):
    used = [(x, d) for x, d in zip(results, incoming, strict=True) if d is not None]
    found = torch.autograd.grad([x for x, _ in used], [*leaves.values()], [d for _, d in used], **keywords)
    return dict(zip(leaves, found, strict=True))


def named(of_results, of_gradients):
    results = {name: x for name, x in zip(("t_out", "t_lse"), of_results, strict=True) if x is not None}
    return {name: x.detach() for name, x in (results | {GRADIENTS[n]: x for n, x in of_gradients.items()}).items()}


def with_duals(leaves, direction):
    return {name: forward_ad.make_dual(x, direction[name]) if name in direction else x for name, x in leaves.items()}


def tangent_of(x):
    primal, tangent = forward_ad.unpack_dual(x)
    return torch.zeros_like(primal) if tangent is None else tangent


# Three ways to the same numbers.


def forward_over_reverse(function, inputs, direction, incoming):
    with forward_ad.dual_level():
        duals = with_duals(leaves_of(inputs), direction)
        results = function(**duals)
        found = gradients(results, duals, incoming, materialize_grads=True)
        return named([*map(tangent_of, results)], {name: tangent_of(x) for name, x in found.items()})


def reverse_over_forward(function, inputs, direction, incoming):
    leaves = leaves_of(inputs)
    with forward_ad.dual_level():
        tangents = [*map(tangent_of, function(**with_duals(leaves, direction)))]
    return named(tangents, gradients(tangents, leaves, incoming))


def reverse_over_reverse(function, inputs, direction, incoming):
    leaves = leaves_of(inputs)
    seeds = leaves_of({name: x for name, x in zip(("out", "lse"), incoming, strict=True) if x is not None})
    first = gradients(function(**leaves), leaves, (seeds["out"], seeds.get("lse")), create_graph=True)
    second = gradients(first.values(), leaves | seeds, map(direction.get, first))
    return named((second.pop("out"), second.pop("lse", None)), second)


def expect(call, direction):
    def textbook(dtype):
        def cast(tensors):
            return {name: x.to(dtype).contiguous() for name, x in tensors.items()}

        options = call.options | cast({name: x for name, x in call.options.items() if name == "sinks"})
        incoming = [None if x is None else x.nan_to_num(0).to(dtype) for x in (call.d_out, call.d_lse)]
        function = functools.partial(reference.attention, **options)
        return forward_over_reverse(function, cast(inputs_of(call)), cast(direction), incoming)

    plain, exact = textbook(call.q.dtype), textbook(torch.float64)
    assert all(x.isfinite().all() for x in plain.values()), "the bound would be infinite"
    return {name: Expected(x, largest_error(plain[name], x), 0.0, torch.float32) for name, x in exact.items()}


def run(call, direction, way=reverse_over_reverse):
    return way(exattn_of(call), inputs_of(call), direction, (call.d_out, call.d_lse))


@functools.lru_cache(maxsize=2)
def prepared(case, dtype, device, moving):
    with torch.device(case.only_on or "cpu"):
        call = build(case, dtype, device)
        direction = direction_of(call, moving, case.strides)
    return call, direction, expect(call, direction)


def check(backend, dtype, case, way=reverse_over_reverse, moving=("q", "k", "v", "bias")):
    call, direction, expected = prepared(case, dtype, backend.device, moving)
    compare(run(call, direction, way), expected, f"{backend.name} {dtype} {case}\n")


@pytest.mark.cases(
    [
        *(BASE.but(size=size, causal=causal) for size, causal in ((64, False), (128, True), (256, True), (37, False))),
        BASE.but(queries=300, keys=300, heads=1, size=128, d_lse=False),
        BASE.but(size=192, value_size=128, heads=1),
        BASE.but(size=24, value_size=80, layout="bhsd", strides="heads_first"),
        BASE.but(queries=1, heads=4, kv_heads=1),
        BASE.but(queries=17, keys=17, batch=3, size=32, causal=True),
        BASE.but(queries=70, heads=6, kv_heads=2, causal=True, strides="odd"),
        BASE.but(scale=-0.2, spread=4.0),
        *(
            Case(1100, 1300, size, heads=8, kv_heads=kv_heads, causal=causal, only_on="cuda")
            for size, kv_heads, causal in ((64, 8, True), (128, 8, False), (128, 2, True), (256, 1, False))
        ),
        Case(130, 17000, 128, batch=1, heads=1, only_on="cuda"),
        Case(17000, 130, 128, batch=1, heads=1, only_on="cuda"),
    ]
)
def test_shapes(backend, dtype, case):
    check(backend, dtype, case)


@pytest.mark.cases(
    [
        BASE.but(window=(40, 7), size=128),
        BASE.but(keys=90, causal=True),
        PAIR.but(offset=(-30, 50), causal=True),
        BASE.but(mask="hqk"),
        BASE.but(queries=270, keys=420, heads=1, mask="qk", tiled=True, size=128),
        PAIR.but(key_range="random"),
        BASE.but(key_range="chunks", keys=150, kv_heads=1),
        BASE.but(batch=3, heads=1, q_lengths=(150, 0, 65), kv_lengths=(131, 9, 0), causal=True),
        PACKED.but(causal=True, size=128, kv_heads=1),
        PACKED.but(packed_keys=(200, 5, 0, 131), window=(50, 50)),
        PACKED.but(q_lengths=(60, 0, 1, 129), kv_lengths=(70, 0, 0, 100), mask="qk"),
        PAIR.but(alibi="bh", causal=True),
        BASE.but(sinks=True, window=(20, 0), size=128),
    ]
)
def test_options(backend, dtype, case):
    check(backend, dtype, case)


@pytest.mark.cases(
    [
        *(PAIR.but(bias=axes) for axes in ("bhqk", "qk", "b11k")),
        PAIR.but(bias="hqk", size=128, kv_heads=1, causal=True, narrow=True),
        PAIR.but(bias="b1qk", holes=True, size=256, heads=1),
        BASE.but(bias="hq1", sinks=True),
        PACKED.but(bias="hqk", causal=True),
        PAIR.but(bias="hqk", mask="b1qk", alibi="h", sinks=True, window=(90, 30), kv_heads=1, size=37, strides="slice"),
    ]
)
def test_a_bias(backend, dtype, case):
    check(backend, dtype, case)


@pytest.mark.parametrize("moving", [("q",), ("k",), ("v",), ("bias",), ("q", "k", "v")], ids="+".join)
@pytest.mark.cases([BASE.but(bias="qk", causal=True, heads=1, size=128)])
def test_absent_tangents_are_zero(backend, dtype, case, moving):
    check(backend, dtype, case, moving=moving)


@pytest.mark.parametrize("moving", [("q",), ("k",), ("v",)], ids="+".join)
@pytest.mark.cases([BASE.but(heads=1, size=128)])
def test_absent_tangents_without_options(backend, case, moving):
    check(backend, torch.bfloat16, case, moving=moving)


@pytest.mark.one_per_device
@pytest.mark.parametrize("way", [forward_over_reverse, reverse_over_forward])
@pytest.mark.cases([BASE.but(causal=True, size=128, d_lse=False), PACKED.but(bias="hqk", sinks=True, kv_heads=1)])
def test_the_other_orders(backend, dtype, case, way):
    check(backend, dtype, case, way)


def small_call(backend, dtype, size=64, **options):
    q, k, v = normal(backend, dtype, (1, 150, 2, size), *[(1, 200, 1, size)] * 2)
    return call_of(q, k, v, d_lse=normal(backend, torch.float32, (1, 2, 150))[0], **options)


@pytest.mark.parametrize("hiding", [-1e9, torch.finfo(torch.float32).min])
def test_rows_that_a_bias_hides_as_a_whole(backend, dtype, hiding):
    """Their scores are all zero, so that rounding loses nothing, and such a bias changes only the LSE."""
    call = small_call(backend, dtype, bias=torch.zeros(150, 200, device=backend.device))
    call.q[:, 5::9] = 0
    direction = direction_of(call)
    expected = expect(call, direction)
    call.options["bias"][5::9] = hiding
    compare(run(call, direction), expected)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("hidden_by", ["mask", "bias", "window"])
def test_what_is_hidden_may_be_nan(backend, dtype, hidden_by, size):
    hidden = torch.arange(200, device=backend.device) < 30
    options = {"mask": ~hidden, "bias": torch.where(hidden, -torch.inf, 0.0), "window": (20, None)}
    call = small_call(backend, dtype, size, **{hidden_by: options[hidden_by]})
    direction = direction_of(call)
    expected = expect(call, direction)
    call.k[:, 3], call.v[:, 11], call.k[:, 28] = torch.nan, torch.nan, torch.inf
    direction["k"][:, 17], direction["v"][:, 29] = torch.nan, -torch.inf
    if "bias" in direction:
        direction["bias"][20] = torch.nan
    compare(run(call, direction), expected)


def test_a_nan_reaches_the_rows_that_see_it_and_no_others(backend, dtype):
    call = small_call(backend, dtype, causal=True)
    direction = direction_of(call)
    expected = expect(call, direction)
    direction["k"][:, 180] = torch.nan
    found = run(call, direction)
    assert found["t_out"][:, 130:].isnan().all() and found["t_lse"][..., 130:].isnan().all()
    for name in ("t_out", "dq"):
        compare({name: found[name][:, :130]}, {name: expected[name]._replace(exact=expected[name].exact[:, :130])})


def test_values_with_a_mean(backend, dtype):
    call = small_call(backend, dtype, 128)
    call.v.add_(8)
    direction = direction_of(call)
    direction["k"].add_(2), direction["v"].add_(4)
    compare(run(call, direction), expect(call, direction))


@pytest.mark.cases([BASE.but(queries=0), BASE.but(keys=0), BASE.but(batch=0, bias="qk")])
def test_nothing_to_attend(backend, case):
    call = build(case, backend.dtypes[0], backend.device)
    assert not any(x.any() for x in run(call, direction_of(call)).values())


@pytest.mark.cases([PAIR.but(heads=4, kv_heads=1, size=128, causal=True), PACKED.but(bias="qk")])
def test_same_bits(backend, dtype, case):
    call = build(case, dtype, backend.device)
    direction, threads = direction_of(call), torch.get_num_threads()
    first = run(call, direction)
    try:
        torch.set_num_threads(threads + 2)
        assert_same_bits(first, run(call, direction))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.unguarded
@pytest.mark.one_per_device
@pytest.mark.parametrize("way", [forward_over_reverse, reverse_over_forward, reverse_over_reverse])
def test_memory_is_linear(backend, way, monkeypatch):
    call = build(Case(2048, size=16, batch=1, heads=1, window=(64, 0)), torch.bfloat16, backend.device)
    workspaces, allocate = [], Framework.workspace
    monkeypatch.setattr(Framework, "workspace", lambda *a: (workspaces.append(4 * a[2]), allocate(*a))[1])
    with Allocations() as allocations:
        run(call, direction_of(call), way)
    assert max(allocations.largest, *workspaces) < 2048 * 2048
