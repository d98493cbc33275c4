"""Few queries, mixed batches, pages and latent caches, against float64."""

import itertools

import pytest
import torch

import exattn
from checking import assert_near, compare, integers
from serving import NO_PAGES, Pages, Serving, build, check_serving, latent

GROUPS, SIZES = (1, 2, 4, 7, 8, 16, 71, 128), (64, 72, 128, 256)
RAGGED = Serving(keys=2100, batch=5, kv_lengths=(2, 2100, 0, 1, 777), heads=4, kv_heads=1, causal=True)
MIXED = Serving(
    packed=(1, 140, 1, 0, 3, 1, 70), packed_keys=(2000, 300, 2, 50, 900, 1, 70), heads=16, causal=True, spare=2
)


def grouped(queries, group, size, **changes):
    kv_heads = 4 if group == 1 else 2 if group < 16 else 1
    return Serving(queries, size=size, heads=group * kv_heads, kv_heads=kv_heads, causal=True, **changes)


@pytest.mark.cases([grouped(1, group, size, kv_lengths=(1300, 515)) for group in GROUPS for size in SIZES])
def test_one_token(backend, case):
    check_serving(backend, case)


@pytest.mark.cases(
    [
        RAGGED.but(heads=2 * heads, kv_heads=heads, page=page, only_on="cuda")
        for heads in (6, 8, 24)
        for page in (None, 16)
    ]
)
def test_teams_of_many_key_heads(backend, case):
    check_serving(backend, case)


@pytest.mark.cases(
    [
        grouped(queries, group, SIZES[(row + column) % 4], keys=700, batch=1, only_on=only_on)
        for row, queries in enumerate((2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 70))
        for column, group in enumerate(GROUPS)
        for only_on in [None if queries * group <= 600 else "cuda"]
    ]
)
def test_a_few_tokens(backend, case):
    check_serving(backend, case)


@pytest.mark.cases(
    [
        *(Serving(keys=9000, batch=1, heads=4, kv_heads=1, page=page) for page in (None, 16)),
        *(
            grouped(queries, group, size, keys=40001, batch=1, page=page, only_on="cuda")
            for (queries, group), size, page in zip(
                ((1, 1), (1, 8), (3, 7), (1, 128), (2, 71), (16, 16), (70, 2), (5, 4)),
                SIZES * 2,
                (None, None, 16, None, 48, 256, None, 1),
                strict=True,
            )
        ),
        Serving(keys=300, batch=150, heads=8, kv_heads=4, size=128, only_on="cuda"),
    ]
)
def test_caches_that_are_split_over_the_device(backend, dtype, case):
    check_serving(backend, case, dtype)


@pytest.mark.parametrize("page", [None, 3, 64])
@pytest.mark.parametrize("queries", [1, 5])
def test_every_key_counts_once(backend, page, queries):
    """Among thousands of random keys, one that is lost or doubled would hide within the error bound."""
    lengths = [5, 127, 128, 129, 1000, 4097, 20000]
    capacity, device = max(lengths), backend.device
    marks = torch.eye(64, dtype=torch.bfloat16, device=device)[torch.arange(capacity) % 64]
    v = marks[None, :, None].repeat(len(lengths), 1, 1, 1)
    options = {"kv_lengths": integers(backend, lengths), "causal": True}
    if page:
        pages = Pages([n * capacity for n in range(len(lengths))], lengths, capacity, page, device)
        v, options["page_table"] = pages.scatter(v), pages.table
    q = torch.zeros(len(lengths), queries, 4, 64, dtype=torch.bfloat16, device=device)
    out, lse = exattn.attention(q, v, v, out=q.float(), return_lse=True, **options)
    seen = options["kv_lengths"][:, None] + torch.arange(1 - queries, 1, device=device)
    assert_near("counts", out * seen[..., None, None], marks.double().cumsum(0)[seen - 1][:, :, None], 0.05)
    assert_near("lse", lse, seen.double().log()[:, None], 1e-5)


@pytest.mark.cases(
    [
        *(RAGGED.but(queries=queries, page=page) for queries in (1, 4, 40) for page in (None, 16)),
        *(RAGGED.but(kv_lengths=(0,) * 5, page=page) for page in (None, 16)),
        RAGGED.but(queries=6, q_lengths=(1, 6, 3, 0, 2), page=3, int64=True),
        Serving(keys=0),
        Serving(keys=0, page=4),
        Serving(keys=1, page=1),
        Serving(keys=33000, batch=9, kv_lengths=(33, 1, 0, 33000, 64, 9000, 31, 129, 2), size=128, only_on="cuda"),
    ]
)
def test_lengths_far_apart(backend, case):
    check_serving(backend, case)


@pytest.mark.cases(
    [
        *(MIXED.but(page=page, size=size) for page, size in itertools.product((None, 16), (64, 128, 256))),
        *(MIXED.but(page=3, heads=heads, kv_heads=1, size=72) for heads in (7, 14)),
        MIXED.but(page=256, layout="bhsd", strides="heads_first"),
        MIXED.but(page=16, q_lengths=(1, 100, 0, 0, 2, 1, 70), kv_lengths=(1999, 300, 2, 0, 2, 0, 70)),
        MIXED.but(size=64, value_size=320, only_on="cuda"),
        *(MIXED.but(page=page, heads=heads, size=128) for page, heads in ((8, 6), (24, 14), (64, 32), (512, 2))),
        *(MIXED.but(page=page, window=(150, 0), sinks=True, size=72) for page in (16, 48)),
        MIXED.but(page=32, softcap=5.0, spread=4.0, key_range="padding"),
        MIXED.but(page=16, size=192, value_size=128),
        MIXED.but(page=16, packed=(64, *[1] * 31), packed_keys=(40000, *[512] * 31), size=128, only_on="cuda"),
        Serving(packed=(1,) * 40, packed_keys=tuple(n**2 for n in range(40)), page=16),
        Serving(packed=(1, 600, *[1] * 20), packed_keys=(30000, 900, *range(30, 50)), page=16, only_on="cuda"),
    ]
)
def test_single_tokens_beside_prefill_chunks(backend, case):
    check_serving(backend, case)


# Only a call whose cache may be long stages anything.
CHUNKED = MIXED.but(packed=(1, 300, 2, 0, 150, 20), packed_keys=(70000, 900, 40, 5, 150, 333), heads=32, only_on="cuda")


@pytest.mark.cases(
    [
        *(CHUNKED.but(page=page, size=size) for page, size in ((1, 128), (3, 64), (1, 72), (4, 256))),
        CHUNKED.but(page=1, size=128, window=(200, 0), sinks=True),
        CHUNKED.but(page=1, softcap=5.0, alibi="h", key_range="padding"),
        *(CHUNKED.but(page=page, types="-/e4m3/int8", scales="-/token/head") for page in (None, 1, 16)),
        CHUNKED.but(page=1, size=128, types="e4m3/e4m3/e4m3", scales="head/head/head"),
        Serving(300, keys=9000, batch=5, kv_lengths=(700, 0, 301, 1, 99), heads=32, size=128, page=1, only_on="cuda"),
        # There is room for only the first of these.
        CHUNKED.but(packed=(130, 1, 130), packed_keys=(20000, 9, 20000), size=256, page=1),
    ]
)
def test_long_chunks_whose_keys_are_staged(backend, case):
    request = build(case, torch.bfloat16, backend.device)
    compare(request.run(), request.expect())
    shapes = {name: request.arguments.get(name) for name in ("cu_seqlens", "kv_lengths", "page_table")}
    on_hopper = exattn.explain(*(request.arguments[name] for name in "qkv"), **shapes, device="h100")
    assert on_hopper.workspace_bytes > 2**26


OPTIONS = [
    {"causal": True, "window": (300, 0)},
    {"window": (40, 3), "offset": (500, 77)},
    {"offset": -2, "causal": True},
    {"mask": "qk"},
    {"mask": "bhqk"},
    {"mask": "h1k"},
    {"mask": "bhqk", "tiled": True},
    {"key_range": "random"},
    {"key_range": "padding", "causal": True},
    {"softcap": 5.0, "spread": 4.0},
    {"alibi": "bh", "causal": True},
    {"bias": "bhqk", "holes": True},
    {"bias": "h1k", "narrow": True},
    {"sinks": True},
    {"dropout": 0.3},
    {"buffers": "float32"},
    {"scale": -0.2},
    {"scale": 0.0, "causal": True},
    {"spread": 40.0},
    {"value_size": 128, "size": 192},
]
ALL_AT_ONCE = {"causal": True, "window": (600, 0), "softcap": 9.0, "alibi": "h", "sinks": True, "dropout": 0.1}
ALL_AT_ONCE |= {"mask": "hqk", "bias": "qk", "key_range": "padding", "buffers": "float32"}
SETTINGS = [
    Serving(1, keys=900, kv_lengths=(900, 333)),
    Serving(5, keys=900, kv_lengths=(900, 333), heads=6, size=128, page=16),
    Serving(140, keys=600, kv_lengths=(600, 333), heads=2, kv_heads=1, page=48),
    Serving(3, keys=900, kv_lengths=(900, 333), types="-/e4m3/int8", scales="-/token/head"),
]


@pytest.mark.cases(
    [
        *(setting.but(**option) for setting in SETTINGS for option in (*OPTIONS, ALL_AT_ONCE)),
        *(MIXED.but(**ALL_AT_ONCE, page=page) for page in (None, 16)),
        MIXED.but(mask="hqk", tiled=True, page=16),
        *(setting.but(**ALL_AT_ONCE, invariant=True) for setting in SETTINGS),
    ]
)
def test_every_option(backend, case):
    check_serving(backend, case)


@pytest.mark.parametrize("page", [None, 16])
def test_a_tree_of_guesses(backend, page):
    parents, keys = [0, 0, 0, 1, 1, 2, 3, 3, 5, 8], 1296
    request = build(Serving(len(parents), keys=keys, page=page, size=128), torch.bfloat16, backend.device)
    tree = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents):
        tree[node] |= tree[parent].clone()
    mask = torch.cat([torch.ones(len(parents), keys - len(parents), dtype=torch.bool), tree], 1).to(backend.device)
    # The guesses' keys outweigh the long past, so that a wrong bit of the tree shows.
    bias = 6.0 * (torch.arange(keys, device=backend.device) >= keys - len(parents))
    request.options |= {"mask": mask, "bias": bias}
    compare(request.run(mask=mask, bias=bias), request.expect())


@pytest.mark.cases(
    [
        Serving(queries, keys=keys, kv_lengths=(keys, 259), size=size, page=page, causal=True, **layout)
        for layout in ({}, {"layout": "bhsd", "strides": "heads_first"})
        for queries, keys in ((1, 1100), (135, 400))
        for page, size in zip((1, 3, 16, 48, 256), (128, 64, 256, 72, 128), strict=True)
    ]
    + [Serving(2, page=16, strides="slice"), Serving(2, page=2048), Serving(2, page=5, size=8, value_size=24)]
)
def test_pages(backend, case):
    check_serving(backend, case)


LOOSE = [
    {"size": 13, "strides": "odd"},
    {"size": 13, "strides": "rows_innermost"},
    {"size": 100},
    {"size": 64, "value_size": 30},
    {"size": 250, "value_size": 256, "strides": "slice"},
    {"size": 128, "strides": "every_other"},
    {"size": 301, "value_size": 7},
    {"size": 72, "types": "-/e4m3/int8", "scales": "-/token/head"},
    {"size": 37, "types": "-/e5m2/-", "strides": "every_other"},
    {"size": 575, "value_size": 510, "latent": True, "strides": "odd"},
    {"size": 576, "value_size": 509, "latent": True},
]


@pytest.mark.cases(
    [
        *(
            Serving(queries, keys=400, kv_lengths=(400, 259), heads=4, page=page, causal=True, **rows)
            for rows in LOOSE
            for queries, page in ((1, None), (3, 5), (140, None), (140, 48))
        ),
        *(MIXED.but(size=100, page=page) for page in (None, 16)),
        SETTINGS[1].but(**ALL_AT_ONCE, size=100),
    ]
)
def test_caches_with_unaligned_rows(backend, case):
    check_serving(backend, case)


@pytest.mark.cases([Serving(queries, page=page, window=(200, 0)) for queries in (1, 140) for page in (1, 16, 48)])
def test_pages_before_the_window_may_be_freed(backend, monkeypatch, case):
    monkeypatch.setenv("EXATTN_CHECK", "1")
    request = build(case, torch.bfloat16, backend.device)
    freed = request.arguments["page_table"][:, : (case.keys - case.queries - 200) // case.page]
    for name in "kv":
        request.arguments[name][freed.long()] = torch.nan
    freed[0] = NO_PAGES[case.page % 3]
    compare(request.run(), request.expect())


def test_sequences_may_share_pages(backend):
    request = build(Serving(2, page=16), torch.bfloat16, backend.device)
    request.arguments["page_table"][1, :50] = request.arguments["page_table"][0, :50]
    for name in "kv":
        request.exact[name][1, :800] = request.exact[name][0, :800]
    compare(request.run(), request.expect())


@pytest.mark.cases(
    [
        *(latent(heads=heads, keys=700, kv_lengths=(700, 130)) for heads in (16, 128)),
        *(latent(queries=2, heads=16, keys=700, page=page, causal=True) for page in (1, 64)),
        latent(queries=70, heads=5, keys=300, batch=1, causal=True),
        latent(heads=16, keys=700, types="-/e4m3/e4m3"),
        latent(heads=16, keys=700, types="-/e4m3/e4m3", scales="-/tensor/-", page=64),
        latent(heads=40, keys=700, types="-/int8/int8", scales="-/token/-", page=16, kv_lengths=(1, 700)),
        latent(queries=3, keys=700, page=16, **ALL_AT_ONCE),
        latent(packed=(1, 20, 2), packed_keys=(900, 100, 2), page=16, causal=True),
        latent(keys=700, page=16, layout="bhsd", strides="heads_first", invariant=True),
        latent(size=192, value_size=128, keys=700),
        latent(heads=128, keys=20000, batch=3, kv_lengths=(20000, 0, 4000), page=64, only_on="cuda"),
    ]
)
def test_latent_attention(backend, case):
    check_serving(backend, case)
