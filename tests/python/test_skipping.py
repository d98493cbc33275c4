"""Calls in which the CPU passes over most blocks of keys: nothing that a row sees may be passed over with them."""

import pytest
import torch

from cases import Case, build, check_case
from checking import assert_same_bits, call_of, check, normal, run

pytestmark = [pytest.mark.only_on("cpu")]

SEGMENT = 2**14  # keys, after which a long sum is folded
LONG = Case(900, size=16, batch=1)
PACKED = Case(size=16, packed=(5, 600, 0, 3, 70, 0, 300, 1), spare=7)
CASES = [
    # The gradient of a bias visits only the tokens that read its keys.
    *(LONG.but(window=(70, 9), bias=axes) for axes in ("h1k", "qk", "q1")),
    LONG.but(batch=3, window=(40, 0), bias="k", q_lengths=(900, 0, 333), kv_lengths=(700, 900, 900)),
    LONG.but(batch=2, key_range="chunks", bias="b11k", kv_heads=1, holes=True),
    LONG.but(mask="hqk", tiled=True, bias="1k"),
    *(PACKED.but(window=(50, 0), bias=axes) for axes in ("h1k", "qk", "q1", "1")),
    PACKED.but(packed_keys=(600, 40, 9, 0, 700, 0, 300, 513), mask="qk", bias="k"),
    # Splits share the keys that the ranges leave.
    *(Case(queries, 6000, 32, batch=3, heads=4, kv_heads=1, key_range="padding", sinks=True) for queries in (1, 9)),
    Case(3, 6000, 32, batch=4, key_range="random"),
    Case(size=32, packed=(1, 100, 0, 3), packed_keys=(5000, 300, 9, 4000), key_range="random"),
]


def assert_threads_change_no_bit(call):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            results.append(run(call))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


@pytest.mark.cases(CASES)
def test_both_passes(backend, case):
    check_case(backend, torch.float32, case)
    assert_threads_change_no_bit(build(case, torch.float32, "cpu"))


@pytest.mark.parametrize("spread", [1, 3000], ids=["mild", "counted again"])
@pytest.mark.parametrize("queries", [3, 20, 300])
def test_each_head_and_row_has_its_own_islands_of_keys(backend, dtype, queries, spread):
    keys = 3000
    q, k, v = normal(backend, dtype, (1, queries, 4, 16), (1, keys, 2, 16), (1, keys, 2, 16))
    mask = torch.zeros(4, queries, keys, dtype=torch.bool)
    mask[0, :, 5:9] = mask[0, -1, -1] = mask[1, :1, 1279:1281] = mask[1, 128:, 2100:2300] = mask[3, 2, 896] = True
    options = {"mask": mask, "bias": torch.randn(keys), "scale": spread / 4}
    check(q, k, v, **options)
    assert_threads_change_no_bit(call_of(q, k, v, **options))


def test_a_band_with_global_rows_and_keys(backend):
    index = torch.arange(1100)
    mask = (index[:, None] - index).abs() < 40
    mask[:2] = mask[:, :2] = True
    check(*normal(backend, torch.float32, *[(1, 1100, 1, 16)] * 3), mask=mask, bias=torch.randn(1100))


def test_sums_are_folded_where_a_segment_starts_with_hidden_keys(backend):
    keys = 3 * SEGMENT + 700
    q, k, v = normal(backend, torch.float32, (1, 130, 1, 8), (1, keys, 1, 8), (1, keys, 1, 8))
    mask = torch.zeros(130, keys, dtype=torch.bool)
    mask[:, 300:500] = mask[:, SEGMENT + 400 : SEGMENT + 600] = mask[:, -200:] = True
    apart = check(q, k, v, mask=mask)
    # One row that sees every key makes its task open every block.
    mask[-1] = True
    beside = run(call_of(q, k, v, mask=mask))
    assert_same_bits({"out": apart["out"][:, :-1]}, {"out": beside["out"][:, :-1]})
