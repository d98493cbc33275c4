"""The registered operators: torch.compile, torch.export, autocast, torch.func, checkpointing and CUDA graphs.

A transformed call runs the same kernels as an eager one, so the results are compared for equality.
"""

import io
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import exattn
import exattn.torch_ops
from checking import integers, normal
from exattn._frameworks.pytorch import score

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def leaves(backend, *shapes):
    return [t.requires_grad_() for t in normal(backend, torch.bfloat16, *shapes)]


def qkv(backend, tokens=37, *leading):
    return leaves(backend, (*leading, 2, tokens, 4, 32), (*leading, 2, tokens, 2, 32), (*leading, 2, tokens, 2, 16))


def both_passes(function, inputs, *others):
    results = function(*inputs, *others)
    results = results if isinstance(results, tuple) else (results,)
    return results, torch.autograd.grad(results, inputs, [result.detach().cos() for result in results])


def in_two_parts(q, k, v):
    parts = [exattn.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(9), slice(9, None))]
    return exattn.merge([part[0] for part in parts], [part[1] for part in parts])


def test_opcheck(backend):
    q, k, v = qkv(backend)
    bias, sinks = leaves(backend, (4, 37, 37), (4,))
    ops, lengths = torch.ops.exattn, integers(backend, [37, 20])
    options = {"causal": True, "window_left": 9, "kv_lengths": lengths, "offset": 0, "dropout": 0.1, "seed": -5}
    torch.library.opcheck(ops.attention, (q, k, v, bias, sinks), options)
    torch.library.opcheck(ops.attention, [t.detach().transpose(1, 2) for t in (q, k, v)], {"layout": 1})
    with torch.no_grad():
        out, lse = ops.attention(q, k, v, bias, sinks, **options)
    saved = [t.detach() for t in (out, lse, out, lse, q, k, v)]
    torch.library.opcheck(ops.attention_backward, (*saved, True, False, bias.detach(), sinks.detach()), options)
    outs, lses = ([t.clone().requires_grad_() for _ in range(2)] for t in (out, lse))
    new, cache, slots = saved[5][:, :1], torch.zeros_like(saved[5]), integers(backend, [[3], [40]])
    torch.library.opcheck(ops.append, (new, None, cache, None, slots, *[None] * 5, 0, False, False))
    torch.library.opcheck(ops.quantize, (new, new.to(torch.int8), new[..., :1].float(), 0, False))
    torch.library.opcheck(ops.merge, (outs, lses))
    torch.library.opcheck(ops.merge_backward, (out, None, out, lse, [out, out], [lse, lse]))


def test_opcheck_of_scores_and_tangents(backend):
    (q, k, v), (table,), ops = qkv(backend), leaves(backend, (1, 4, 37)), torch.ops.exattn
    table = table.detach().float().requires_grad_()
    sizes = {"batch": 2, "heads": 4, "queries": 37, "keys": 37, "cu_seqlens": None, "cu_seqlens_k": None}
    steps, tables = score.lower(lambda s, b, h, i, j: s + table[0, h, j], q, **sizes)
    tables = [x.detach().requires_grad_() for x in tables]
    torch.library.opcheck(ops.scored_attention, (q, k, v, True, steps, tables), {"causal": True})
    inputs = [t.detach() for t in (q, k, v)]
    out, lse = ops.attention(*inputs)
    saved = out, lse, out, lse, *inputs
    tables = [x.detach() for x in tables]
    torch.library.opcheck(ops.scored_attention_backward, (*saved, False, False, 1, steps, tables))
    torch.library.opcheck(ops.attention_tangent, (out, lse, q, k, v, inputs[0].flip(0), None, v, None))
    torch.library.opcheck(ops.attention_backward_tangent, (*saved, *inputs, None, out, lse, False))


class Scored(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(4, 200, device=device))

    def forward(self, q, k, v):
        def relative(s, batch, head, i, j):
            return s * (batch + 1) + self.table[head, i - j + 100]

        out, row_max = exattn.attention(q, k, v, causal=True, score=relative, return_max=True)
        return out * row_max.mT[..., None].to(out.dtype)


def through_storage(module, inputs):
    stored = io.BytesIO()
    torch.export.save(torch.export.export(module, tuple(inputs)), stored)
    return torch.export.load(stored).module()


@pytest.mark.parametrize("way", ["export", "vmap", "autocast", "checkpoint"])
def test_a_score_function_under_transforms(backend, way):
    module, inputs = Scored(backend.device), [x.detach().bfloat16().requires_grad_() for x in qkv(backend)]
    holder = through_storage(module, inputs) if way == "export" else module
    function = {
        "export": holder,
        "vmap": lambda *qkv: torch.vmap(module)(*(torch.stack([x.detach().flip(1), x]) for x in qkv))[1],
        "autocast": lambda *qkv: torch.autocast(backend.device, torch.bfloat16)(module.forward)(
            *(x.float() for x in qkv)
        ),
        "checkpoint": partial(checkpoint, module, use_reentrant=False),
    }[way]
    found, expected = function(*inputs), module(*inputs)
    assert torch.equal(found, expected)
    ours, theirs = (torch.autograd.grad(x.sum(), [*inputs, m.table]) for x, m in ((found, holder), (expected, module)))
    assert all(map(torch.equal, ours, theirs)) and ours[-1].any()


def test_a_score_function_on_meta_tensors_and_shapes():
    inputs = [torch.empty(2, 37, 4, 8, device="meta", requires_grad=True) for _ in "qkv"]
    module, table = Scored("meta"), torch.randn(4, 37)
    module(*inputs).sum().backward()
    assert module.table.grad.shape == module.table.shape
    for shape, options in (((2, 37, 4, 64), {}), ((37, 4, 64), {"cu_seqlens": (3,)})):
        explain = partial(exattn.explain, shape, shape, shape, device="h100", **options)
        assert explain().score_path is None
        assert explain(score=lambda s, b, h, i, j: s + table[h, j]).score_path == "fused"
        assert "interpreted" in str(explain(score=lambda s, b, h, i, j: s.sin()))


def test_mistakes_beside_a_score_function():
    q, identity = torch.randn(1, 5, 2, 8, requires_grad=True), lambda s, b, h, i, j: s
    for error, words, changes in (
        (TypeError, "score must be a function", {"score": q}),
        (ValueError, r"q has shape \(5, 2, 8\), but must have 4 axes", {"q": q[0]}),
        (TypeError, "k must be an array", {"k": None}),
        (TypeError, "cu_seqlens must be an array", {"q": q[0], "k": q[0], "cu_seqlens": [0, 5]}),
    ):
        with pytest.raises(error, match=words):
            exattn.attention(**{"q": q, "k": q, "v": q, "score": identity} | changes)
    out = exattn.attention(q, q, q, score=identity)
    with pytest.raises(NotImplementedError, match="score takes no is_grads_batched"):
        torch.autograd.grad(out, q, torch.stack([out, out]), is_grads_batched=True)


def test_one_compiled_graph_serves_every_length(backend):
    def layer(q, k, v, bias, sinks, lengths):
        options = {"window": (q.shape[1] // 2, None), "softcap": 20.0, "kv_lengths": lengths, "return_lse": True}
        return exattn.attention(q, k, v, causal=True, bias=bias, sinks=sinks, dropout=0.2, seed=2**64 - 3, **options)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (37, 150):
        inputs = qkv(backend, tokens) + leaves(backend, (tokens, tokens), (4,))
        lengths = integers(backend, [tokens, tokens])
        assert_equal(both_passes(compiled, inputs, lengths), both_passes(layer, inputs, lengths))
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", ["packed", "block mask", "merge", "sdpa"])
def test_compiles_without_a_break(backend, kind):
    offsets = integers(backend, [0, 10, 37])
    tiles = exattn.BlockMask.from_dense(torch.rand(37, 37, device=backend.device) < 0.5)
    function = {
        "packed": lambda q, k, v: exattn.attention(q[0], k[0], v[0], causal=True, cu_seqlens=offsets),
        "block mask": lambda q, k, v: exattn.attention(q, k, v, mask=tiles),
        "merge": in_two_parts,
        "sdpa": lambda *inputs: exattn.scaled_dot_product_attention(
            *(t.transpose(1, 2)[None] for t in inputs), is_causal=True, enable_gqa=True
        ),
    }[kind]
    compiled, inputs = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True), qkv(backend)
    assert_equal(both_passes(compiled, inputs), both_passes(function, inputs))


def test_a_compiled_call_writes_into_out(backend):
    inputs = [t.detach() for t in qkv(backend)]
    found, expected = torch.zeros(2, 2, 37, 4, 16, device=backend.device)
    torch.compile(exattn.attention, backend="aot_eager", fullgraph=True)(*inputs, out=found)
    assert_equal(found, exattn.attention(*inputs, out=expected))


def test_a_compiled_backward_pass_without_autograd(backend):
    inputs = [t.detach() for t in qkv(backend)]
    out, lse = exattn.attention(*inputs, return_lse=True)
    compiled = torch.compile(exattn.backward, backend="aot_eager", fullgraph=True)
    found, expected = (f(out, *inputs, out, lse, dk=inputs[1].float()) for f in (compiled, exattn.backward))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["bias", "sinks"])
def test_a_compiled_backward_pass_keeps_float32_gradients_of_16_bit_options(backend, name):
    inputs = [t.detach() for t in qkv(backend)]
    (option,) = normal(backend, torch.bfloat16, (37, 37) if name == "bias" else (4,))
    out, lse = exattn.attention(*inputs, return_lse=True, **{name: option})
    found, expected = torch.zeros(2, *option.shape, device=backend.device)
    compiled = torch.compile(exattn.backward, backend="aot_eager", fullgraph=True)
    for function, gradient in ((compiled, found), (exattn.backward, expected)):
        function(out, *inputs, out, lse, **{name: option, f"d_{name}": gradient})
    torch.testing.assert_close(found, expected)


def test_a_compiled_step_of_decoding(backend):
    def step(q, k, k_cache, v_cache, slots, lengths):
        exattn.append(k, k, k_cache, v_cache, slots, k_scale=0.5, v_scale=0.5)
        q, q_scale = exattn.quantize(q, torch.float8_e4m3fn)
        return exattn.attention(q, k_cache, v_cache, kv_lengths=lengths, q_scale=q_scale, k_scale=0.5, v_scale=0.5)

    q, k = normal(backend, torch.bfloat16, (2, 1, 4, 64), (2, 1, 2, 64))
    (cache,), results = normal(backend, torch.float8_e4m3fn, (2, 16, 2, 64)), []
    for function in (torch.compile(step, backend="aot_eager", fullgraph=True), step):
        caches = cache.clone(), cache.clone()
        out = function(q, k, *caches, integers(backend, [[3], [25]]), integers(backend, [4, 10]))
        results.append([out, *(t.float() for t in caches)])
    assert_equal(*results)
    assert not torch.equal(results[0][1], cache.float())


def test_compiled_dropout_draws_anew_and_both_passes_agree(backend):
    q, v = normal(backend, torch.bfloat16, (1, 32, 1, 32))[0], torch.eye(32).view(1, 32, 1, 32)
    v = v.to(q).requires_grad_()
    compiled = torch.compile(lambda v: exattn.attention(q * 0, q, v, dropout=0.5), backend="aot_eager", fullgraph=True)
    first, second = compiled(v), compiled(v)
    assert not torch.equal(first, second)
    assert_equal(torch.autograd.grad(first, v, v.detach())[0], first.transpose(1, 3))


def test_the_first_call_of_a_process_can_be_a_compiled_one():
    program = """
import exattn, torch
torch._dynamo.config.error_on_recompile = True
q = torch.ones(1, 4, 2, 8)
compiled = torch.compile(lambda q: exattn.attention(q, q, q), backend="eager", fullgraph=True)
assert torch.equal(compiled(q), q) and torch.equal(compiled(q), q)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_runs_at_another_length(backend, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return exattn.attention(q, k, v, causal=True, window=(20, None))

    shapes = [{1: torch.export.Dim("tokens")}] * 3
    program, file = torch.export.export(Layer(), (*qkv(backend),), dynamic_shapes=shapes, strict=strict), io.BytesIO()
    assert torch.ops.exattn.attention.default in [node.target for node in program.graph.nodes]
    torch.export.save(program, file)
    file.seek(0)
    inputs = qkv(backend, 200)
    assert_equal(both_passes(torch.export.load(file).module(), inputs), both_passes(Layer(), inputs))


@pytest.mark.parametrize("way", ["eager", "compiled", "operator"])
def test_autocast_lowers_q_k_and_v_alone(backend, way):
    inputs = [t.detach().float().requires_grad_() for t in qkv(backend)]
    sinks, slopes = normal(backend, torch.float32, (4,), (4,))
    function = {
        "eager": partial(exattn.attention, return_lse=True),
        "compiled": torch.compile(partial(exattn.attention, return_lse=True), backend="aot_eager", fullgraph=True),
        "operator": torch.ops.exattn.attention,
    }[way]

    def automatic(*inputs):
        with torch.autocast(backend.device, torch.float16):
            return function(*inputs, sinks=sinks, alibi=slopes)

    def by_hand(*inputs):
        return exattn.attention(*(t.half() for t in inputs), sinks=sinks, alibi=slopes, return_lse=True)

    assert_equal(both_passes(automatic, inputs), both_passes(by_hand, inputs))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "exattn":
            self.names.append(operator.name().removeprefix("exattn::"))
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("name", "shape", "axis", "calls"),
    [
        ("alibi", (4,), None, 1),
        ("alibi", (3, 4), 0, 1),
        ("bias", (37, 37), None, 1),
        ("bias", (2, 1, 37, 3, 37), 3, 1),
        ("bias", (3, 37, 37), 0, 3),
        ("sinks", (3, 4), 0, 3),
    ],
)
def test_vmap_makes_one_call_unless_that_would_copy_a_bias(backend, name, shape, axis, calls):
    def layer(q, k, v, option):
        return exattn.attention(q, k, v, causal=True, return_lse=True, **{name: option})

    (q, _, v), k, (option,) = qkv(backend, 37, 3), qkv(backend)[1], normal(backend, torch.float32, shape)
    with Calls() as seen:
        found = torch.vmap(layer, (0, None, 2, axis))(q, k, v.movedim(0, 2), option)
    each = [layer(q[i], k, v[i], option if axis is None else option.select(axis, i)) for i in range(3)]
    torch.testing.assert_close(found, tuple(map(torch.stack, zip(*each, strict=True))))
    assert seen.names == ["attention"] * calls


@pytest.mark.parametrize("kind", ["plain", "sinks", "merge"])
def test_gradients_of_each_sample(backend, kind):
    def loss(q, k, v, sinks):
        if kind == "merge":
            return in_two_parts(q, k, v)[0].sum() + sinks.sum()
        out, lse = exattn.attention(q, k, v, causal=True, sinks=sinks if kind == "sinks" else None, return_lse=True)
        return out.sum() + lse.sum() + sinks.sum()

    inputs, (sinks,) = qkv(backend, 37, 3), leaves(backend, (4,))
    found = torch.vmap(torch.func.grad(loss, (0, 1, 2, 3)), (0, 0, 0, None))(*inputs, sinks)
    for index in range(3):
        sample = [t[index] for t in inputs] + [sinks]
        torch.testing.assert_close([t[index] for t in found], torch.autograd.grad(loss(*sample), sample))


def test_every_transform_keeps_the_rest_of_a_16_bit_output(backend):
    q, k, v = normal(backend, torch.bfloat16, *[(3, 1, 40, 2, 20)] * 3)

    def loss(q, k, v):
        out, lse = exattn.attention(q, k, v + 48, causal=True, return_lse=True)
        return out.float().square().sum() + lse.sum(), lse

    def each(function):
        leaves = q.clone().requires_grad_()
        return torch.autograd.grad(sum(function(*x)[0] for x in zip(leaves, k, v, strict=True)), leaves)[0]

    expected, gradient = each(loss), torch.func.grad(loss, has_aux=True)
    assert_equal(torch.vmap(gradient)(q, k, v)[0], expected)
    assert_equal(each(torch.compile(loss, backend="aot_eager", fullgraph=True)), expected)
    # An outer level differentiates an LSE that an inner one has made.
    assert_equal(each(lambda *x: [gradient(*x)[1].sum()]), each(lambda *x: [loss(*x)[1].sum()]))


def test_a_compiled_transform(backend):
    per_sample = torch.vmap(torch.func.grad(lambda *inputs: exattn.attention(*inputs, causal=True).sum()))
    inputs = [t.detach() for t in qkv(backend, 37, 3)]
    assert_equal(torch.compile(per_sample, backend="aot_eager", fullgraph=True)(*inputs), per_sample(*inputs))


def test_autograd_through_a_transform_reaches_what_it_closes_over():
    q, k = torch.randn(2, 1, 5, 1, 4).requires_grad_().unbind()
    _, value = torch.func.grad_and_value(lambda v: exattn.attention(q, k, v).square().sum())(k.detach())
    expected = exattn.attention(q, k, k.detach()).square().sum()
    assert_equal(*(torch.autograd.grad(loss, (q, k)) for loss in (value, expected)))


def test_dropout_obeys_the_randomness_of_vmap(backend):
    q, k, v = qkv(backend)
    for randomness, same in (("same", True), ("different", False)):
        mapped = torch.vmap(lambda q: exattn.attention(q, k, v, dropout=0.5), randomness=randomness)
        assert torch.equal(*mapped(torch.stack([q, q]))) == same


def test_vmap_refuses_an_empty_axis():
    q = torch.ones(0, 1, 4, 2, 8)
    with pytest.raises(NotImplementedError, match="size 0"):
        torch.vmap(exattn.attention)(q, q, q)


def test_jacrev_agrees_with_autograd():
    q = torch.randn(1, 3, 1, 4)
    function = partial(exattn.attention, k=q + 1, v=q * 2)
    torch.testing.assert_close(torch.func.jacrev(function)(q), torch.autograd.functional.jacobian(function, q))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(backend, reentrant):
    layer, gradients = partial(exattn.attention, causal=True, dropout=0.3), []
    for function in (layer, partial(checkpoint, layer, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs = qkv(backend)
        function(*inputs).square().sum().backward()
        gradients.append([t.grad for t in inputs])
    assert_equal(*gradients)


def test_selective_checkpointing_can_keep_the_output(backend):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.exattn.attention.default])
    inputs = qkv(backend)
    with Calls() as seen:
        found = both_passes(partial(checkpoint, exattn.attention, use_reentrant=False, context_fn=contexts), inputs)
    assert seen.names == ["attention", "attention_backward"]
    assert_equal(found, both_passes(exattn.attention, inputs))


def test_a_plain_eager_call_skips_the_dispatcher(backend):
    inputs = qkv(backend)
    with torch.autograd.profiler.profile() as profile:
        both_passes(exattn.attention, inputs)
    names = {event.name for event in profile.function_events}
    assert "ExattnBackward" in names
    assert not [name for name in names if name.startswith("exattn::")]


@pytest.mark.only_on("cuda")
def test_compiled_into_cuda_graphs(backend):
    def layer(q, k, v):
        return exattn.attention(q, k, v, causal=True)

    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    torch._dynamo.utils.counters.clear()
    for _ in range(4):  # it warms up, records, and then replays
        torch.compiler.cudagraph_mark_step_begin()
        inputs = qkv(backend)
        assert_equal(both_passes(compiled, inputs), both_passes(layer, inputs))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_transformed_call_refuses_out_of_another_type():
    q = torch.ones(2, 1, 4, 2, 8)
    with pytest.raises(TypeError, match=r"^out has type"):
        torch.vmap(lambda q, out: exattn.attention(q, q, q, out=out))(q, q.int())


@pytest.mark.parametrize(
    ("exception", "message", "options"),
    [
        (TypeError, "^dq has type", {"dq": torch.zeros(1, 4, 2, 8, dtype=torch.int32)}),
        (TypeError, "^dk has type", {"dk": torch.zeros(1, 4, 2, 8, dtype=torch.float16)}),
        (TypeError, "^d_sinks has type", {"sinks": torch.zeros(2), "d_sinks": torch.zeros(2, dtype=torch.float64)}),
        (ValueError, "^dv ", {"dv": torch.zeros(1, 4, 2, 8, device="meta")}),
        (ValueError, "^d_bias is given without bias", {"d_bias": torch.zeros(4, 4)}),
    ],
)
def test_a_traced_backward_pass_refuses_what_an_eager_one_does(exception, message, options):
    q = torch.ones(1, 4, 2, 8)
    out, lse = exattn.attention(q, q, q, return_lse=True)
    for mode in (nullcontext(), FlopCounterMode(display=False)):
        with mode, pytest.raises(exception, match=message):
            exattn.backward(out, q, q, q, out, lse, **options)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("name", ["scale", "softcap", "offset", "window", "k_scale"])
def test_numpy_scalars_compile(name, fullgraph):
    q = torch.randn(1, 6, 2, 16)
    k = (q * 9).to(torch.int8) if name == "k_scale" else q
    compiled = torch.compile(exattn.attention, backend="aot_eager", fullgraph=fullgraph)
    for number in np.arange(1, 3):
        value = {"offset": number, "window": (number, 0)}.get(name, 1 / np.sqrt(number))
        options = {"causal": True, name: value} | ({"v_scale": 1} if name == "k_scale" else {})
        assert_equal(compiled(q, k, k, **options), exattn.attention(q, k, k, **options))


def test_a_block_of_scales_may_be_a_numpy_integer():
    x = torch.randn(1, 6, 2, 16)
    for quantize in (exattn.quantize, torch.compile(exattn.quantize, backend="aot_eager")):
        results = quantize(x, torch.int8, per=np.int64(4))
        for result, expected in zip(results, exattn.quantize(x, torch.int8, per=4), strict=True):
            assert_equal(result, expected)
