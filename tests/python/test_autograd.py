"""exattn as a citizen of PyTorch."""

import gc
import weakref

import pytest
import torch

import exattn
from checking import assert_near, assert_same_bits, normal
from exattn import _native


def leaves(backend=None, shape=(2, 40, 2, 16)):
    tensors = normal(backend, torch.bfloat16, *[shape] * 3) if backend else torch.randn(3, *shape).unbind()
    return [t.clone().requires_grad_() for t in tensors]


@pytest.fixture
def fields(monkeypatch):
    """What the latest call handed to C."""
    latest, attend = {}, _native.attend

    def spy(handle, problem, *rest):
        latest.clear()
        latest.update(problem)
        attend(handle, problem, *rest)

    monkeypatch.setattr(_native, "attend", spy)
    return latest


def test_the_gradient_of_a_sum_has_strides_of_zero(backend):
    inputs = leaves(backend)
    out = exattn.attention(*inputs, causal=True)
    by_sum = torch.autograd.grad(out.sum(), inputs, retain_graph=True)
    by_ones = torch.autograd.grad(out, inputs, torch.ones_like(out))
    assert_same_bits(*(dict(zip(("dq", "dk", "dv"), found, strict=True)) for found in (by_ones, by_sum)))


def test_nothing_is_copied_and_gradients_keep_their_inputs_order(fields):
    inputs = [t.transpose(1, 2) for t in leaves()]
    out = exattn.attention(*inputs, layout="bhsd")
    assert out.is_contiguous()
    gradients = torch.autograd.grad(out.sum(), inputs)
    assert fields["d_out"].stride() == (0, 0, 0, 0)
    assert [fields[name].data_ptr() for name in "qkv"] == [t.data_ptr() for t in inputs]
    assert [t.stride() for t in gradients] == [t.stride() for t in inputs]


@pytest.mark.parametrize("wanted", ["q", "bias", "sinks"])
def test_only_the_gradients_asked_for(fields, wanted):
    inputs = {name: torch.randn(1, 9, 2, 8) for name in "qkv"} | {"bias": torch.randn(9, 9), "sinks": torch.randn(2)}
    inputs[wanted].requires_grad_()
    exattn.attention(**inputs).sum().backward()
    assert [name for name, tensor in inputs.items() if tensor.grad is not None] == [wanted]
    assert {"d_bias", "d_sinks"} & set(fields) == {f"d_{wanted}"} - {"d_q"}


def test_inference_makes_no_lse(fields):
    inputs = leaves()
    with torch.inference_mode():
        out = exattn.attention(*inputs)
    assert "lse" not in fields
    assert not out.requires_grad


def test_a_loss_on_the_lse_alone():
    q, k, v = leaves()
    ours = torch.autograd.grad(exattn.attention(q, k, v, return_lse=True)[1].sum(), (q, k, v))
    theirs = torch.autograd.grad((torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).logsumexp(-1).sum(), (q, k))
    for name, found, expected in zip(("dq", "dk", "dv"), ours, (*theirs, 0), strict=True):
        assert_near(name, found, expected, 1e-5)


def test_slopes_that_require_grad_are_refused():
    q, slopes = torch.randn(1, 4, 2, 8), torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="alibi"):
        exattn.attention(q, q, q, alibi=slopes)
    with torch.no_grad():
        assert exattn.attention(q, q, q, alibi=slopes).isfinite().all()


def test_out_refuses_autograd_and_counts_as_a_write():
    q, k, v = leaves()
    out = torch.zeros(q.shape)
    with pytest.raises(ValueError, match="out= has no autograd"):
        exattn.attention(q, k, v, out=out)
    uses_out = (q * out).sum()
    with torch.no_grad():
        assert exattn.attention(q, k, v, out=out) is out
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        uses_out.backward()


def test_lengths_changed_between_the_passes_are_noticed():
    lengths = torch.tensor([40, 30])
    out = exattn.attention(*leaves(), kv_lengths=lengths)
    lengths -= 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_lazily_negated_tensor_is_never_misread():
    q, k, v = leaves()
    out = exattn.attention(q, k, v)
    negated = torch.complex(out, out).detach().conj().imag
    found, expected = (torch.autograd.grad(out, q, d, retain_graph=True)[0] for d in (negated, -out.detach()))
    assert torch.equal(found, expected)
    with pytest.raises(ValueError, match="v is a negated view"):
        exattn.attention(q, k, negated)


def test_results_are_freed_without_the_garbage_collector(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    out = exattn.attention(*leaves())
    alive = weakref.ref(out)
    del out
    assert alive() is None


def test_the_gradients_of_a_fused_projection_can_share_one_tensor(backend):
    qkv, d_out = normal(backend, torch.bfloat16, (2, 150, 3, 2, 64), (2, 150, 2, 64))
    arguments = (d_out, *qkv.unbind(2), *exattn.attention(*qkv.unbind(2), return_lse=True))
    fused = dict(zip(("dq", "dk", "dv"), torch.empty_like(qkv).unbind(2), strict=True))
    exattn.backward(*arguments, **fused)
    assert_same_bits(dict(zip(fused, exattn.backward(*arguments), strict=True)), fused)


@pytest.mark.parametrize("results", [slice(1), slice(1, 2), slice(2)], ids=["out", "lse", "both"])
def test_batched_gradients(results):
    def layer(q, k, v, sinks):
        return exattn.attention(q, k, v, sinks=sinks, dropout=0.2, seed=1, return_lse=True)[results]

    inputs = (*leaves(shape=(1, 3, 2, 4)), torch.randn(2))
    found, expected = (torch.autograd.functional.jacobian(layer, inputs, vectorize=way) for way in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_merge_refuses_batched_gradients():
    q, k, v = leaves(shape=(1, 3, 2, 4))
    out, lse = exattn.attention(q, k, v, return_lse=True)
    with pytest.raises(NotImplementedError, match="is_grads_batched"):
        torch.autograd.grad(exattn.merge([out], [lse])[0], q, torch.stack([out, out]), is_grads_batched=True)
