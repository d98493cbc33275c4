"""Full and causal attention in both passes, at every kind of size, layout and stride."""

import pytest

from cases import ARRANGEMENTS, Case, check_case

KERNEL_SIZES = (64, 128, 256)
EMPTY = [(0, 7), (7, 0), (0, 0)]
AROUND_TILES = [(1, 1), (1, 129), (2, 5), (5, 2), (63, 65), (128, 128), (191, 193), (192, 192), (321, 130), (130, 385)]

LENGTHS = [
    Case(queries, keys, size, causal=causal)
    for size in KERNEL_SIZES
    for causal in (False, True)
    for queries, keys in AROUND_TILES + (EMPTY if size == 64 else [])
] + [Case(batch=0), Case(1100, batch=1, heads=1, size=32, causal=True), Case(3, 2500, batch=1)]

SIZES = [
    *(Case(size=size, causal=size % 16 == 0) for size in (1, 3, 8, 16, 24, 40, 63, 65, 72, 80, 96, 129, 160, 192, 255)),
    *(Case(size=size, value_size=value_size) for size, value_size in ((192, 128), (64, 256), (128, 32), (17, 130))),
    *(Case(70, size=size, causal=True) for size in (257, 512)),
    Case(40, 90, size=576, value_size=512, kv_heads=1),
    *(
        Case(330, 400, size, value_size, heads=4, kv_heads=2, causal=True, only_on="cuda")
        for size, value_size in ((576, 576), (64, 520), (390, 24), (300, 260), (512, 512), (64, 456))
    ),
    Case(400, 350, 512, kv_lengths=(350, 45), window=(100, 7), sinks=True, only_on="cuda"),
    Case(333, size=448, buffers="float32", only_on="cuda"),
]

GROUPS = [
    Case(queries, 200, size, heads=heads, kv_heads=kv_heads, batch=1, causal=True)
    for queries, size, heads, kv_heads in (
        (200, 64, 4, 1),
        (200, 128, 6, 2),
        (70, 256, 6, 3),
        (1, 128, 14, 2),
        (5, 64, 71, 1),
    )
]

SCALES = [Case(scale=scale, causal=causal) for scale in (0.0, -0.2, 1.0, 1e-6) for causal in (False, True)]

MEMORY = [
    Case(140, 170, size, heads=4, kv_heads=2, causal=True, layout=layout, strides=strides, buffers=buffers)
    for strides in ARRANGEMENTS
    for size, layout, buffers in (
        (64, "bshd", None),
        (128, "bhsd", None),
        (40, "bhsd", "same"),
        (128, "bshd", "float32"),
    )
] + [Case(size=size, buffers="float32") for size in (64, 256)]

# Far more tiles than a GPU has blocks, and rows that take many turns of a kernel's pipeline.
LARGE = [
    case.but(size=size, causal=causal, only_on="cuda")
    for size in KERNEL_SIZES
    for causal in (False, True)
    for case in (
        Case(260, batch=13, heads=12, kv_heads=4),
        Case(2100, 1900, batch=2, heads=6),
        Case(6200, batch=1, heads=2, kv_heads=1),
    )
] + [
    Case(70, 40000, 128, batch=1, causal=True, only_on="cuda"),
    Case(40000, 70, 128, batch=1, only_on="cuda"),
    Case(33, size=16, batch=40, heads=8, kv_heads=2, causal=True),
]

# A kernel sums half of the columns at a time, and holds the first 256 of a tile in registers alone.
WIDE = [
    case.but(size=size, value_size=value_size, only_on="cuda")
    for size, value_size in ((512, 512), (264, 120), (200, 392))
    for case in (
        Case(97, 161, batch=1, layout="bhsd", d_lse=True),
        Case(130, batch=9, heads=8, kv_heads=4, causal=True, spread=6.0),
        Case(packed=(130, 0, 1, 257, 33), spare=3, window=(90, 20), sinks=True),
        Case(2500, 70, batch=1, heads=1),
        Case(40, 2500, batch=1, heads=1, causal=True, buffers="float32"),
    )
]

UNORDERED = [
    case.but(size=size, deterministic=False, only_on="cuda")
    for size in (64, 80, 128)
    for case in (
        Case(2048, heads=8, kv_heads=2, causal=True),
        Case(100, 5000, batch=1, heads=1, buffers="float32"),
        Case(packed=(900, 0, 130, 1300), heads=4, window=(500, 20), dropout=0.1),
        Case(600, 1500, batch=1, mask="qk", tiled=True, key_range="random"),
    )
] + [Case(300, heads=4, kv_heads=2, causal=True, deterministic=False)]

# Kernels that multiply only some columns of their last box, or fewer for values than for keys.
BETWEEN = [
    case.but(size=size, value_size=value_size, only_on="cuda")
    for size, value_size in ((72, 72), (80, 40), (96, 96), (24, 88), (192, 128), (136, 64))
    for case in (
        Case(321, 130, causal=True, buffers="float32"),
        Case(2100, 1900, batch=2, heads=6, kv_heads=2, causal=True, spread=6.0),
        Case(packed=(130, 0, 1, 257, 64), window=(90, 20), sinks=True),
    )
]


@pytest.mark.cases(LENGTHS)
def test_lengths(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(SIZES + BETWEEN + WIDE)
def test_head_sizes(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(GROUPS)
def test_grouped_heads(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(SCALES)
def test_scales(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(MEMORY)
def test_layouts_strides_and_buffers(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(UNORDERED)
def test_sums_of_dq_in_any_order(backend, dtype, case):
    check_case(backend, dtype, case)


@pytest.mark.cases(LARGE)
def test_many_tiles(backend, dtype, case):
    check_case(backend, dtype, case)
