"""exattn.scaled_dot_product_attention and replace_sdpa, beside PyTorch's own in float64."""

import threading

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

import exattn
from adapters import assert_as_exact, count_calls, working_type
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


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_unchanged_model_is_routed_inside_the_block_alone(backend, monkeypatch, mode):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 32, 0.0, batch_first=True).to(backend.device).eval()
    (x,), calls = normal(backend, torch.float32, (2, 30, 64)), count_calls(monkeypatch)
    padding = torch.arange(30, device=backend.device) >= torch.tensor([[30], [20]], device=backend.device)
    with mode(), torch.autocast("cuda", torch.float16, enabled=backend.device == "cuda"):
        with exattn.replace_sdpa():
            found = layer(x, src_key_padding_mask=padding)
        assert calls == ["forward"]
        expected = layer(x, src_key_padding_mask=padding)
    assert calls == ["forward"]
    torch.testing.assert_close(found, expected, atol=1e-2 if backend.device == "cuda" else 1e-5, rtol=0)


def test_blocks_nest_and_reach_other_threads_and_names_imported_earlier(monkeypatch):
    q, calls = torch.randn(1, 2, 9, 8, requires_grad=True), count_calls(monkeypatch)
    with pytest.raises(ZeroDivisionError), exattn.replace_sdpa():
        with exattn.replace_sdpa():
            theirs(q, q, q, is_causal=True, scale=1.0).sum().backward()
        thread = threading.Thread(target=theirs, args=(q, q, q))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    theirs(q, q, q)
    assert calls == ["forward", "backward", "forward"]
    assert torch.backends.mha.get_fastpath_enabled()


def test_torch_func_grad_inside_the_block(monkeypatch):
    gradient, q = torch.func.grad(lambda q: theirs(q, q, q).square().sum()), torch.randn(1, 2, 9, 8)
    calls = count_calls(monkeypatch)
    with exattn.replace_sdpa():
        found = gradient(q)
    torch.testing.assert_close(found, gradient(q))
    assert calls == ["forward", "backward"]


def test_a_model_compiled_inside_the_block(backend, monkeypatch):
    (q,), calls = normal(backend, working_type(backend), (1, 2, 40, 32)), count_calls(monkeypatch)
    with exattn.replace_sdpa():
        compiled = torch.compile(lambda q: theirs(q, q, q, is_causal=True), backend="aot_eager", fullgraph=True)
        compiled(q.requires_grad_()).sum().backward()
    assert calls == ["forward", "backward"]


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
