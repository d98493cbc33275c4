"""Sequences of up to 64 rows, of which a GPU gives several to one CTA."""

import pytest

import exattn
from cases import Case, check_case
from test_options import EVERYTHING

SHORT = Case(49, batch=5, heads=3, size=32)
TINY = (3, 0, 16, 1, 7, 17, 2, 300, 4, 4, 9, 1, 1, 5, *[2] * 40)
CASES = [
    *(SHORT.but(queries=n, size=size, causal=n % 2 == 1) for n in (1, 16, 17, 32, 33, 64) for size in (32, 64, 128)),
    *(SHORT.but(queries=n, keys=m, heads=4, kv_heads=kv) for n, m, kv in ((9, 30, 1), (60, 3, 2), (2, 64, 1))),
    *(SHORT.but(size=size, value_size=values) for size, values in ((8, 8), (20, 40), (72, 24), (128, 96))),
    *(SHORT.but(queries=n, bias=axes, narrow=True) for n in (49, 64) for axes in ("hqk", "b1qk", "h1k")),
    *(SHORT.but(queries=n, **EVERYTHING | {"window": (9, 5)}, bias="hqk") for n in (15, 61)),
    SHORT.but(bias="qk", holes=True, d_lse=True, sinks=True),
    SHORT.but(mask="bhqk", key_range="random", dropout=0.2),
    SHORT.but(queries=30, q_lengths=(30, 0, 1, 17, 5), kv_lengths=(2, 9, 0, 30, 5), causal=True),
    SHORT.but(offset=(0, -3, 60, 7, 1), causal=True, strides="odd"),
    SHORT.but(buffers="float32", layout="bhsd", strides="heads_first", spread=30.0),
    SHORT.but(packed=TINY, causal=True, spare=3, heads=4, kv_heads=2),
    SHORT.but(packed=(20, 5, 64, 65, 33, 1, 40), size=128, mask="qk", sinks=True),
    SHORT.but(batch=700, heads=16, kv_heads=2, queries=20, only_on="cuda"),
]


@pytest.mark.cases(CASES)
def test_both_passes(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("rows", "is_short"), [(64, True), (65, False)])
def test_they_have_kernels_of_their_own(rows, is_short, backward):
    shape = (100, rows, 3, 32)
    assert ("short" in exattn.explain(shape, shape, shape, backward=backward, device="h100").kernel) == is_short
