"""However a step is recomputed, both passes drop the same weights, and see the same arguments."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import exattn
from checking import integers, normal
from exattn.flash_attn import flash_attn_func

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]

WAYS = {
    "drawn": partial(exattn.attention, dropout=0.5),
    "given": lambda q, k, v: exattn.attention(q, k, v, dropout=0.5, seed=torch.randint(99, (1,), device=q.device) * 7),
    "stand-in": lambda q, k, v: flash_attn_func(q, k, v, 0.5, return_attn_probs=True)[0],
}


def check(backend, attend, transform):
    """The values are the identity, so the output shows the forward pass's weights, and dV the backward pass's."""
    torch.compiler.reset()
    shapes = (1, 64, 1, 64), (64, 64), (64, 64), (64, 256)
    x, w_q, w_k, w_up = ((t / 4).requires_grad_() for t in normal(backend, torch.float32, *shapes))
    v = torch.eye(64, device=backend.device).view(x.shape).requires_grad_()

    def block(x, v):
        out = attend(F.dropout(x, 0.1) @ w_q, x @ w_k, v)
        return out * 1, F.gelu(out @ w_up) @ w_up.T

    step, seen = transform(block), []
    for _ in range(2):
        weights, rest = step(x, v)
        (dv,) = torch.autograd.grad([weights, rest], v, [v.detach(), torch.zeros_like(rest)])
        assert torch.equal(dv != 0, weights.transpose(1, 3) != 0)
        seen.append(weights != 0)
    assert not torch.equal(*seen)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("budget", [1e-6, 0.1, 0.5])
def test_under_a_memory_budget(backend, way, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check(backend, WAYS[way], partial(torch.compile, backend="aot_eager_decomp_partition", fullgraph=True))


@pytest.mark.parametrize("budget", [1e-6, 0.1])
def test_under_a_memory_budget_and_inductor(backend, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget, enable_autograd_cache=False):
        check(backend, WAYS["drawn"], partial(torch.compile, fullgraph=True))


def test_a_budget_of_nothing_takes_only_a_seed_from_outside(backend):
    seed = torch.zeros(1, dtype=torch.int64, device=backend.device)

    def transform(block):
        compiled = torch.compile(block, backend="aot_eager_decomp_partition", fullgraph=True)
        return lambda *inputs: (seed.add_(1), compiled(*inputs))[1]

    with torch._functorch.config.patch(activation_memory_budget=0.0):
        check(backend, partial(exattn.attention, dropout=0.5, seed=seed), transform)
        with pytest.raises(Exception, match="activation_memory_budget is 0"):
            check(backend, WAYS["given"], transform)


def test_under_aggressive_recomputation(backend):
    with torch._functorch.config.patch(aggressive_recomputation=True):
        check(backend, WAYS["drawn"], partial(torch.compile, backend="aot_eager_decomp_partition", fullgraph=True))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("saved", ["nothing", "attention", "other draws"])
def test_under_a_checkpoint(backend, saved, compiled):
    aten, attention = torch.ops.aten, torch.ops.exattn.attention.default
    # A draw that is saved is not repeated, which leaves the generator in another state for ours.
    draws = [aten.native_dropout.default, aten.bernoulli.p, attention]
    policy = {"nothing": [], "attention": [attention], "other draws": draws}[saved]
    contexts = partial(create_selective_checkpoint_contexts, policy)

    def transform(block):
        def step(*inputs):
            return checkpoint(block, *inputs, use_reentrant=False, context_fn=contexts)

        return torch.compile(step, backend="aot_eager_decomp_partition", fullgraph=True) if compiled else step

    check(backend, WAYS["drawn"], transform)


def test_under_a_checkpoint_that_does_not_restore_the_generator(backend):
    check(backend, WAYS["drawn"], lambda f: partial(checkpoint, f, use_reentrant=False, preserve_rng_state=False))


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_may_repeat_a_call_by_another_route(backend, dtype, counted):
    """A counter sends one of the two calls through the dispatcher."""
    q, k, v = (x.requires_grad_() for x in normal(backend, dtype, *[(2, 6, 1, 8)] * 3))
    layer = partial(exattn.attention, kv_lengths=integers(backend, [6, 2]), q_lengths=integers(backend, [3, 4]))
    with FlopCounterMode(display=False) if counted == "forward" else nullcontext():
        out = checkpoint(layer, q, k, v, use_reentrant=False)
    with FlopCounterMode(display=False) if counted == "backward" else nullcontext():
        found = torch.autograd.grad(out, (q, k, v), out)
    torch.testing.assert_close(found, torch.autograd.grad(layer(q, k, v), (q, k, v), out), rtol=0, atol=0)
