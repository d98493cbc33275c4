"""Autocast copies no cache: the queries take the cache's type, and the output autocast's."""

from functools import partial

import pytest
import torch

import exattn
import reference
from adapters import Allocations, assert_within_bound
from checking import integers, normal

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def inputs_of(backend, queries, types):
    shapes = (2, queries, 2, 32), (2, 1024, 2, 32), (2, 1024, 2, 32)
    return [normal(backend, dtype, shape)[0] for dtype, shape in zip(types, shapes, strict=True)]


@pytest.mark.parametrize("types", [(BF16, F16, F16), (F32, F16, F16), (BF16, F32, F32), (F32, F32, BF16)], ids=str)
@pytest.mark.parametrize("queries", [1, 60])
def test_a_cache_is_read_as_it_is(backend, queries, types):
    inputs, options = (
        inputs_of(backend, queries, types),
        {"kv_lengths": integers(backend, [90, 200])} if queries > 1 else {},
    )
    call, buffer = partial(exattn.attention, **options), torch.empty_like(inputs[0], dtype=BF16)
    with torch.autocast(backend.device, BF16):
        with Allocations() as allocations:
            out = call(*inputs)
        assert torch.equal(call(*inputs), out) and torch.equal(call(*inputs, out=buffer), out)
    assert out.dtype == BF16 and allocations.largest < inputs[2].nbytes / 2
    plain, exact = (reference.attention(*(x.to(t) for x in inputs), **options)[0] for t in (BF16, torch.float64))
    assert_within_bound("out", out, plain, exact)


def test_compiled_and_through_the_stand_in(backend):
    inputs = [x.transpose(1, 2) for x in inputs_of(backend, 2, (BF16, F16, F16))]
    expected = exattn.scaled_dot_product_attention(inputs[0].half(), *inputs[1:]).bfloat16()
    compiled = torch.compile(exattn.scaled_dot_product_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.autocast(backend.device, BF16):
        assert torch.equal(exattn.scaled_dot_product_attention(*inputs), expected)
        assert torch.equal(compiled(*inputs), expected)


def test_only_keys_that_are_trained_are_lowered(backend):
    q, k, v = inputs_of(backend, 2, (F32, F16, F16))
    with torch.autocast(backend.device, BF16):
        frozen, trained = (
            exattn.attention(q.requires_grad_(), k, v),
            exattn.attention(q, k.detach().requires_grad_(), v),
        )
    for out, dtype in ((frozen, F16), (trained, BF16)):
        expected = exattn.attention(q.to(dtype), k.to(dtype), v.to(dtype)).bfloat16()
        assert torch.equal(out, expected)
        assert torch.equal(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, expected)))
