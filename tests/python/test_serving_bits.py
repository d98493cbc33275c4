"""The same bits on every run, and with batch_invariant, in any company."""

import pytest
import torch

import exattn
from checking import assert_same_bits, check, compare, integers, normal
from serving import Pages, Serving, build, latent


@pytest.mark.cases(
    [
        Serving(keys=5000, batch=3, kv_lengths=(5000, 5, 2222), size=128),
        Serving(4, keys=3000, page=16, types="-/e4m3/int8", scales="-/token/head", causal=True, sinks=True),
        Serving(packed=(1, 150, 1, 2), packed_keys=(3000, 400, 3, 700), page=3, causal=True),
        Serving(300, keys=700, heads=2, types="e4m3/e4m3/e4m3", scales="128/128/128", causal=True),
        latent(heads=16, page=64),
        Serving(keys=2000, batch=70, size=128, page=16, only_on="cuda"),
        Serving(2048, keys=128, batch=300, heads=1, kv_heads=1, size=128, types="e4m3/e4m3/e4m3", only_on="cuda"),
    ]
)
def test_every_run_gives_the_same_bits(backend, guards, case):
    request = build(case, torch.bfloat16, backend.device)
    first, threads = request.run(), torch.get_num_threads()
    try:
        for number in range(10 if backend.device == "cuda" else 3):
            guards.filling = 0x3C * (number % 2)  # of the workspace
            torch.set_num_threads(1 + 2 * number if backend.device == "cpu" else threads)
            assert_same_bits(first, request.run())
    finally:
        torch.set_num_threads(threads)


TEXT = Serving(700, keys=700, batch=1, heads=4, kv_heads=1, causal=True, invariant=True)
TEXTS = [
    TEXT,
    TEXT.but(spread=30.0, size=128),
    TEXT.but(size=256, heads=2, kv_heads=2, buffers="float32"),
    TEXT.but(size=72, window=(200, 0), spread=8.0),
    TEXT.but(size=100, spread=8.0),
    TEXT.but(softcap=20.0, alibi="h", sinks=True, spread=8.0),
    TEXT.but(types="-/e4m3/int8", scales="-/token/token", spread=8.0),
    TEXT.but(types="e4m3/e4m3/e4m3", scales="token/token/token", spread=2.0),
    latent(queries=700, keys=700, batch=1, heads=2, causal=True, invariant=True, spread=4.0),
    TEXT.but(queries=5000, keys=5000, heads=8, size=128, spread=10.0, only_on="cuda"),
]


def served(request, spans, *, capacity, page=None, packed=False):
    """For each (start, end), those rows of the text as a sequence of their own, over a cache of the first `end` keys.

    Gives out and lse, with the rows of all spans in a line.
    """
    case, text = request.case, request.arguments
    device, counts, ends = text["q"].device, [end - start for start, end in spans], [end for _, end in spans]
    pages = Pages([0] * len(spans), ends, capacity, page or capacity, device)
    arguments = {name: value for name, value in text.items() if name != "out"} | {"kv_lengths": pages.lengths}
    for name in {"k", "v", "k_scale", "v_scale"} & set(text):
        pool = pages.scatter(text[name])
        arguments[name] = pool if page else pool.float()[pages.table[:, 0]].to(pool.dtype)
    if case.latent:
        arguments["v"] = arguments["k"][..., : case.value_size]
    rows = torch.tensor([row for span in spans for row in range(*span)], device=device)
    for name in {"q", "q_scale"} & set(text):
        picked = text[name][0].float()[rows].to(text[name].dtype)
        arguments[name] = picked if packed else picked.unflatten(0, (len(spans), -1))
    if case.buffers:
        arguments["out"] = text["out"].new_empty(*arguments["q"].shape[:-1], text["out"].shape[-1])
    if packed:
        arguments["cu_seqlens"] = torch.tensor([0, *counts], device=device).cumsum(0)
    out, lse = exattn.attention(**arguments, page_table=pages.table if page else None, return_lse=True)
    return rows, {"out": out.flatten(0, -3), "lse": lse.mT.flatten(0, -2)}


@pytest.mark.cases(TEXTS)
def test_a_row_has_the_same_bits_however_it_is_served(backend, case):
    request = build(case, backend.dtypes[case.seed % len(backend.dtypes)], backend.device)
    whole, last = request.run(), case.keys
    compare(whole, request.expect())
    singles = [(end - 1, end) for end in (1, 64, 129, 257, 513, last)]
    ways = [
        ([(last - 1, last)], {"capacity": last}),
        ([(last - 1, last)], {"capacity": 9000, "page": 16}),
        (singles, {"capacity": last + 77}),
        (singles, {"capacity": last, "page": 3}),
        ([(last - 5, last), (126, 131)], {"capacity": last, "page": 256}),
        ([(333, 533)], {"capacity": 533}),
        ([(7, 8), (301, 450), (last - 1, last), (0, 70)], {"capacity": last, "page": 48, "packed": True}),
    ]
    for spans, way in ways:
        rows, results = served(request, spans, **way)
        prefilled = {"out": whole["out"][0, rows], "lse": whole["lse"][0].mT[rows]}
        assert_same_bits(*({f"{name} of {spans} {way}": t for name, t in r.items()} for r in (prefilled, results)))


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("keys", [9000, 150000])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_request_that_is_split_when_alone(backend, dtype, keys, size):
    q, k, v = (torch.randn(1, n, h, size, device="cuda", dtype=dtype) for n, h in ((3, 4), (keys, 1), (keys, 1)))
    options = {"causal": True, "window": (keys - 1100, 0), "batch_invariant": True, "return_lse": True}
    many = [t.expand(140, -1, -1, -1) for t in (4 * q, k, v)]
    assert exattn.explain(4 * q, k, v, **options).splits > 1
    alone, among = exattn.attention(4 * q, k, v, **options), exattn.attention(*many, **options)
    assert_same_bits({"out": alone[0], "lse": alone[1]}, {"out": among[0][:1], "lse": among[1][:1]})


def test_a_long_request_alone_and_among_63_short_ones(backend):
    lengths = [*range(1, 32), 4096, *range(40, 72)]
    q, k, v = normal(backend, torch.bfloat16, (64, 1, 8, 64), (1, 4096, 1, 64), (1, 4096, 1, 64))
    pages = Pages([0] * 64, lengths, 4096, 64, backend.device)
    options = {"page_table": pages.table, "kv_lengths": integers(backend, lengths), "batch_invariant": True}
    among = exattn.attention(q, pages.scatter(k), pages.scatter(v), **options)
    assert_same_bits({"out": exattn.attention(q[31:32], k, v, batch_invariant=True)}, {"out": among[31:32]})


def test_batch_invariance_has_a_backward_pass(backend, dtype, monkeypatch):
    attention = exattn.attention
    monkeypatch.setattr(exattn, "attention", lambda **options: attention(**options, batch_invariant=True))
    check(*normal(backend, dtype, (2, 3, 4, 64), (2, 300, 2, 64), (2, 300, 2, 64)), causal=True)
