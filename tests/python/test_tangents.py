"""Tangents and second derivatives by every way that PyTorch has. Each is the true one or is refused, never zero."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import exattn
import reference
from adapters import assert_within_bound, count_calls
from checking import integers, normal
from exattn.flash_attn import flash_attn_func, flash_attn_varlen_func
from exattn.flash_attn_3 import flash_attn_func as flash_attn_3_func

pytestmark = [
    pytest.mark.unguarded,
    pytest.mark.one_per_device,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

SHAPE = (2, 3, 2, 4)
ours = partial(exattn.attention, return_lse=True)


def layer(attention, x):
    """Each input and both results count, and none linearly."""
    out, lse = attention(x, x[:, :, :1].flip(1).sin(), x[:, :, 1:].cos(), bias=x[0, :, 0, :3] / 2, causal=True)
    return out.tanh() + lse.mT[..., None].to(x.dtype).sin()


def loss_of(function):
    return lambda x: function(x).square().sum()


def exported(function, x):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Module(), (x.clone(),)).module()


def with_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent


def with_jvp(function, x):
    return jvp(function, (x,), (x.flip(0),))[1]


def gradient(loss, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(x), x)[0]


def penalty(function, x):
    return torch.autograd.grad(loss_of(function)(x), x, create_graph=True)[0].square().sum()


def within_the_level(function, x):
    x = x.detach().requires_grad_()
    with forward_ad.dual_level():
        forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent.square().sum().backward()
    return x.grad


DERIVATIVES = {
    "duals": with_duals,
    "jvp": with_jvp,
    "jvp without grad": lambda f, x: torch.no_grad()(with_jvp)(f, x.clone().requires_grad_()),
    "jvp by two backward passes": lambda f, x: functional.jvp(f, x, x.flip(0))[1],
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "jacobian": lambda f, x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    "vmap of jvp": lambda f, x: vmap(partial(with_jvp, f))(torch.stack([x, -x])),
    "jvp of vmap": lambda f, x: with_jvp(vmap(f), torch.stack([x, -x])),
    "loss on duals": lambda f, x: gradient(loss_of(partial(with_duals, f)), x),
    "loss within the level": within_the_level,
    "loss on jvp": lambda f, x: gradient(loss_of(partial(with_jvp, f)), x),
    "grad of jvp": lambda f, x: grad(loss_of(partial(with_jvp, f)))(x),
    "jvp of grad": lambda f, x: with_jvp(grad(loss_of(f)), x),
    "grad of grad": lambda f, x: grad(loss_of(grad(loss_of(f))))(x),
    "penalty": lambda f, x: gradient(partial(penalty, f), x),
    "penalty of two layers": lambda f, x: gradient(partial(penalty, lambda x: f(f(x))), x),
    "penalty with checkpointing": lambda f, x: gradient(
        partial(penalty, partial(checkpoint, f, use_reentrant=False)), x
    ),
    "hessian": lambda f, x: hessian(loss_of(f))(x),
    "jacrev of jacrev": lambda f, x: jacrev(jacrev(loss_of(f)))(x),
    "jacrev of jacfwd": lambda f, x: jacrev(jacfwd(loss_of(f)))(x),
    "vectorized hessian": lambda f, x: functional.hessian(loss_of(f), x, vectorize=True),
    "vhp": lambda f, x: functional.vhp(loss_of(f), x, x.flip(0))[1],
    "hvp": lambda f, x: functional.hvp(loss_of(lambda x: f(f(x))), x, x.flip(0))[1],
}


def assert_true_derivative(found, differentiate, x):
    exact = differentiate(partial(layer, reference.attention), x.double())
    # A bound of a few roundings, which any missing term would break. test_derivatives.py holds the kernels to theirs.
    share = 1e-4 if x.dtype == torch.float32 else 0.02
    assert (found.double() - exact).norm() <= share * exact.norm()


@pytest.mark.parametrize("dtype_name", ["float32", "float16"])  # 16 bits keep the output's rest
@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_derivative_is_the_true_one(backend, name, dtype_name):
    (x,) = normal(backend, getattr(torch, dtype_name), SHAPE)
    x = x / 2
    # Under forward_ad, PyTorch's softmax cannot be trained through its tangent.
    alike = "loss on jvp" if name in ("loss on duals", "loss within the level") else name
    assert_true_derivative(DERIVATIVES[name](partial(layer, ours), x), DERIVATIVES[alike], x)


def test_mapped_tangents_of_one_sequence_can_be_trained(backend):
    """Only with one sequence could the tangents of a bias be joined into a batch, while the bias is shared."""

    def differentiate(f, x):
        return grad(loss_of(lambda x: vmap(lambda t: jvp(f, (x,), (t,))[1])(torch.stack([x, x.cos()]))))(x)

    x = normal(backend, torch.float32, SHAPE)[0][:1]
    assert_true_derivative(differentiate(partial(layer, ours), x), differentiate, x)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


WAYS = {
    "eager": lambda differentiate, f, x: differentiate(f, x),
    "exported": lambda differentiate, f, x: differentiate(exported(f, x), x),
    "of compiled": lambda differentiate, f, x: differentiate(torch.compile(f, backend="aot_eager"), x),
    "compiled": lambda differentiate, f, x: compiled(lambda x: differentiate(f, x))(x),
    "captured": lambda differentiate, f, x: compiled(lambda x: differentiate(f, x), "eager")(x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("differentiate", [with_duals, with_jvp])
def test_a_tangent_passes_through_graphs(backend, differentiate, way):
    (x,) = normal(backend, torch.float32, SHAPE)
    torch.compiler.reset()
    assert_true_derivative(WAYS[way](differentiate, partial(layer, ours), x), differentiate, x)


@pytest.mark.parametrize("name", ["jvp of grad", "grad of grad", "grad of jvp"])
def test_second_derivatives_compile(backend, name):
    (x,) = normal(backend, torch.float16, SHAPE)
    x = x / 2
    assert_true_derivative(WAYS["compiled"](DERIVATIVES[name], partial(layer, ours), x), DERIVATIVES[name], x)


def test_a_compiled_loss_on_a_tangent_can_be_trained(backend):
    (x,) = normal(backend, torch.float32, SHAPE)
    loss = compiled(lambda x: with_jvp(partial(layer, ours), x * 1).square().sum())
    assert_true_derivative(gradient(loss, x), DERIVATIVES["loss on jvp"], x)


@pytest.mark.only_on("cuda")
def test_a_second_derivative_can_be_captured(backend):
    x, later = normal(backend, torch.bfloat16, *[(2, 3, 2, 64)] * 2)
    derivative, graph = partial(DERIVATIVES["jvp of grad"], partial(layer, ours)), torch.cuda.CUDAGraph()
    expected = derivative(later)
    with torch.cuda.graph(graph):
        found = derivative(x)
    x.copy_(later)
    graph.replay()
    assert torch.equal(found, expected)


def test_autocast(backend):
    (x,) = normal(backend, torch.float32, SHAPE)
    x = x / 2
    with torch.autocast(backend.device, torch.float16):
        found = DERIVATIVES["jvp of grad"](partial(layer, ours), x)
    assert_true_derivative(found, DERIVATIVES["jvp of grad"], x.half())


def replaced(q, k, v):
    with exattn.replace_sdpa():
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


STAND_INS = {
    "sdpa": lambda *qkv: exattn.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2),
    "replace_sdpa": replaced,
    "flash_attn": flash_attn_func,
    "flash_attn_3": flash_attn_3_func,
    "varlen": lambda *qkv: flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in qkv), *[torch.tensor([0, 20, 40], device=qkv[0].device).int()] * 2, 20, 20
    ).unflatten(0, (2, 20)),
}


@pytest.mark.parametrize("name", ["jvp", "penalty"])
@pytest.mark.parametrize("stand_in", STAND_INS)
def test_the_stand_ins(backend, stand_in, name):
    def run(attention, x):
        return DERIVATIVES[name](lambda x: attention(x, x.flip(1), x.cos()), x)

    (x,) = normal(backend, torch.bfloat16, (2, 20, 2, 32))
    plain, exact = (run(lambda *qkv: reference.attention(*qkv)[0], y) for y in (x, x.double()))
    assert_within_bound(name, run(STAND_INS[stand_in], x), plain, exact, 3)


def test_no_pass_is_run_twice(backend, monkeypatch):
    """The forward pass and its tangent; the backward pass, its tangent, and one more for the tangent of d_out."""
    (x,), calls = normal(backend, torch.bfloat16, SHAPE), count_calls(monkeypatch)
    DERIVATIVES["jvp of grad"](partial(layer, ours), x)
    assert calls == ["forward"] * 2 + ["backward"] * 3


def test_a_tangent_that_passes_by_is_kept(backend):
    x, y = normal(backend, torch.float32, SHAPE, SHAPE)
    for differentiate in (with_duals, with_jvp):
        assert torch.equal(differentiate(lambda x: exattn.attention(y, y, y, softcap=1.0) + x, x), x.flip(0))


def without_a_rule(backend):
    """Functions of one tensor, by the word that their refusal must hold."""
    y, slots = normal(backend, torch.float32, SHAPE)[0], integers(backend, [[0, 1, 2], [3, 4, 5]])
    out, lse = exattn.attention(y, y, y, return_lse=True)

    def cached(x):
        cache = torch.zeros_like(y)
        exattn.append(x, None, cache, None, slots)
        return cache + x

    return {
        "alibi": lambda x: exattn.attention(y, y, y, alibi=x[0, 0, :, 0]) + x,
        "sinks": lambda x: exattn.attention(y, y, y, sinks=x[0, 0, :, 0]) + x,
        "backward": lambda x: exattn.backward(x, y, y, y, out, lse)[0] + x,
        "merge": lambda x: exattn.merge([x, out], [lse, lse])[0] + x,
        "append": cached,
        "quantize": lambda x: exattn.quantize(x, torch.int8)[1] + x,
    }


@pytest.mark.parametrize("way", [way for way in WAYS if way != "captured"])
@pytest.mark.parametrize("differentiate", [with_duals, with_jvp])
def test_a_tangent_without_a_rule_is_refused(backend, differentiate, way):
    (x,) = normal(backend, torch.float32, SHAPE)
    for word, function in without_a_rule(backend).items():
        torch.compiler.reset()
        errors = (NotImplementedError, torch._dynamo.exc.TorchDynamoException)
        refusal = pytest.raises(errors, match=rf"{word} has .*forward.mode")
        with torch.enable_grad(), refusal:  # an exported program that raises leaves gradients off
            WAYS[way](differentiate, function, x)


@pytest.mark.parametrize("name", ["duals", "jvp", "penalty", "grad of grad", "jvp of grad"])
def test_options_that_the_passes_do_not_take_are_refused(backend, name):
    (x,) = normal(backend, torch.float32, SHAPE)
    for word, options in {
        "softcap": {"softcap": 2.0},
        "dropout": {"dropout": 0.5},
        "score": {"score": lambda s, b, h, i, j: s * 2},
        "key_indices": {"key_indices": integers(backend, [[[[0, 1]]] * 3])},
        "page_table": {"page_table": integers(backend, [[1], [0]]), "kv_lengths": integers(backend, [3, 2])},
        "8.bit": {"k": x.to(torch.float8_e4m3fn)},
    }.items():
        with pytest.raises(NotImplementedError, match=word):
            DERIVATIVES[name](lambda q, options=options: exattn.attention(q, **{"k": x, "v": x} | options), x)


def test_a_tangent_of_what_a_score_function_captures_is_refused(backend):
    (x,) = normal(backend, torch.float32, SHAPE)

    def attend(table):
        return exattn.attention(x, x, x, score=lambda s, b, h, i, j: s + table[h, j])

    for differentiate in (with_duals, with_jvp):
        with pytest.raises(NotImplementedError, match="score"):
            differentiate(attend, x[:, :, 0, 0].clone())


@pytest.mark.parametrize("name", ["scale", "softcap", "dropout"])
@pytest.mark.parametrize("differentiate", [with_duals, with_jvp])
def test_a_tangent_of_a_number_is_refused(backend, differentiate, name):
    (x,) = normal(backend, torch.float32, SHAPE)
    with pytest.raises(TypeError, match=f"{name} must be a number, not Tensor"):
        differentiate(lambda number: exattn.attention(x, x, x, **{name: number}), torch.tensor(0.25))


@pytest.mark.parametrize(
    ("word", "differentiate"),
    [
        ("third derivative", lambda f, x: grad(loss_of(grad(loss_of(grad(loss_of(f))))))(x)),
        ("third derivative", lambda f, x: gradient(loss_of(partial(DERIVATIVES["jvp of grad"], f)), x)),
        ("of a tangent|third derivative", lambda f, x: with_jvp(grad(loss_of(grad(loss_of(f)))), x)),
        ("forward-mode derivative of a tangent", lambda f, x: jacfwd(jacfwd(f))(x)),
    ],
)
def test_higher_derivatives_are_refused(backend, word, differentiate):
    with pytest.raises(NotImplementedError, match=word):
        differentiate(partial(layer, ours), *normal(backend, torch.float32, SHAPE))


def test_trained_sinks_are_refused_only_if_their_gradient_is_asked_for(backend):
    x, sinks = normal(backend, torch.float32, SHAPE, (2,))
    expected = DERIVATIVES["penalty"](lambda x: exattn.attention(x, x, x, sinks=sinks), x)
    function = lambda x: exattn.attention(x, x, x, sinks=sinks)  # noqa: E731
    sinks.requires_grad_()
    assert_close(DERIVATIVES["penalty"](function, x), expected)
    x.requires_grad_()
    (d_sinks,) = torch.autograd.grad(function(x).sum(), sinks, create_graph=True)
    for loss in (penalty(function, x), with_jvp(function, x).sum(), d_sinks.sum()):
        with pytest.raises(NotImplementedError, match="sinks"):
            loss.backward()
    with pytest.raises(NotImplementedError, match="sinks"):
        with_duals(lambda x: torch.autograd.grad(function(x).sum(), x)[0], x)


def test_merge_and_the_bare_backward_pass_have_no_second_derivative(backend):
    (x,) = normal(backend, torch.float32, SHAPE)
    out, lse = ours(x, x, x)
    with pytest.raises(NotImplementedError, match="merge has no second derivative"):
        DERIVATIVES["penalty"](lambda x: exattn.merge([x, out], [lse, lse])[0], x)
    with pytest.raises(NotImplementedError, match=r"backward has no .* second derivative"):
        gradient(lambda q: torch.ops.exattn.attention_backward(x, None, out, lse, q, x, x, False, False)[0].sum(), x)
