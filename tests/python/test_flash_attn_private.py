"""FlashAttention's private functions, called as TransformerEngine, Megatron and rings of GPUs call them."""

import inspect
import subprocess
import sys
from functools import partial

import pytest
import torch

import reference
from adapters import assert_as_exact
from checking import integers, normal
from exattn import flash_attn, flash_attn_3
from exattn.flash_attn import _extension as extension
from exattn.flash_attn import flash_attn_interface as second
from exattn.flash_attn_3 import flash_attn_interface as third

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def plain(q, k, v, **options):
    return reference.attention(q, k, v, **options)[0]


def tensors(backend, *shapes):
    return normal(backend, torch.bfloat16, *shapes)


def test_the_names_import_once_the_packages_are_reported():
    program = """
import importlib.metadata, importlib.util, exattn
exattn.replace_flash_attn()
from flash_attn_2_cuda import bwd, fwd, fwd_kvcache, varlen_bwd, varlen_fwd
from flash_attn.flash_attn_interface import _flash_attn_varlen_backward, _flash_attn_varlen_forward
from flash_attn_3.flash_attn_interface import _flash_attn_backward, _flash_attn_forward
from flash_attn_interface import _flash_attn_backward, _flash_attn_forward
assert importlib.metadata.packages_distributions()["flash_attn_2_cuda"] == ["flash-attn"]
assert not importlib.util.find_spec("flash_attn.cute")
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


def test_the_order_of_parameters():
    forward = """q k v k_new v_new qv out_ cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k max_seqlen_q
        max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary q_descale k_descale
        v_descale softmax_scale causal window_size_left window_size_right attention_chunk softcap rotary_interleaved
        scheduler_metadata num_splits pack_gqa sm_margin"""
    backward = """dout q k v out softmax_lse cu_seqlens_q cu_seqlens_k sequed_q sequed_k max_seqlen_q max_seqlen_k dq dk
        dv softmax_scale is_causal window_size_left window_size_right softcap deterministic sm_margin"""
    for function, names in ((flash_attn_3._flash_attn_forward, forward), (flash_attn_3._flash_attn_backward, backward)):
        assert list(inspect.signature(function).parameters) == names.split()


def passes(way, offsets, used):
    """forward(q, k, v) and backward(d_out, q, k, v, out, lse, dq, dk, dv), with a window of (20, 0) and a cap of 5."""
    packing, window = () if offsets is None else (offsets, offsets, 60, 60), (20, -1, 5.0)
    scores = 0.0, 0.3, True, *window, None
    if way == "3":
        lengths = offsets, offsets, used, used, 60, 60
        return (
            lambda *x: third._flash_attn_forward(
                *x, *[None] * 4, *lengths[:2], None, *lengths[2:], *[None] * 9, 0.3, True, 20, softcap=5.0
            ),
            lambda *x: third._flash_attn_backward(*x[:6], *lengths, *x[6:], 0.3, True, *window),
        )
    if way == "2":
        forward, backward = (
            getattr(second, f"_flash_attn_{'varlen_' * bool(packing)}{n}") for n in ("forward", "backward")
        )
        return lambda *x: forward(*x, *packing, *scores, False), lambda *x: backward(*x, *packing, *scores, False)
    if offsets is None:
        return (
            lambda *x: extension.fwd(*x, None, None, 0.0, 0.3, True, *window, False, None),
            lambda *x: extension.bwd(*x, None, 0.0, 0.3, True, *window, False, None, None)[3],
        )
    rest = 60, 60, 0.0, 0.3, False, True, *window, False, None
    return (
        lambda *x: extension.varlen_fwd(*x, None, offsets, offsets, None, None, None, None, *rest),
        lambda *x: extension.varlen_bwd(*x, offsets, offsets, None, *rest, None)[3],
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("way", ["2", "extension", "3", "3 with lengths"])
def test_both_passes_and_softmax_d(backend, way, packed):
    offsets = integers(backend, [0, 30, 90]) if packed else None
    used, sums = integers(backend, [25, 50]) if "lengths" in way else None, []
    forward, backward = passes(way.removesuffix(" with lengths"), offsets, used)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            out, lse, _, _ = forward(*inputs)
            ctx.save_for_backward(*inputs, out, lse)
            return out

        @staticmethod
        def backward(ctx, d_out):
            gradients = [torch.empty_like(x) for x in ctx.saved_tensors[:3]]
            sums.append(backward(d_out, *ctx.saved_tensors, *gradients))
            sums.append((d_out.double() * ctx.saved_tensors[3]).sum(-1).mT.float())
            return tuple(gradients)

    options = {"cu_seqlens": offsets, "q_lengths": used, "kv_lengths": used}
    options = {name: x for name, x in options.items() if x is not None} | {
        "scale": 0.3,
        "window": (20, 0),
        "softcap": 5.0,
    }
    assert_as_exact(
        Attention.apply, partial(plain, **options), tensors(backend, *[(90, 2, 32) if packed else (2, 60, 2, 32)] * 3)
    )
    (found, expected), start, width = sums, *((128, 384) if way.startswith("3") else (158, 346))
    assert found.shape == ((2, width) if packed else (2, 2, 128))
    torch.testing.assert_close(
        torch.cat([found[:, :30], found[:, start : start + 60]], 1) if packed else found[..., :60], expected
    )


def test_dropout_agrees_with_autograd(backend):
    *inputs, d_out = tensors(backend, (2, 70, 2, 32), (2, 50, 2, 32), (2, 50, 2, 32), (2, 70, 2, 32))
    options = 0.2, 0.3, True, -1, -1, 0.0
    torch.manual_seed(1)
    out, lse, _, state = extension.fwd(*inputs, torch.empty_like(d_out), None, *options, False, None)
    *gradients, sums = extension.bwd(d_out, *inputs, out, lse, *[None] * 4, *options, True, None, state)
    torch.manual_seed(1)
    public = flash_attn.flash_attn_func(*(t.requires_grad_() for t in inputs), 0.2, 0.3, True, deterministic=True)
    *others, dv = torch.autograd.grad(public, inputs, d_out)
    assert_equal([out, gradients[2]], [public, dv])
    for found, expected in zip(gradients, others, strict=False):  # autograd keeps more bits of the output
        torch.testing.assert_close(found, expected, rtol=0, atol=2 * torch.finfo(out.dtype).eps * expected.abs().max())
    torch.testing.assert_close(sums[..., :70], 0.8 * (d_out.float() * out).sum(-1).mT)


@pytest.mark.parametrize("way", ["2", "extension", "3"])
def test_a_backward_pass_in_float32_is_refused(way):
    q, (forward, backward) = torch.randn(1, 9, 2, 16), passes(way, None, None)
    gradients = torch.zeros(3, *q.shape)
    with pytest.raises(TypeError, match=r"^q has type torch.float32"):
        backward(q, q, q, q, *forward(q, q, q)[:2], *gradients)
    assert not gradients.any()


def test_a_gradient_through_a_forward_function_is_true_or_refused(backend):
    inputs = tensors(backend, *[(2, 30, 2, 32)] * 3)
    assert_as_exact(lambda *x: third._flash_attn_forward(*x)[0], plain, inputs)
    with pytest.raises(NotImplementedError, match="private forward"):
        passes("2", None, None)[0](*(x.requires_grad_() for x in inputs))[0].sum().backward()


def test_packed_queries_read_pages(backend):
    q, pool = tensors(backend, (5, 2, 32), (4, 16, 1, 32))
    table, offsets, lengths = (integers(backend, x) for x in ([[2, 0], [3, 1]], [0, 2, 5], [20, 9]))
    options = {"cu_seqlens_q": offsets, "seqused_k": lengths, "max_seqlen_q": 3, "page_table": table, "causal": True}
    buffer, keys = torch.empty_like(q), torch.cat([pool[2], pool[0, :4], pool[3, :9]])
    out, lse, *_ = third._flash_attn_forward(q, pool, pool, out_=buffer, **options)
    packing = offsets, integers(backend, [0, 20, 29]), 3, 20
    expected = third.flash_attn_varlen_func(q, keys, keys, *packing, causal=True, return_attn_probs=True)
    assert out is buffer
    torch.testing.assert_close((out, lse), expected, atol=1e-2, rtol=1e-2)
    with pytest.raises(ValueError, match=r"^out_ is torch.float32"):
        third._flash_attn_forward(q, pool, pool, out_=buffer.float(), **options)


@pytest.mark.parametrize("way", ["extension", "3"])
def test_appending_to_a_cache(backend, way):
    q, k, v, cos, sin, cache = tensors(backend, *[(2, 3, 2, 32)] * 3, (16, 8), (16, 8), (2, 3, 16, 2, 32))
    lengths, rows, leftpad = (integers(backend, x) for x in ([9, 4], [2, 0], [1, 2]))
    ours, theirs = cache.clone(), cache.clone()
    expected = flash_attn.flash_attn_with_kvcache(
        q, *theirs, k, v, cos, sin, lengths, rows, leftpad, None, 0.3, True, return_softmax_lse=True
    )
    if way == "3":
        options = {
            "seqused_k": lengths,
            "kv_batch_idx": rows,
            "leftpad_k": leftpad,
            "rotary_cos": cos,
            "rotary_sin": sin,
        }
        found = third._flash_attn_forward(q, *ours, k, v, softmax_scale=0.3, causal=True, **options)[:2]
    else:
        found = extension.fwd_kvcache(
            q, *ours, k, v, lengths, cos, sin, rows, leftpad, *[None] * 3, 0.3, True, -1, -1, 0.0, True, 0
        )
    assert_equal([*found, ours], [*expected, theirs])
    assert not torch.equal(ours, cache)
