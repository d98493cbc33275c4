"""What operators write under the default compiler: the same as in eager mode, and with no copy of a cache."""

import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import exattn
from checking import integers, normal
from exattn import _native

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
POOL = (8, 16, 2, 64)


@pytest.fixture(autouse=True)
def nothing_compiled():
    """The caches on disk do not tell views from whole tensors."""
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def touched(backend, monkeypatch):
    """The storages of the caches that reach C."""
    storages = set()

    def spy(function, names):
        def run(handle, arrays, *rest):
            storages.update(arrays[name].untyped_storage().data_ptr() for name in names if name in arrays)
            function(handle, arrays, *rest)

        return run

    monkeypatch.setattr(_native, "append", spy(_native.append, ("k_cache", "v_cache", "k_scale", "v_scale")))
    monkeypatch.setattr(_native, "attend", spy(_native.attend, ("k", "v", "k_scale", "v_scale")))
    return storages


def decoding(backend):
    q, k, v = normal(backend, torch.bfloat16, (2, 1, 4, 64), (2, 1, 2, 64), (2, 1, 2, 64))
    table, lengths, slots = (integers(backend, x) for x in ([[3, 6], [5, 1]], [20, 7], [[99], [86]]))

    def step(k_pool, v_pool, q=q, **scales):
        exattn.append(k, v, k_pool, v_pool, slots, compute_scales=len(scales) > 0, **scales)
        return exattn.attention(q, k_pool, v_pool, page_table=table, kv_lengths=lengths, **scales)

    return step


def side_by_side(step, pools):
    rows = pools.view(8, 2, 16, -1).transpose(1, 2)
    return step(rows[..., 64:128], rows[..., 128:192])


# How the pools are cut before the compiled function, and inside it.
CUTS = {
    "views as arguments": (lambda pools: (pools[1], pools[2]), lambda step, k, v: step(k, v)),
    "views of a view": (lambda pools: (pools[1:],), lambda step, pools: step(pools[2], pools[1])),
    "two layers": (lambda pools: (pools,), lambda step, pools: step(*pools[2:], step(*pools[:2]))),
    "side by side": (lambda pools: (pools,), side_by_side),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("cut", CUTS)
def test_pools_that_are_views_are_written_in_place(backend, touched, cut, dynamic):
    (pools,), (outside, inside) = normal(backend, torch.bfloat16, (4, *POOL)), CUTS[cut]
    before, expected_pools, step = pools.clone(), pools.clone(), partial(inside, decoding(backend))
    found = torch.compile(lambda *pools: step(*pools), fullgraph=True, dynamic=dynamic)(*outside(pools))
    assert touched == {pools.untyped_storage().data_ptr()}
    assert_equal((found, pools), (step(*outside(expected_pools)), expected_pools))
    assert not torch.equal(pools, before)


@pytest.mark.parametrize("dynamic", [False, True])
def test_computed_scales_that_are_views_are_written_in_place(backend, touched, dynamic):
    def step(pools, scales, inner=decoding(backend)):  # noqa: B008
        return inner(pools[2], pools[1], k_scale=scales[..., 1:2], v_scale=scales[..., 2:])

    given = torch.randint(-99, 99, (3, *POOL), dtype=torch.int8), torch.rand(*POOL[:3], 3)
    ours, theirs = ([t.to(backend.device, copy=True) for t in given] for _ in range(2))
    found = torch.compile(step, fullgraph=True, dynamic=dynamic)(*ours)
    assert touched == {t.untyped_storage().data_ptr() for t in ours}
    assert_equal((found, ours), (step(*theirs), theirs))


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_bytes_that_are_viewed_as_a_cache(backend, mode):
    def step(pools, inner=decoding(backend)):  # noqa: B008
        return inner(*pools.view(torch.float8_e4m3fn)[1:])

    with mode():
        pools = torch.randint(64, (3, *POOL), dtype=torch.uint8, device=backend.device)
        expected_pools = pools.clone()
        assert_equal((torch.compile(step, fullgraph=True)(pools), pools), (step(expected_pools), expected_pools))


@pytest.mark.parametrize("dynamic", [False, True])
def test_old_contents_survive_where_they_are_still_needed(backend, dynamic):
    def step(pools, inner=decoding(backend)):  # noqa: B008
        old = pools.clone()
        return inner(*pools), (pools != old).sum()

    (pools,) = normal(backend, torch.bfloat16, (3, *POOL))
    expected_pools = pools.clone()
    found = torch.compile(step, fullgraph=True, dynamic=dynamic)(pools[1:])
    assert_equal((found, pools), (step(expected_pools[1:]), expected_pools))
    assert found[1] > 0


def test_pools_that_the_compiler_lays_out(backend):
    def step(rows, inner=decoding(backend)):  # noqa: B008
        pools = rows.permute(3, 0, 2, 1, 4) * 2
        return inner(pools[1], pools[0]), pools

    (rows,) = normal(backend, torch.bfloat16, (8, 2, 16, 2, 64))
    assert_equal(torch.compile(step, fullgraph=True)(rows), step(rows))


def test_an_exported_step_is_saved_in_either_form_and_compiled(backend):
    class Step(torch.nn.Module):
        def forward(self, pools, inner=decoding(backend)):  # noqa: B008
            return inner(pools[2], pools[1])

    (start,) = normal(backend, torch.bfloat16, (3, *POOL))
    program, expected_pools = torch.export.export(Step(), (start.clone(),)), start.clone()
    expected = Step()(expected_pools)
    for form in (program, program.run_decompositions()):
        file, pools = io.BytesIO(), start.clone()
        torch.export.save(form, file)
        file.seek(0)
        assert_equal((torch.compile(torch.export.load(file).module())(pools), pools), (expected, expected_pools))


def test_results_that_are_views(backend):
    def step(x, outs, bytes_, scales):
        torch.ops.exattn.quantize(x, bytes_[2], scales[1], 0, False)
        out, lse = exattn.attention(x, x, x, out=outs[1], return_lse=True)
        exattn.backward(x, x, x, x, out, lse, dq=outs[4], dk=outs[3], dv=outs[2])

    (x,) = normal(backend, torch.bfloat16, (2, 9, 2, 64))
    given = x.new_ones(6, *x.shape), x.new_ones(4, *x.shape, dtype=torch.int8), x.new_ones(3, 2, 9, 2, 1).float()
    ours, theirs = ([t.clone() for t in given] for _ in range(2))
    torch.compile(step, fullgraph=True, dynamic=True)(x, *(t[1:] for t in ours))
    step(x, *(t[1:] for t in theirs))
    assert_equal(ours, theirs)
