"""Graphs, vast pools and the workspace."""

import pytest
import torch

import exattn
from checking import assert_same_bits, compare
from serving import E4M3, Serving, build, latent
from test_limits import give_memory_back, vast  # noqa: F401

pytestmark = pytest.mark.unguarded

STEPS = [(3000, 1, 0, 3), (3, 2999, 3000, 1500), (0, 0, 17, 0), (3000,) * 4]
CHUNKS = [(1, 200, 1, 1), (100, 1, 101, 1), (0, 0, 3, 200), (1, 1, 1, 200)]


@pytest.mark.only_on("cuda")
@pytest.mark.cases(
    [
        Serving(size=128),
        Serving(size=128, page=16),
        Serving(3, page=3, types="-/e4m3/e4m3", scales="-/token/token", causal=True),
        Serving(packed=CHUNKS[0], packed_keys=STEPS[-1], page=16, causal=True),
        Serving(packed=CHUNKS[0], packed_keys=STEPS[-1], page=1, heads=256, kv_heads=8, size=128, causal=True),
        latent(heads=16, page=64),
    ]
)
def test_one_graph_follows_lengths_and_page_tables(backend, case):
    case, graph = case.but(keys=3000, batch=4, only_on="cuda"), torch.cuda.CUDAGraph()
    steps = [
        build(case.but(kv_lengths=lengths, packed=case.packed and chunks), torch.bfloat16, "cuda")
        for lengths, chunks in zip(STEPS, CHUNKS, strict=True)
    ]
    captured = steps.pop(0)
    captured.run()
    with torch.cuda.graph(graph):
        results = captured.run()
    for step in steps:
        for name, value in step.arguments.items():
            if torch.is_tensor(value):
                captured.arguments[name].copy_(value)
        graph.replay()
        compare(results, step.expect(), f"{step.case}\n")
        assert_same_bits(step.run(), results)


@pytest.mark.cases(
    [Serving(queries, 300, 128, page=16, types=t) for queries in (1, 130) for t in ("-/-/-", "-/e4m3/e4m3")]
)
def test_a_pool_past_2_to_the_31_elements(backend, case):
    request = build(case, torch.bfloat16, backend.device)
    k, v, table = (request.arguments[name] for name in ("k", "v", "page_table"))
    pages = (2**32 // k.itemsize) // (2 * k[0].numel()) + len(k)
    pool = vast(backend, pages * 2 * k[0].numel(), k.dtype).view(pages, 2, *k.shape[1:])
    pool[-len(k) :, 0], pool[-len(k) :, 1] = k, v
    compare(request.run(k=pool[:, 0], v=pool[:, 1], page_table=table + (pages - len(k))), request.expect())


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("paged", [False, True], ids=["plain", "paged"])
@pytest.mark.parametrize("stored", [torch.bfloat16, E4M3], ids=["16", "8"])
@pytest.mark.parametrize("size", [64, 61])
def test_the_workspace_does_not_grow_with_the_capacity(backend, queries, paged, stored, size):
    q = torch.empty(2, queries, 8, size, dtype=torch.bfloat16, device=backend.device)
    lengths = torch.empty(2, dtype=torch.int32, device=backend.device)

    def workspace(capacity):
        cache = vast(backend, 2 * capacity * size, stored).view(-1, 16 if paged else capacity, 1, size)
        table = lengths.new_empty(2, capacity // 16) if paged else None
        return exattn.explain(q, cache, cache, kv_lengths=lengths, page_table=table).workspace_bytes

    partials, staged = 36 * 2**20, 64 * 2**20  # four tiles for each CTA; a long chunk of 8 bits has two sweeps
    stages = backend.device == "cuda" and stored == E4M3 and queries > 1
    assert workspace(2**22) <= workspace(2**18) < partials + stages * (staged + partials)


@pytest.mark.parametrize("queries", [1, 5, 300])
def test_a_mask_with_few_rows_costs_about_a_bit_for_each_element(backend, queries):
    q, k = (torch.empty(8, n, 1, 64, dtype=torch.bfloat16, device=backend.device) for n in (queries, 2**16))
    mask = torch.ones(8, 1, queries if queries < 128 else 1, 2**16, dtype=torch.bool, device=backend.device)
    # A key range chooses the same kernel as a mask does.
    ranged = exattn.explain(q, k, k, key_range=(torch.tensor(1, device=backend.device), None))
    assert exattn.explain(q, k, k, mask=mask).workspace_bytes - ranged.workspace_bytes < mask.numel() / 4
