"""The stand-in for scaled_dot_product_attention on DTensors, beside PyTorch's own on whole tensors in float64."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional

import exattn
from distributed_ranks import groups, running
from exattn import _native

WHOLE, BATCH, HEADS, ROWS = Replicate(), Shard(0), Shard(1), Shard(2)
# The leading axes and the placements of the query, of key and value, and of the bias.
CASES = {
    "heads": ((2, 4), [HEADS], (2, 4), [HEADS], (1, 4), [HEADS]),
    "batch": ((4, 2), [BATCH], (4, 2), [BATCH], (4, 1), [BATCH]),
    "grouped heads": ((2, 8), [HEADS], (2, 4), [HEADS], (), [WHOLE]),
    "one key head": ((2, 4), [HEADS], (2, 1), [WHOLE], (2, 1), [WHOLE]),
    "uneven": ((5, 2), [BATCH], (5, 2), [BATCH], (2,), [WHOLE]),
    "unlike": ((4, 4), [HEADS], (4, 4), [BATCH], (4, 4), [ROWS]),
    "shared query": ((1, 2), [BATCH], (4, 2), [BATCH], (), [WHOLE]),
    "columns": ((2, 2), [Shard(3)], (2, 2), [Shard(3)], (), [WHOLE]),
    "five axes": ((2, 4, 2), [Shard(1)], (2, 4, 2), [Shard(1)], (2, 1, 2), [WHOLE]),
    "two mesh axes": ((2, 4), [BATCH, HEADS], (2, 2), [BATCH, HEADS], (4,), [WHOLE, Shard(0)]),
}


@pytest.fixture(scope="module", params=groups(4))
def ranks(request):
    yield from running(*request.param)


def skip_without_collectives(ranks):
    if ranks.device == "cuda" and torch.cuda.device_count() < ranks.size:
        pytest.skip("DTensor's collectives need a GPU for each rank")


def both_passes(device, name, way):
    q, q_places, kv, kv_places, bias, bias_places = CASES[name]
    mesh = init_device_mesh(device, (4,) if len(q_places) == 1 else (2, 2))
    torch.manual_seed(0)
    whole = [
        torch.randn(shape, device=device) for shape in ((*q, 12, 16), (*kv, 20, 16), (*kv, 20, 8), (*bias, 12, 20))
    ]
    places = q_places, kv_places, kv_places, bias_places
    shards = [
        distribute_tensor(x, mesh, p, src_data_rank=None).requires_grad_() for x, p in zip(whole, places, strict=True)
    ]
    exact = [x.double().requires_grad_() for x in whole]
    expected = functional.scaled_dot_product_attention(*exact, enable_gqa=True)
    function = functional.scaled_dot_product_attention if way == "replaced" else exattn.scaled_dot_product_attention
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if way == "compiled" else function
    block = exattn.replace_sdpa() if way == "replaced" else contextlib.nullcontext()
    with block, mock.patch.object(_native, "attend", wraps=_native.attend) as attend:
        out = function(*shards, enable_gqa=True)
        found = out, *torch.autograd.grad(out, shards, out.detach())
    assert attend.call_count == 2
    expected = expected, *torch.autograd.grad(expected, exact, expected)
    torch.testing.assert_close([x.full_tensor().double() for x in found], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "way"), [*((name, "eager") for name in CASES), ("uneven", "compiled"), ("one key head", "replaced")]
)
def test_both_passes(ranks, name, way):
    skip_without_collectives(ranks)
    ranks.run(both_passes, ranks.device, name, way)


def locally(device, axis):
    mesh = init_device_mesh(device, (4,))
    torch.manual_seed(0)
    exact = [x.requires_grad_() for x in torch.randn(3, 4, 4, 9, 16, dtype=torch.float64, device=device)]
    shards = [
        distribute_tensor(x.detach().float(), mesh, [Shard(axis)], src_data_rank=None).requires_grad_() for x in exact
    ]
    with CommDebugMode() as traffic:
        out = exattn.scaled_dot_product_attention(*shards, is_causal=True)
        found = out, *torch.autograd.grad(out, shards, out.detach())
    assert not traffic.get_total_counts() and all(x.placements == (Shard(axis),) for x in found)
    expected = functional.scaled_dot_product_attention(*exact, is_causal=True)
    expected = [x.chunk(4, axis)[mesh.get_rank()] for x in (expected, *torch.autograd.grad(expected, exact, expected))]
    torch.testing.assert_close([x.to_local().double() for x in found], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "heads"])
def test_like_shards_stay_where_they_are(ranks, axis):
    ranks.run(locally, ranks.device, axis)


def partial_sums(device):
    torch.manual_seed(0)
    mesh, x = init_device_mesh(device, (4,)), torch.randn(1, 2, 9, 16, device=device)
    out = exattn.scaled_dot_product_attention(*[DTensor.from_local(x / 4, mesh, [Partial()])] * 3)
    torch.testing.assert_close(out.full_tensor(), functional.scaled_dot_product_attention(x, x, x))


def test_partial_sums_are_added_first(ranks):
    skip_without_collectives(ranks)
    ranks.run(partial_sums, ranks.device)


def refusals(device):
    mesh, x = init_device_mesh(device, (4,)), torch.ones(1, 8, 8, 16, device=device)
    heads, rows, few = (
        distribute_tensor(x, mesh, [p], src_data_rank=None) for x, p in ((x, HEADS), (x, ROWS), (x[:, :2], WHOLE))
    )
    for message, arguments in {
        "^key has placements": (heads, rows, rows),
        "^key has 2 heads": (heads, few, few),
        "^query is a plain tensor": (x, heads, heads),
        "^attn_mask is a plain tensor": (heads, heads, heads, x[..., :8]),
    }.items():
        with pytest.raises(NotImplementedError, match=message):
            exattn.scaled_dot_product_attention(*arguments, enable_gqa=True)
    with (
        context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]),
        pytest.raises(NotImplementedError, match=r"^context_parallel"),
    ):
        exattn.scaled_dot_product_attention(x, x, x)
    assert exattn.scaled_dot_product_attention(x, x, x).shape == x.shape


def test_what_cannot_be_served_is_refused_by_name(ranks):
    ranks.run(refusals, ranks.device)


def context_parallel_in_a_block(device):
    torch.manual_seed(0)
    mesh, (q, v) = init_device_mesh(device, (4,)), (torch.randn(1, 2, 8, size, device=device) for size in (16, 8))
    expected = functional.scaled_dot_product_attention(q, q, v)
    with exattn.replace_sdpa(), context_parallel(mesh, buffers=[q, v, expected], buffer_seq_dims=[2] * 3):
        torch.testing.assert_close(functional.scaled_dot_product_attention(q, q, v), expected)


def test_replace_sdpa_leaves_context_parallel_to_pytorch(ranks):
    skip_without_collectives(ranks)
    ranks.run(context_parallel_in_a_block, ranks.device)
