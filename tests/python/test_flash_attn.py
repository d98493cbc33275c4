"""exattn.flash_attn and exattn.flash_attn_3, beside the reference."""

import inspect
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import reference
from adapters import assert_as_exact, assert_within_bound, working_type
from checking import integers, normal
from exattn import _native, flash_attn, flash_attn_3
from exattn.flash_attn import bert_padding
from exattn.flash_attn.layers.rotary import apply_rotary_emb

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


def plain(q, k, v, **options):
    return reference.attention(q, k, v, **options)[0]


def tensors(backend, *shapes):
    return normal(backend, working_type(backend), *shapes)


def test_the_order_of_parameters():
    tail = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    offsets = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    tail_3 = "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits"
    tail_3 += " pack_gqa deterministic sm_margin return_attn_probs"
    for function, names in {
        flash_attn.flash_attn_func: f"q k v {tail}",
        flash_attn.flash_attn_qkvpacked_func: f"qkv {tail}",
        flash_attn.flash_attn_kvpacked_func: f"q kv {tail}",
        flash_attn.flash_attn_varlen_func: f"q k v {offsets} {tail} block_table",
        flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {tail}",
        flash_attn.flash_attn_varlen_kvpacked_func: f"q kv {offsets} {tail}",
        flash_attn_3.flash_attn_func: f"q k v {tail_3}",
        flash_attn_3.flash_attn_varlen_func: f"q k v {offsets} seqused_q seqused_k {tail_3}",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("packing", ["none", "kv", "qkv"])
@pytest.mark.parametrize("varlen", [False, True])
def test_six_functions(backend, packing, varlen):
    slopes, offsets = torch.tensor([0.1, 0.02], device=backend.device), integers(backend, [0, 30, 30, 90])
    function = getattr(flash_attn, f"flash_attn_{'varlen_' * varlen}{f'{packing}packed_' * (packing != 'none')}func")
    bounds = ((offsets, 60) if packing == "qkv" else (offsets, offsets, 60, 60)) if varlen else ()

    def ours(q, k, v):
        inputs = {"none": (q, k, v), "kv": (q, torch.stack([k, v], -3)), "qkv": (torch.stack([q, k, v], -3),)}[packing]
        return function(*inputs, *bounds, 0.0, 0.3, False, (20, -7), 5.0, slopes)

    options = {"scale": 0.3, "window": (20, None), "softcap": 5.0, "alibi": slopes}
    inputs = tensors(backend, *[(90, 2, 32) if varlen else (2, 90, 2, 32)] * 3)
    assert_as_exact(ours, partial(plain, **options, **{"cu_seqlens": offsets} if varlen else {}), inputs)


def test_the_lse_of_a_row_with_no_key(backend):
    q, k = (t.requires_grad_() for t in tensors(backend, (1, 5, 2, 32), (1, 3, 2, 32)))
    _, lse, weights = flash_attn.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    lse_3 = flash_attn_3.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)[1]
    assert lse[..., :2].isposinf().all() and lse_3[..., :2].isneginf().all()
    assert torch.equal(lse[..., 2:], lse_3[..., 2:])
    assert not (lse.requires_grad or lse_3.requires_grad or weights.numel())


@pytest.mark.parametrize("varlen", [False, True])
def test_s_dmask_shows_the_weights_that_were_used(backend, varlen):
    q, k, v = tensors(backend, (2, 50, 2, 32), (2, 150, 1, 32), (2, 150, 1, 32))
    if varlen:
        offsets = integers(backend, [0, 50, 100]), integers(backend, [0, 150, 300]), 50, 150
        call = partial(flash_attn.flash_attn_varlen_func, *(t.flatten(0, 1) for t in (q, k, v)), *offsets)
    else:
        call = partial(flash_attn.flash_attn_func, q, k, v)
    out, _, signed = call(0.25, return_attn_probs=True)
    assert signed.shape == (2, 2, 128, 256)
    signed = signed[:, :, :50, :150].float()
    assert (signed.abs().amax(-1) == 1).all() and abs((signed < 0).float().mean() - 0.25) < 0.02
    weights = signed.clamp(min=0) / signed.abs().sum(-1, keepdim=True) / 0.75
    expected = torch.einsum("bhqk,bkd->bqhd", weights, v[:, :, 0].float())
    torch.testing.assert_close(out.view(q.shape).float(), expected, atol=1e-5 if q.itemsize == 4 else 2e-2, rtol=0)


def test_padding_helpers():
    x, mask = torch.arange(16.0).view(2, 4, 2).requires_grad_(), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask, torch.tensor([[0, 0, 1, 0], [0] * 4]))
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([0, 1, 2, 5, 6, 7], [0, 3, 6], 3, [2, 3])
    assert offsets.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * torch.autograd.grad(padded.sum(), x)[0]) and padded[1, 1:].equal(x[1, 1:])
    found = bert_padding.unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (found[1].tolist(), found[2].tolist(), found[3]) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotary_embedding_is_a_complex_product(interleaved):
    x, angles, starts = torch.randn(2, 5, 3, 8), torch.rand(9, 3), torch.tensor([0, 4])
    found = apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, seqlen_offsets=starts)

    def as_complex(t):
        return torch.complex(t[..., 0:6:2], t[..., 1:6:2]) if interleaved else torch.complex(t[..., :3], t[..., 3:6])

    turns = (1j * torch.stack([angles[:5], angles[4:]])).exp()[:, :, None]
    torch.testing.assert_close((as_complex(found), found[..., 6:]), (as_complex(x) * turns, x[..., 6:]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["plain", "picked", "paged", "packed"])
def test_with_kvcache(backend, kind, causal):
    q, k, v, keys, values = tensors(backend, (2, 3, 4, 64), (2, 3, 2, 64), (2, 3, 2, 64), *[(2, 32, 2, 64)] * 2)
    (angles,), lengths, leftpad = tensors(backend, (32, 16)), integers(backend, [29, 7]), integers(backend, [2, 0])
    turn = partial(apply_rotary_emb, cos=angles.cos(), sin=angles.sin(), interleaved=True, seqlen_offsets=lengths)
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "cache_leftpad": leftpad, "causal": causal}
    stored = {"picked": lambda t: t.flip(0), "paged": lambda t: t.view(4, 16, 2, 64).flip(0)}.get(kind, torch.clone)
    caches = stored(keys), stored(values)
    if kind == "packed":
        offsets = integers(backend, [0, 3, 6])
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "cache_seqlens": lengths}
        new = (t.flatten(0, 1) for t in (k, v))
        out = flash_attn_3.flash_attn_with_kvcache(q.flatten(0, 1), *caches, *new, **options).view(q.shape)
    else:
        options["cache_batch_idx"] = integers(backend, [1, 0]) if kind == "picked" else None
        options["block_table"] = integers(backend, [[3, 2], [1, 0]]) if kind == "paged" else None
        out = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, **options)

    for sequence, start in enumerate((29, 7)):
        keys[sequence, start : start + 3], values[sequence, start : start + 3] = turn(k)[sequence], v[sequence]
    torch.testing.assert_close(caches, (stored(keys), stored(values)))
    inputs = turn(q) if causal else turn(q.view(2, 1, 12, 64)).view(q.shape), keys, values
    expect = partial(plain, causal=causal, kv_lengths=lengths + 3, key_range=(leftpad[:, None], lengths[:, None] + 3))
    assert_within_bound("out", out, expect(*inputs), expect(*(t.double() for t in inputs)))


def test_packed_queries_read_pages_and_fail_only_in_the_backward_pass(backend):
    q, pool = tensors(backend, (5, 2, 20), (4, 16, 1, 20))
    table, offsets = integers(backend, [[2, 0], [3, 1]]), (integers(backend, [0, 2, 5]), integers(backend, [0, 20, 29]))
    out = flash_attn.flash_attn_varlen_func(q.requires_grad_(), pool, pool, *offsets, 3, 20, block_table=table)
    keys = torch.cat([pool[2], pool[0, :4], pool[3, :9]])
    expect = partial(plain, cu_seqlens=offsets[0], cu_seqlens_k=offsets[1])
    assert_within_bound("out", out, expect(q, keys, keys), expect(q.double(), keys.double(), keys.double()))
    with pytest.raises(NotImplementedError, match="block_table"):
        out.sum().backward()


def test_chunks_count_from_the_aligned_position(backend):
    position, key = torch.arange(20, 70, device=backend.device)[:, None], torch.arange(70, device=backend.device)
    ours = partial(flash_attn_3.flash_attn_func, attention_chunk=16)
    inputs = tensors(backend, (2, 50, 2, 32), (2, 70, 2, 32), (2, 70, 2, 32))
    assert_as_exact(ours, partial(plain, mask=position // 16 == key // 16), inputs)


@pytest.mark.parametrize("kind", ["wide values", "qv", "qv of one latent cache"])
def test_values_of_512(backend, kind):
    def ours(q, qv, latent):
        k, v = latent[..., 512:], latent[..., :512]
        return flash_attn_3.flash_attn_func(q, k.clone() if kind == "qv" else k, v, qv=qv if "qv" in kind else None)

    def theirs(q, qv, latent):
        queries, keys = (torch.cat([qv, q], -1), latent) if "qv" in kind else (q, latent[..., 512:])
        return plain(queries, keys, latent[..., :512])

    assert_as_exact(ours, theirs, tensors(backend, (2, 3, 4, 64), (2, 3, 4, 512), (2, 70, 1, 576)), backward=False)


@pytest.mark.parametrize("varlen", [False, True])
def test_descales(backend, varlen):
    inputs = normal(backend, torch.float8_e4m3fn, (2, 70, 4, 64), (2, 70, 2, 64), (2, 70, 2, 64))
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), torch.rand(3, 2, 2).to(backend.device), strict=True))
    if varlen:
        packed, offsets = (t.flatten(0, 1).requires_grad_() for t in inputs), integers(backend, [0, 70, 140])
        out = flash_attn_3.flash_attn_varlen_func(*packed, offsets, offsets, 70, 70, **descales).unflatten(0, (2, 70))
    else:
        out = flash_attn_3.flash_attn_func(*(t.requires_grad_() for t in inputs), **descales)
    pairs = zip(inputs, descales.values(), strict=True)
    exact = plain(*(t.double() * d.repeat_interleave(t.shape[2] // 2, 1)[:, None, :, None] for t, d in pairs))
    assert out.dtype == torch.bfloat16
    assert (out - exact).norm() < 2**-4 * exact.norm()  # a rounding step of the weights in 8 bits
    with pytest.raises(NotImplementedError, match="8 bits"):
        out.sum().backward()


def test_combine_more_parts_than_one_merge_takes(backend):
    outs, lses = normal(backend, torch.float32, (260, 2, 3, 4, 8), (260, 2, 3, 4))
    out, lse = flash_attn_3.flash_attn_combine(outs, lses)
    torch.testing.assert_close((out, lse), ((lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)))


def test_combine_refuses_a_result_of_integers():
    outs, lses = torch.randn(2, 1, 3, 4, 8), torch.randn(2, 1, 3, 4)
    for name, value in (("out", outs[0].int()), ("out_dtype", torch.int32)):
        with pytest.raises(TypeError, match=f"{name} has type torch.int32"):
            flash_attn_3.flash_attn_combine(outs, lses, **{name: value})


def test_a_cache_with_more_sequences_than_the_queries():
    (q, k, v), caches = torch.randn(3, 2, 3, 2, 16), torch.zeros(2, 4, 8, 2, 16)
    out = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    torch.testing.assert_close(out, flash_attn.flash_attn_func(q, k, v))
    assert not caches[:, 2:].any()


def test_refusals_name_the_argument():
    q, lengths = torch.randn(2, 3, 2, 16), torch.tensor([1, 1])
    for name, call in {
        "qkv": partial(flash_attn.flash_attn_qkvpacked_func, torch.randn(2, 3, 4, 2, 16)),
        "window_size": partial(flash_attn.flash_attn_func, q, q, q, window_size=(1,)),
        "cache_seqlens": partial(flash_attn.flash_attn_with_kvcache, q, q, q, q, q),
        "rotary_cos": partial(flash_attn.flash_attn_with_kvcache, q, q, q, rotary_cos=q, cache_seqlens=lengths),
        "^k holds 1": partial(flash_attn.flash_attn_with_kvcache, q, q, q, q[:1], q[:1], cache_seqlens=0),
        "cache_batch_idx": partial(flash_attn.flash_attn_with_kvcache, q, q, q, cache_batch_idx=lengths[:1]),
        "k_descale": partial(flash_attn_3.flash_attn_func, q, q, q, k_descale=torch.ones(2, 2)),
        "^q has type torch.int8": partial(flash_attn_3.flash_attn_func, *[q.to(torch.int8)] * 3),
        "^k_cache holds 1": partial(flash_attn_3.flash_attn_with_kvcache, q, q[:1], q[:1]),
        "num_heads_q": partial(flash_attn_3.flash_attn_qkvpacked_func, q),
    }.items():
        with pytest.raises((TypeError, ValueError), match=name):
            call()


def test_the_original_names_lead_here_only_when_asked():
    program = """
import importlib.metadata, importlib.util, sys, exattn.flash_attn, exattn.flash_attn_3
assert "flash_attn" not in sys.modules
exattn.replace_flash_attn()
from flash_attn.bert_padding import unpad_input
import flash_attn.layers.rotary, flash_attn_interface
assert flash_attn is exattn.flash_attn and flash_attn_interface.flash_attn_func is exattn.flash_attn_3.flash_attn_func
assert importlib.util.find_spec("flash_attn") and importlib.metadata.version("flash_attn") == flash_attn.__version__
assert "flash-attn-3" in importlib.metadata.packages_distributions()["flash_attn_interface"]
sys.modules["flash_attn"] = sys
try:
    exattn.replace_flash_attn()
except RuntimeError as error:
    print(error)
"""
    assert "imported already" in subprocess.check_output([sys.executable, "-c", program], text=True, timeout=200)


@pytest.mark.parametrize("interface", [flash_attn, flash_attn_3], ids=["2", "3"])
def test_both_sides_of_a_window_and_the_cap_take_effect(backend, interface):
    inputs = tensors(backend, (2, 70, 4, 32), *[(2, 90, 2, 32)] * 2)
    offsets = integers(backend, [0, 70, 140]), integers(backend, [0, 90, 180]), 70, 90

    def varlen(*inputs, **options):
        packed = (t.flatten(0, 1) for t in inputs)
        return interface.flash_attn_varlen_func(*packed, *offsets, **options).unflatten(0, (2, 70))

    for function in (interface.flash_attn_func, varlen, interface.flash_attn_with_kvcache):
        ours = partial(function, window_size=(16, 5), softcap=2.0)
        assert_as_exact(ours, partial(plain, window=(16, 5), softcap=2.0), inputs, backward=False)


@pytest.mark.parametrize("interface", [flash_attn, flash_attn_3], ids=["2", "3"])
def test_the_originals_default_does_not_give_up_the_same_bits(monkeypatch, interface):
    seen, attend = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda handle, *rest: (seen.append(rest[0]), attend(handle, *rest)))
    q, offsets = torch.randn(1, 9, 2, 16, requires_grad=True), torch.tensor([0, 9])
    interface.flash_attn_func(q, q, q, deterministic=False).sum().backward()
    interface.flash_attn_varlen_func(*[q[0]] * 3, offsets, offsets, 9, 9, deterministic=False).sum().backward()
    assert [bool(p.get("nondeterministic")) for p in seen if "d_out" in p] == [False] * 2


def test_successive_calls_drop_different_weights(backend):
    (q,) = tensors(backend, (1, 64, 2, 32))
    call = partial(flash_attn.flash_attn_func, q, q, q, 0.5, return_attn_probs=True)
    first, second = (call()[2][..., :64, :64] < 0 for _ in range(2))
    assert 0.45 < (first != second).float().mean() < 0.55


TABLE = torch.tensor([[0], [1]])


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        *(("cache_leftpad", torch.tensor(x), {}) for x in ([1, 2, 3], [1], [-4, 0], [0, 99], [0.0, 1.0])),
        *(("cache_batch_idx", torch.tensor(x), {"block_table": TABLE}) for x in ([-1, 0], [0, 2])),
        ("cache_batch_idx", torch.tensor([-1, 0]), {}),
        *(("block_table", x, {}) for x in (TABLE[:, 0], TABLE[:1], [[0], [1]])),
        *(("cache_seqlens", x, {}) for x in (3.5, [3, 4], -1, torch.tensor([-1, 3]), torch.tensor([3.0, 3.0]))),
        *(
            ("window_size", x, {})
            for x in (None, 3, (None, 0), (2.7, 0), torch.ones(2), torch.ones(2).int().to("meta"))
        ),
        ("softcap", None, {}),
    ],
)
def test_bad_arguments_are_named_before_the_cache_is_written(name, value, others, appends):
    q, cache = torch.ones(2, 3, 2, 16), torch.zeros(2, 8, 2, 16)
    with pytest.raises((TypeError, ValueError), match=name):
        flash_attn.flash_attn_with_kvcache(
            q, cache, cache, *[q, q] * appends, **{"cache_seqlens": 4, name: value}, **others
        )
    assert not cache.any()


def test_what_would_mean_something_else_to_exattn_is_refused():
    q, offsets = torch.randn(2, 3, 2, 16), torch.tensor([0, 3])
    for name, call in {
        "softcap": partial(flash_attn.flash_attn_func, q, q, q, softcap=float("nan")),
        "cu_seqlens_k": partial(flash_attn.flash_attn_varlen_func, *[q[0]] * 3, offsets, None, 3, 3),
        "cu_seqlens_q": partial(flash_attn.flash_attn_varlen_func, q, q, q, None, None, 3, 3),
        "qv": partial(flash_attn_3.flash_attn_func, q[..., :8], q, q[..., :8], qv=q),
        "attention_chunk": partial(flash_attn_3.flash_attn_func, q, q, q, attention_chunk=2.5),
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"^{name}"):
            call()


@pytest.mark.parametrize("window", [[2, 0], torch.tensor([2, 0]), (torch.tensor(2), 0), np.array([2, 0])])
def test_a_window_may_be_any_pair_of_integers(window):
    call = partial(flash_attn.flash_attn_func, *torch.randn(3, 1, 6, 2, 16))
    assert torch.equal(call(window_size=window), call(window_size=(2, 0)))


def test_the_checks_compile():
    def step(q, cache, lengths, index, table):
        options = {"cache_seqlens": lengths, "cache_batch_idx": index, "cache_leftpad": index, "block_table": table}
        options |= {"window_size": (q.shape[1], 0), "softcap": 2.0, "softmax_scale": 1 / np.sqrt(16)}
        return flash_attn.flash_attn_with_kvcache(q, cache, cache, **options)

    inputs = torch.randn(2, 3, 2, 16), torch.randn(2, 8, 2, 16), torch.tensor([5, 8]), torch.tensor([1, 0]), TABLE
    assert torch.equal(torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs), step(*inputs))


@pytest.mark.parametrize("name", ["softcap", "softmax_scale", "dropout_p"])
def test_a_number_may_be_a_tensor_unless_it_requires_grad(name):
    q, offsets, learned = torch.randn(1, 9, 2, 16), torch.tensor([0, 9]), torch.tensor(0.25, requires_grad=True)
    calls = [
        partial(flash_attn.flash_attn_func, q, q, q),
        partial(flash_attn.flash_attn_varlen_func, *[q[0]] * 3, offsets, offsets, 9, 9),
    ]
    if name != "dropout_p":
        calls += [partial(f, q, q, q) for f in (flash_attn_3.flash_attn_func, flash_attn.flash_attn_with_kvcache)]
    for call in calls:
        with pytest.raises(NotImplementedError, match=f"^{name} requires grad"):
            call(**{name: learned})
        assert torch.equal(*(torch.manual_seed(0) and call(**{name: x}) for x in (learned.detach(), 0.25)))


def test_a_dropout_too_small_for_float32_drops_nothing(backend):
    (q,) = tensors(backend, (1, 512, 2, 16))
    assert torch.equal(flash_attn.flash_attn_func(q, q, q, 1e-30), flash_attn.flash_attn_func(q, q, q))


@pytest.mark.parametrize("interface", [flash_attn, flash_attn_3], ids=["2", "3"])
def test_autocast_lowers_float32_alone(backend, interface):
    (q,) = normal(backend, torch.float16, (1, 9, 2, 16))
    with torch.autocast(backend.device, torch.bfloat16):
        found = [interface.flash_attn_func(x, x, x) for x in (q, q.float())]
    expected = [interface.flash_attn_func(x, x, x) for x in (q, q.bfloat16())]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
