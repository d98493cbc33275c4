"""Attention in parts: merge, its gradient, and a backward pass that trusts the merged results."""

import itertools

import numpy as np
import pytest
import torch

import exattn
from checking import assert_near, call_of, compare, expect, integers, normal, rounding_step

SPLITS = (0, 70, 70, 200, 260)  # the second part has no keys, and the last none for most rows


def inputs(backend, dtype):
    return normal(backend, dtype, (2, 150, 4, 64), (2, 260, 2, 64), (2, 260, 2, 64), (4,))


def parts(k, v, sinks):
    """The keys, values and options of each part of a causal call."""
    for start, end in itertools.pairwise(SPLITS):
        options = {"causal": True, "offset": 260 - 150 - start, "sinks": None if start else sinks}
        yield k[:, start:end], v[:, start:end], options


def test_autograd_through_merged_parts_gives_the_whole(backend, dtype):
    q, k, v, sinks = (t.requires_grad_() for t in inputs(backend, dtype))
    (d_lse,) = normal(backend, torch.float32, (2, 4, 150))
    call = call_of(q, k, v, d_lse=d_lse, causal=True, sinks=sinks)
    pieces = [exattn.attention(q, k, v, return_lse=True, **options) for k, v, options in parts(k, v, sinks)]
    out, lse = exattn.merge(*zip(*pieces, strict=True))
    gradients = torch.autograd.grad((out, lse), (q, k, v, sinks), (call.d_out, d_lse))
    results = zip(("out", "lse", "dq", "dk", "dv", "d_sinks"), (out.detach(), lse.detach(), *gradients), strict=True)
    compare(dict(results), expect(call))


def test_backward_of_each_part_under_the_merged_results(backend, dtype):
    q, k, v, sinks = inputs(backend, dtype)
    call, wide = call_of(q, k, v, causal=True, sinks=sinks), {"dtype": torch.float32}
    pieces = [
        exattn.attention(q, k, v, return_lse=True, out=torch.empty_like(q, **wide), **options)
        for k, v, options in parts(k, v, sinks)
    ]
    out, lse = exattn.merge(*zip(*pieces, strict=True))
    shares = [
        exattn.backward(call.d_out, q, k, v, out, lse, dq=torch.empty_like(q, **wide), **options)
        for k, v, options in parts(k, v, sinks)
    ]
    dq, dk, dv = zip(*shares, strict=True)
    compare({"out": out, "lse": lse, "dq": sum(dq), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}, expect(call))


@pytest.mark.parametrize(
    ("layout", "shape", "count"),
    [("bshd", (2, 33, 3, 40), 3), ("bhsd", (2, 3, 33, 7), 1), ("bshd", (33, 3, 256), 2), ("bhsd", (3, 33, 8), 128)],
    ids=str,
)
def test_merge_and_its_gradient_are_the_formula(backend, dtype, layout, shape, count):
    rows = shape[:-1] if layout == "bhsd" else (*shape[:-3], shape[-2], shape[-3])
    outs, d_out = normal(backend, dtype, (count, *shape), shape)
    lses, d_lse = normal(backend, torch.float32, (count, *rows), rows)
    lses = 3 * lses + 100

    def formula(outs, lses):
        weights = lses.softmax(0) if layout == "bhsd" else lses.softmax(0).mT
        return (weights[..., None] * outs).sum(0), lses.logsumexp(0)

    def both_passes(merge, outs, lses):
        leaves = outs.detach().requires_grad_(), lses.detach().requires_grad_()
        out, lse = merge(*leaves)
        gradients = torch.autograd.grad((out, lse), leaves, (d_out.to(out.dtype), d_lse.to(lse.dtype)))
        return out.detach(), lse.detach(), *gradients

    ours = both_passes(lambda outs, lses: exattn.merge(outs, lses, layout=layout), outs, lses)
    exact = both_passes(formula, outs.double(), lses.double())
    delta = (d_out * exact[0]).abs().sum(-1).max()
    sizes = (exact[0].abs().max(), exact[1].abs().max(), exact[2].abs().max(), exact[3].abs().max() + delta)
    for name, found, value, size in zip(("out", "lse", "d_outs", "d_lses"), ours, exact, sizes, strict=True):
        assert_near(name, found, value, rounding_step(torch.float32 if name == "lse" else dtype) * size)


def test_empty_parts_merge_into_an_empty_row(backend, dtype):
    outs = torch.zeros(2, 1, 1, 1, 64, dtype=dtype, device=backend.device, requires_grad=True)
    lses = torch.full((2, 1, 1, 1), -torch.inf, device=backend.device, requires_grad=True)
    out, lse = exattn.merge(outs, lses)
    gradients = torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    assert_near("out", out.detach(), 0)
    assert_near("lse", lse.detach(), -torch.inf)
    assert not any(gradient.any() for gradient in gradients)


def test_packed_parts(backend):
    q, k, v = normal(backend, torch.bfloat16, *[(90, 2, 64)] * 3)
    bounds, middle = integers(backend, [0, 50, 90]), integers(backend, [20])
    halves = [
        exattn.attention(q, k, v, cu_seqlens=bounds, key_range=key_range, return_lse=True)
        for key_range in ((None, middle), (middle, None))
    ]
    merged = dict(zip(("out", "lse"), exattn.merge(*zip(*halves, strict=True)), strict=True))
    compare(merged, expect(call_of(q, k, v, cu_seqlens=bounds)))


OUT, LSE = np.ones((1, 3, 2, 8), np.float32), np.zeros((1, 2, 3), np.float32)


def test_numpy_parts():
    out, lse = exattn.merge([OUT, 5 * OUT], [LSE + np.float32(np.log(3)), LSE])
    assert np.allclose(out, 2)
    assert np.allclose(lse, np.log(4))


@pytest.mark.parametrize(
    ("exception", "message", "outs", "lses"),
    [
        (ValueError, "outs is empty", [], []),
        (ValueError, "lses has 1", [OUT, OUT], [LSE]),
        (ValueError, "129", [OUT] * 129, [LSE] * 129),
        (ValueError, r"outs\[1\]", [OUT, OUT[:, :2]], [LSE, LSE]),
        (ValueError, r"lses\[0\]", [OUT], [LSE.mT]),
        (TypeError, r"lses\[1\]", [OUT, OUT], [LSE, None]),
    ],
)
def test_bad_parts(exception, message, outs, lses):
    with pytest.raises(exception, match=message):
        exattn.merge(outs, lses)


def test_a_nan_reaches_the_output_however_small_its_weight(backend, dtype):
    out, lse = torch.ones(1, 2, 1, 8, dtype=dtype, device=backend.device), torch.zeros(1, 1, 2, device=backend.device)
    far_below = torch.tensor([[[-500.0, -torch.inf]]], device=backend.device)
    merged = exattn.merge([out, out * torch.nan], [lse, far_below])[0]
    assert merged[0, 0].isnan().all()
    assert merged[0, 1].eq(1).all()  # a part without keys counts for nothing


def test_an_lse_of_either_infinity_means_no_keys(backend):
    outs, lses = normal(backend, torch.float32, *[(1, 4, 2, 8)] * 2), normal(backend, torch.float32, *[(1, 2, 4)] * 2)
    results = []
    for empty in (-torch.inf, torch.inf):
        lses[0][..., :2] = lses[1][..., 0] = empty
        leaves = [t.clone().requires_grad_() for t in (*outs, *lses)]
        out, lse = exattn.merge(leaves[:2], leaves[2:])
        results.append((out, lse, *torch.autograd.grad(out, leaves, outs[0])))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(out[:, 1], outs[1][:, 1]) and not out[:, 0].any() and (lse[..., 0] == -torch.inf).all()
