"""A tangent that reaches exattn is refused, by whatever way it comes. It is never taken for zero."""

import pytest
import torch
from torch.autograd import forward_ad

import exattn
from checking import integers, normal

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


def uses(backend):
    """Functions of one tensor, which each hands to another argument."""
    y, slots = normal(backend, torch.float32, (1, 8, 2, 8))[0], integers(backend, [list(range(8))])
    out, lse = exattn.attention(y, y, y, return_lse=True)

    def cached(x):
        cache = torch.zeros_like(y)
        exattn.append(x, None, cache, None, slots)
        return cache + x

    return {
        "q": lambda x: exattn.attention(x, y, y) + x,
        "bias": lambda x: exattn.attention(y, y, y, bias=x[0, :, 0]) + x,
        "alibi": lambda x: exattn.attention(y, y, y, alibi=x[0, 0, :, 0]) + x,
        "backward": lambda x: exattn.backward(x, y, y, y, out, lse)[0] + x,
        "merge": lambda x: exattn.merge([x, out], [lse, lse])[0] + x,
        "append": cached,
        "quantize": lambda x: exattn.quantize(x, torch.int8)[1] + x,
    }


def exported(function, x):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Module(), (x.clone(),)).module()


def with_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def with_jvp(function, x):
    return torch.func.jvp(function, (x,), (x,))[1]


WAYS = {
    "eager": lambda differentiate, f, x: differentiate(f, x),
    "exported": lambda differentiate, f, x: differentiate(exported(f, x), x),
    "of compiled": lambda differentiate, f, x: differentiate(torch.compile(f, backend="aot_eager"), x),
    "compiled": lambda differentiate, f, x: torch.compile(lambda x: differentiate(f, x), backend="aot_eager")(x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("differentiate", [with_duals, with_jvp])
def test_a_tangent_is_refused(backend, differentiate, way):
    (x,) = normal(backend, torch.float32, (1, 8, 2, 8))
    for function in uses(backend).values():
        torch.compiler.reset()
        refusal = pytest.raises((NotImplementedError, torch._dynamo.exc.TorchDynamoException), match=r"forward.mode")
        with torch.enable_grad(), refusal:  # an exported program that raises leaves gradients off
            WAYS[way](differentiate, function, x)


def test_a_tangent_that_passes_by_is_kept(backend):
    x, y = normal(backend, torch.float32, (1, 8, 2, 8), (1, 8, 2, 8))
    for differentiate in (with_duals, with_jvp):
        assert torch.equal(differentiate(lambda x: exattn.attention(y, y, y) + x, x), x)
