"""Each mask and score option in both passes, alone and with the others."""

import pytest

from cases import Case, check_case

BASE = Case(270, 330)
DOCUMENTS = (130, 0, 1, 257, 64, 0, 37)
MANY_DOCUMENTS = (2003, 37, 911, 0, 812, 129, 1500, 64, 700, 255, 1, 639)


def at_each_size(*cases):
    """A GPU has other kernels and tiles for each of these sizes. A CPU has not."""
    wider = [case.but(size=size, only_on="cuda") for case in cases for size in (128, 256)]
    return [*cases, *wider]


WINDOWS = [
    *at_each_size(BASE.but(window=(100, 0)), BASE.but(window=(40, 70))),
    *(BASE.but(window=window) for window in ((0, 0), (None, 3), (127, -1), (128, 1), (10**12, 10**12))),
    BASE.but(window=(5, 50), causal=True),
    Case(400, 130, window=(20, 20)),
    *(BASE.but(causal=True, offset=offset) for offset in (0, -140, 500, -500, (7, -129))),
    BASE.but(window=(30, 10), offset=(200, 0), int64=True),
]

RANGES = [
    *at_each_size(BASE.but(key_range="random"), Case(420, key_range="chunks", causal=True)),
    BASE.but(key_range="prefix", int64=True),
    BASE.but(key_range="padding", causal=True),
    BASE.but(key_range="random", window=(90, 90), strides="every_other"),
]

LENGTHS = [
    *at_each_size(BASE.but(batch=4, q_lengths=(270, 0, 129, 1), kv_lengths=(330, 17, 0, 200), causal=True)),
    BASE.but(kv_lengths=(1, 257)),
    BASE.but(q_lengths=(64, 193), int64=True),
    BASE.but(q_lengths=(64, 193), causal=True, offset=0),
    Case(1, 700, batch=3, heads=8, kv_heads=2, kv_lengths=(700, 128, 3), causal=True),
    BASE.but(q_lengths=(100, 200), kv_lengths=(100, 200), strides="odd", buffers="float32", size=24),
]

PACKED = [
    *at_each_size(Case(packed=DOCUMENTS, causal=True), Case(packed=DOCUMENTS, packed_keys=(5, 9, 300, 0, 64, 0, 130))),
    Case(packed=DOCUMENTS, spare=70, heads=4, kv_heads=1, layout="bhsd", int64=True),
    Case(packed=DOCUMENTS, q_lengths=(100, 0, 0, 257, 1, 0, 30), kv_lengths=(129, 0, 1, 3, 64, 0, 30), causal=True),
    Case(packed=DOCUMENTS, window=(33, 2), offset=(0, 1, 2, -30, 4, 5, 6), alibi="bh"),
    Case(packed=DOCUMENTS, key_range="random", mask="hqk", bias="qk", spare=3),
    Case(packed=DOCUMENTS, mask="qk", tiled=True, bias="h1k"),
    Case(packed=DOCUMENTS, strides="odd", buffers="float32", spare=5),
    Case(packed=(3, 1, 0, 2) * 10, causal=True),
    Case(packed=(0, 0), spare=4),
    Case(packed=(), spare=4),
]

MASKS = [
    *at_each_size(Case(450, 520, batch=1, mask="bhqk"), Case(520, 450, batch=1, mask="qk", tiled=True, causal=True)),
    *(BASE.but(mask=axes) for axes in ("b11k", "b1qk", "h1k", "bhq1", "k", "bh11")),
    BASE.but(mask="bhqk", tiled=True, heads=4, kv_heads=2, kv_lengths=(200, 330)),
    *(BASE.but(mask="b1qk", strides=strides) for strides in ("odd", "every_other", "heads_first", "rows_innermost")),
]

SCORES = [
    *at_each_size(
        BASE.but(softcap=5.0, spread=4.0, causal=True),
        BASE.but(alibi="h", causal=True),
        BASE.but(sinks=True, heads=4, kv_heads=2),
        BASE.but(bias="bhqk"),
        BASE.but(dropout=0.3),
        BASE.but(d_lse=True, causal=True),
    ),
    BASE.but(softcap=50.0, scale=-0.3),
    BASE.but(alibi="bh", narrow=True),
    Case(330, 100, sinks=True, causal=True, narrow=True, d_lse=True, q_lengths=(330, 250), kv_lengths=(100, 0)),
    *(BASE.but(bias=axes, narrow=True) for axes in ("hqk", "b1qk", "qk", "b11k", "bhq1", "h11", "k")),
    Case(450, 520, batch=1, bias="hqk", holes=True),
    BASE.but(bias="hqk", causal=True, heads=4, kv_heads=1, strides="odd", narrow=True, buffers="same"),
    BASE.but(bias="bhqk", window=(20, 20), strides="rows_innermost", q_lengths=(270, 9), kv_lengths=(50, 330)),
    BASE.but(bias="bhqk", scale=0.0),
    BASE.but(dropout=0.9, causal=True, heads=4, kv_heads=1),
    Case(packed=DOCUMENTS, dropout=0.1, causal=True, spare=5),
]

EVERYTHING = {
    "window": (150, 20),
    "key_range": "padding",
    "softcap": 10.0,
    "alibi": "bh",
    "sinks": True,
    "dropout": 0.2,
    "d_lse": True,
    "heads": 4,
    "kv_heads": 2,
}
TOGETHER = at_each_size(
    BASE.but(**EVERYTHING, mask="b1qk", bias="hqk", q_lengths=(270, 140), kv_lengths=(300, 210)),
    Case(**EVERYTHING, packed=DOCUMENTS, mask="hqk", tiled=True, bias="hqk"),
)
TOGETHER += [case.but(size=328, value_size=400, only_on="cuda") for case in TOGETHER[:2]]

# Far more tiles than a GPU has blocks, of very uneven cost.
WIDE = Case(2300, batch=2, heads=6, kv_heads=2, only_on="cuda")
LARGE = at_each_size(
    WIDE.but(window=(300, 0)),
    WIDE.but(mask="b1qk", bias="qk"),
    WIDE.but(mask="hqk", tiled=True, key_range="chunks"),
    WIDE.but(packed=MANY_DOCUMENTS, causal=True, dropout=0.1),
    WIDE.but(queries=400, batch=30, q_lengths=tuple(range(0, 390, 13)), kv_lengths=tuple(range(400, 10, -13))),
)


@pytest.mark.cases(WINDOWS)
def test_windows_and_offsets(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(RANGES)
def test_key_ranges(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(LENGTHS)
def test_lengths(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(PACKED)
def test_packed_sequences(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(MASKS)
def test_masks(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(SCORES)
def test_score_options(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(TOGETHER)
def test_all_options_together(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(LARGE)
def test_many_uneven_tiles(backend, dtype, case):
    check_case(backend, dtype, case)
