"""exattn.scaled_dot_product_attention, beside PyTorch's own in float64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

import exattn
from adapters import Allocations, assert_as_exact, count_calls, working_type
from checking import normal

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]

CALLS = {
    "plain": ((2, 4), (2, 4), (2, 4), None, {}),
    "causal": ((2, 4), (2, 4), (2, 4), None, {"is_causal": True, "scale": 0.3}),
    "no leading axes": ((), (), (), (40, 50), {}),
    "one leading axis": ((3,), (3,), (3,), (3, 1, 50), {}),
    "three leading axes": ((2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 1, 1, 40, 50), {}),
    "a mask for all": ((2, 3, 4), (2, 3, 4), (2, 3, 4), (4, 40, 50), {}),
    "shared keys": ((2, 4), (1, 1), (), (2, 1, 1, 50), {}),
    "shared queries": ((1,), (2, 4), (2, 1), None, {}),
    "grouped": ((2, 6), (2, 2), (2, 2), (2, 6, 40, 50), {"enable_gqa": True}),
    "a mask for each sequence": ((2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 1, 4, 40, 50), {}),
    "a mask for each row": ((2, 3, 4), (2, 1, 4), (2, 1, 4), (3, 1, 40, 50), {}),
    "a mask of keys": ((2, 3, 4), (2, 3, 4), (2, 3, 4), (2, 1, 4, 1, 50), {}),
    "six axes": ((2, 3, 2, 4), (2, 3, 2, 2), (3, 1, 2), (2, 1, 2, 4, 40, 50), {"enable_gqa": True}),
    "grouped unlike": ((2, 6), (1, 2), (3,), None, {"enable_gqa": True}),
}


@pytest.mark.parametrize("name", CALLS)
def test_shapes_broadcast_as_in_pytorch(backend, name):
    q, k, v, mask_shape, options = CALLS[name]
    inputs = normal(backend, working_type(backend), (*q, 40, 32), (*k, 50, 32), (*v, 50, 24))
    if mask_shape is None:
        assert_as_exact(exattn.scaled_dot_product_attention, math, inputs, **options)
        return
    (bias,) = normal(backend, working_type(backend), mask_shape)
    assert_as_exact(exattn.scaled_dot_product_attention, math, [*inputs, bias], **options)
    assert_as_exact(exattn.scaled_dot_product_attention, math, inputs, attn_mask=bias > 0, **options)


def math(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """PyTorch's plain kernel. Left to itself, it would work in float32 on 16-bit inputs."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return theirs(query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 10)])
def test_a_causal_bias(backend, make, diagonal):
    inputs = normal(backend, working_type(backend), (2, 2, 40, 32), (2, 2, 50, 32), (2, 2, 50, 32))
    mask = torch.ones(40, 50, dtype=torch.bool, device=backend.device).tril(diagonal)
    found = exattn.scaled_dot_product_attention(*inputs, make(40, 50))
    torch.testing.assert_close(found, exattn.scaled_dot_product_attention(*inputs, mask))


def test_the_output_has_the_strides_of_the_query():
    for query in (torch.randn(2, 4, 9, 8), torch.randn(2, 9, 4, 8).transpose(1, 2)):
        assert exattn.scaled_dot_product_attention(query, query, query).stride() == query.stride()


def test_what_pytorch_refuses_or_exattn_lacks_is_named():
    q, k = torch.randn(2, 4, 9, 8), torch.randn(2, 2, 9, 8)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        exattn.scaled_dot_product_attention(q, k, k)
    with pytest.raises(ValueError, match="key has rank 1"):
        exattn.scaled_dot_product_attention(q, k[0, 0, 0], k)
    with pytest.raises(ValueError, match="dropout"):
        exattn.scaled_dot_product_attention(q, q, q, dropout_p=1.0)
    for shape in ((3, 4, 9, 9), (2, 1, 1, 9, 9), (1, 1, 1, 1, 9, 9)):
        with pytest.raises(ValueError, match=r"^attn_mask has"):
            exattn.scaled_dot_product_attention(q[None], q[None], q[None], torch.zeros(shape))
    nested = torch.nested.nested_tensor([q[0, 0], q[0, 0, :3]], layout=torch.jagged)
    with pytest.raises(NotImplementedError, match="nested"):
        exattn.scaled_dot_product_attention(nested, nested, nested)


def test_an_array_of_another_framework_is_refused():
    q = torch.ones(1, 1, 2, 4)
    with pytest.raises(TypeError, match=r"^key must be a PyTorch tensor"):
        exattn.scaled_dot_product_attention(q, q.numpy(), q)
    with pytest.raises(TypeError, match=r"^attn_mask must be a PyTorch tensor"):
        exattn.scaled_dot_product_attention(q, q, q, q.numpy())


def test_a_causal_bias_of_other_lengths():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 6, 8)
    for bias in (causal_upper_left(2, 9), causal_lower_right(4, 4)):
        torch.testing.assert_close(exattn.scaled_dot_product_attention(q, k, k, bias), theirs(q, k, k, bias))
    with pytest.raises(ValueError, match=r"^attn_mask is a CausalBias for \(3, 5\)"):
        exattn.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 5))


@pytest.mark.parametrize("shape", [(2, 1, 2), (1, 16, 1), (2, 1, 1), "expanded"], ids=str)
def test_five_axes_do_not_expand_a_bias_in_either_pass(backend, monkeypatch, shape):
    shapes = *[(2, 16, 2, 128, 8)] * 3, (*((2, 1, 2) if shape == "expanded" else shape), 128, 128)
    leaves = [x.requires_grad_() for x in normal(backend, working_type(backend), *shapes)]
    bias, calls = (
        leaves.pop().detach().expand(2, 16, 2, -1, -1) if shape == "expanded" else leaves[3],
        count_calls(monkeypatch),
    )
    with Allocations() as allocations:
        out = exattn.scaled_dot_product_attention(*leaves[:3], bias)
        torch.autograd.grad(out, leaves, out)
    assert calls == ["forward", "backward"] and out.is_contiguous()
    assert allocations.largest <= 2 * 16 * 2 * 128 * 128 * bias.itemsize / 4
    torch.testing.assert_close(out, theirs(*leaves[:3], bias), atol=1e-5 if out.itemsize == 4 else 4e-2, rtol=0)


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((0, 2, 3, 8), (1, 2, 4, 8), (1, 2, 4, 8)),
        ((2, 0, 3, 8), (2, 1, 4, 8), (2, 1, 4, 8)),
        ((2, 2, 0, 8), (2, 2, 4, 8), (2, 2, 4, 8)),
        ((2, 2, 3, 8), (2, 2, 0, 8), (2, 2, 0, 8)),
        ((2, 2, 3, 0), (2, 2, 4, 0), (2, 2, 4, 8)),
        ((2, 2, 3, 8), (2, 2, 4, 8), (2, 2, 4, 0)),
        ((2, 0, 2, 3, 8), (2, 0, 2, 4, 8), (2, 0, 2, 4, 8)),
        ((3, 0), (4, 0), (4, 0)),
    ],
    ids=str,
)
def test_sizes_of_zero(backend, q, k, v):
    def both_passes(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        return [x.double() for x in (out, *torch.autograd.grad(out.sum(), leaves))]

    inputs = normal(backend, working_type(backend), q, k, v, (q[-2], k[-2]))
    expected = both_passes(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, torch.float64)
    found, tolerance = (
        both_passes(exattn.scaled_dot_product_attention, inputs[0].dtype),
        1e-5 if inputs[0].itemsize == 4 else 0.1,
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("leading", [(2, 4), (3,), (2, 3, 4)], ids=str)
def test_meta_tensors_give_shapes_in_both_passes(leading):
    shapes = (9, 16), (7, 16), (7, 8), (9, 7)
    leaves = [torch.empty(*leading, *shape, device="meta", requires_grad=True) for shape in shapes]
    out = exattn.scaled_dot_product_attention(*leaves, dropout_p=0.1)
    assert out.is_meta and out.shape == theirs(*leaves).shape
    assert [x.shape for x in torch.autograd.grad(out.sum(), leaves)] == [x.shape for x in leaves]
    with pytest.raises(ValueError, match=r"^k has shape"):
        exattn.scaled_dot_product_attention(leaves[0], leaves[2], leaves[2])
    with pytest.raises(ValueError, match=r"^v is on device cpu"):
        exattn.scaled_dot_product_attention(*leaves[:2], torch.empty(leaves[2].shape))


SELECTIONS = {
    "batch": lambda x, chosen: [x[chosen]] * 3,
    "batch, transposed": lambda x, chosen: [x[chosen].transpose(1, 2)] * 3,
    "batch, chosen twice": lambda x, chosen: [x[chosen], *[x[chosen.flip(0)]] * 2],
    "batch, with shared keys": lambda x, chosen: [x[chosen], x[:1], x[0]],
    "queries": lambda x, chosen: [x[:, :, chosen], x, x],
    "keys, with a bias": lambda x, chosen: [x, *[keys := x[:, :, chosen]] * 2, keys[..., :4].mT],
    "tokens, transposed": lambda x, chosen: [x[:, chosen].transpose(1, 2)] * 3,
    "three axes": lambda x, chosen: [x[chosen, 0]] * 3,
    "five axes": lambda x, chosen: [*[(rows := x[chosen]).unflatten(1, (2, 2))] * 3, rows[:, None, :2, :, :4]],
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", SELECTIONS)
def test_export_with_sizes_that_depend_on_data(backend, name, strict):
    class Selecting(torch.nn.Module):
        def forward(self, x, chosen):
            return exattn.scaled_dot_product_attention(*SELECTIONS[name](x, chosen))

    (x,), places = normal(backend, working_type(backend), (4, 4, 4, 16)), torch.arange(4, device=backend.device)
    program = torch.export.export(Selecting(), (x, places < 2), strict=strict).module()
    for count in (0, 1, 3):
        expected = math(*SELECTIONS[name](x.double(), places < count)).to(x.dtype)
        torch.testing.assert_close(program(x, places < count), expected, atol=1e-5 if x.itemsize == 4 else 4e-2, rtol=0)
