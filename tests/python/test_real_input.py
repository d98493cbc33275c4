"""Scores as trained models have them, and those that break a softmax which skips the maximum."""

import functools
from dataclasses import dataclass

import pytest
import torch

import exattn
import gpt2
import textbook
from checking import call_of, check, compare, expect, run


@pytest.fixture(scope="module")
def activations():
    try:
        return gpt2.activations()
    except (ImportError, OSError) as reason:
        pytest.skip(f"GPT-2 cannot be had: {reason!s:.200}")


@functools.lru_cache(maxsize=3)
def layer_call(activations, layer, dtype, device):
    call = call_of(*activations[layer].to(device, dtype), causal=True)
    return call, expect(call)


@pytest.mark.parametrize("layer", range(gpt2.LAYERS))
def test_gpt2(backend, dtype, activations, layer):
    call, expected = layer_call(activations, layer, dtype, backend.device)
    compare(run(call), expected)


@dataclass(frozen=True)
class Scores:
    """Channel 0 of the keys adds a profile to scores that are otherwise standard normal."""

    rise: float = 0  # from the first key to the last
    lead: float = 0  # of one key over the rest
    leader: int = 0
    size: int = 64
    causal: bool = False

    def runs_on(self, device):
        return self.size == 64 or device == "cuda"

    def __str__(self):
        profile = f"rise={self.rise}" if self.rise else f"lead={self.lead},leader={self.leader}"
        return f"{profile},size={self.size}{',causal' * self.causal}"


LENGTH = 768
# Kernels visit the keys in either direction, so scores must both rise and fall.
RISES = ((12, False), (40, True), (300, True), (-12, False), (-40, True), (-300, True))
PROFILES = [
    scores
    for size in (64, 128, 256)
    for scores in (
        *(Scores(rise=rise, size=size, causal=causal) for rise, causal in RISES),
        *(Scores(lead=lead, leader=500, size=size) for lead in (6, 9, 12, 16, 24)),
        Scores(lead=10, leader=0, size=size, causal=True),
    )
]


@functools.lru_cache(maxsize=1)
def profile_call(case, dtype, device):
    torch.manual_seed(2)
    q, k, v, d_out = torch.randn(4, 1, LENGTH, 2, case.size)
    profile = torch.linspace(0, case.rise, LENGTH)
    profile[case.leader] += case.lead
    q[..., 0], k[..., 0] = 4, profile[:, None] * case.size**0.5 / 4
    inputs = [t.to(device, dtype) for t in (q, k, v, d_out)]
    call = call_of(*inputs, causal=case.causal)
    return call, expect(call), textbook.both_passes(*inputs, case.causal)


@pytest.mark.cases(PROFILES)
def test_steep_scores_cost_no_more_than_in_the_textbook_softmax(backend, dtype, case):
    call, expected, theirs = profile_call(case, dtype, backend.device)
    ours = run(call)
    compare(ours, expected)
    report, worst = [], 0.0
    for name in theirs:
        exact, delta_effect = expected[name].exact, expected[name].delta_effect
        error, allowed = ((results[name] - exact).norm().item() for results in (ours, theirs))
        # Under a long lead the textbook's error is nothing but the order of its float32 sums, which kernels may choose.
        noise = torch.finfo(torch.float32).eps * (exact.abs() + delta_effect).norm().item()
        report.append(f"{name} {error:.3g} against {allowed:.3g} (float32 noise {noise:.3g})")
        worst = max(worst, error / (1.5 * allowed + noise))
    assert worst <= 1, "; ".join(report)


def staircase(backend, dtype, queries, heads, size):
    """Scores that jump up and down between blocks of keys, by a little and by enough to overflow a weight."""
    q, k, v = torch.randn(1, queries, heads, size), *torch.randn(2, 1, 1000, heads, size)
    levels = torch.tensor([30.0, 130, 20, 5, -3, -110, -45, -200]).repeat_interleave(128)[:1000]
    q[..., 0], k[..., 0] = 4, levels[:, None] * size**0.5 / 4
    return [t.to(backend.device, dtype) for t in (q, k, v)]


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 20.0}, {"softcap": 50.0}, {"softcap": 400.0}, {"dropout": 0.5, "seed": 3}], ids=str
)
def test_scores_that_jump_between_blocks(backend, dtype, size, options):
    check(*staircase(backend, dtype, 70, 2, size), **options)


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("options", [{}, {"causal": True, "offset": 600}], ids=str)
def test_scores_that_jump_under_the_tallest_tile(backend, dtype, options):
    inputs = staircase(backend, dtype, 570, 88, 64)
    plan = exattn.explain(*inputs, **options)
    assert plan.tile_queries == 192 or plan.kernel.startswith("portable")  # which have one height
    check(*inputs, **options)
