"""Drawn shapes and options, with values that real models meet and a normal distribution hides."""

import math
import os
import random

import pytest
import torch

import reference
from cases import Case, build
from checking import Call, call_of, compare, expect, normal, run
from test_random import draw_case

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("EXATTN_TEST_DRAWS", "150")) // 6))


def draw_call(backend, seed, types=None, **changes):
    rng = random.Random(f"hostile {seed}")
    usable = [dtype for dtype in backend.dtypes if dtype in (types or backend.dtypes)]
    if not usable:
        pytest.skip("not a type of this back end")
    case = draw_case(rng).but(**changes)
    call = build(case, rng.choice(usable), backend.device)
    return call, rng, f"{backend.name} {call.q.dtype} {case}\n"


def scaled(results, factors):
    return {name: (x.double() * factors.get(name, 1)).to(x.dtype) for name, x in results.items()}


@seeds
def test_values_with_a_mean_behind_a_sink(backend, seed):
    call, rng, label = draw_call(backend, seed, scale=None, buffers=None)
    call.v.add_(rng.choice((1, -8, 48)))
    call.d_out.add_(rng.choice((0, 1)))
    call.q[..., 0] = call.q[..., 0] * 0 + call.q.shape[-1] ** 0.5
    call.k[..., :: rng.choice((3, 50, 1000)), :, 0] += rng.choice((0, 6, 14))
    compare(run(call), expect(call), label)


@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("queries", [8, 200])
def test_tied_scores_over_values_with_a_large_mean(backend, dtype, size, queries):
    q, k, v = normal(backend, dtype, (1, queries, 2, size), *[(1, 300, 2, size)] * 2)
    tied = [0, 1, 298, 299]
    q[..., 0], q[..., size // 2 :], k[..., 0] = 16, 0, 0
    k[:, tied, :, 0], k[:, tied, :, 1 : size // 2] = 32, 0
    call = call_of(q, k, v + 48)
    compare(run(call), expect(call))


@seeds
def test_values_near_the_largest_float(backend, seed):
    call, _, label = draw_call(backend, seed, (torch.float32, torch.bfloat16), d_lse=False)
    call.v.add_(8)
    expected = expect(call)
    up, down = 2.0**121, 2.0**-20
    call.v.mul_(up), call.d_out.mul_(down)
    factors = dict.fromkeys(("dq", "dk", "d_bias", "d_sinks"), 1 / (up * down)) | {"out": 1 / up, "dv": 1 / down}
    compare(scaled(run(call), factors), expected, label)


@seeds
def test_the_largest_loss_scale_that_the_gradients_fit(backend, seed):
    call, rng, label = draw_call(backend, seed, (torch.float16,), d_lse=False, narrow=False, buffers=None)
    call.v.mul_(16), call.q.mul_(rng.choice((1 / 64, 1 / 4))), call.k.mul_(rng.choice((1 / 64, 1 / 4)))
    expected = expect(call)
    tensors = [call.d_out.nan_to_num(0), *(expected[name].exact for name in ("dq", "dk", "dv"))]
    factor = 2.0 ** math.floor(math.log2(30000 / max([1, *(x.abs().max().item() for x in tensors if x.numel())])))
    call.d_out.mul_(factor)
    compare(scaled(run(call), {name: 1 / factor for name in expected if name.startswith("d")}), expected, label)


@pytest.mark.parametrize("low", [-1e4, -1e9, "lowest"])
@pytest.mark.cases(
    [
        Case(300, causal=True),
        Case(130, 500, size=128, heads=4, kv_heads=1),
        Case(5, 700, size=256, value_size=72, softcap=30.0, dropout=0.1),
        Case(packed=(70, 0, 200), size=20, window=(90, 10), spare=3),
    ]
)
def test_rows_that_a_bias_hides_as_a_whole(backend, dtype, case, low):
    """Their queries are zero, so that float64 sees equal scores there too."""
    call = build(case.but(bias="qk", narrow=low == "lowest"), dtype, backend.device)
    bias, hidden = call.options["bias"], slice(1, None, 3)
    bias[:, :2] = bias[hidden] = torch.finfo(dtype).min if low == "lowest" else low
    bias[0], call.q[..., hidden, :, :] = 0, call.q[..., hidden, :, :] * 0
    results, expected = run(call), expect(call)
    del results["lse"]  # its largest values would swamp the bound
    compare(results, expected)


def _reach(call: Call, rows, keys):
    """The results that may depend on these rows and keys."""
    options = {name: x for name, x in call.options.items() if name not in ("dropout", "seed")}
    options |= {name: options[name].double().requires_grad_() for name in ("bias", "sinks") if name in options}
    marks = keys[..., None].double().requires_grad_()
    out, lse = reference.attention(call.q.double() * 0, call.k.double() * 0, marks, **options)
    rows = rows | (out[..., 0] > 0)
    leaves = {"dk": marks} | {f"d_{name}": options[name] for name in ("bias", "sinks") if name in options}
    reach = {"out": rows[..., None], "dq": rows[..., None], "lse": rows.mT}
    for name, leaf in leaves.items():
        loss = (out[..., 0] if name == "dk" else lse.mT.clamp(min=-1e9))[rows].sum() + 0 * leaf.clamp(-1, 1).sum()
        reach[name] = torch.autograd.grad(loss, leaf, retain_graph=True)[0] != 0
    reach["d_sinks"] = rows.flatten(0, -2).any(0)
    return reach | {"dv": reach["dk"]}, out[..., 0] > 0


@pytest.mark.parametrize("name", ["k", "v", "q", "d_out"])
@seeds
def test_poison_reaches_only_what_sees_it(backend, seed, name):
    hiding = ({"causal": True}, {"window": (20, 7)}, {"key_range": "chunks"}, {"bias": "qk", "holes": True}, {})
    call, rng, label = draw_call(backend, seed, alibi=None, **hiding[seed % len(hiding)])
    expected, poison = expect(call), rng.choice((math.nan, math.nan, math.inf))
    rows, keys = (torch.zeros(x.shape[:-1], dtype=torch.bool, device=x.device) for x in (call.q, call.k))
    chosen = keys if name in "kv" else rows
    chosen.view(-1)[rng.sample(range(chosen.numel()), min(chosen.numel(), 2))] = True
    reach, sees_keys = _reach(call, rows, keys)
    getattr(call, name)[..., -1][chosen] = poison
    results = run(call)
    if math.isnan(poison) and "dropout" not in call.options:
        assert results["out"][..., -1][sees_keys].isnan().all(), label
    compare({n: x.where(~reach[n], expected[n].exact.to(x.dtype)) for n, x in results.items()}, expected, label)
