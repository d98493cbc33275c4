"""Forward mode and second derivatives of JAX arrays, against float64."""

import re
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import exattn
import reference
from adapters import assert_within_bound
from checking import normal
from test_jax import devices, to_jax, to_torch  # noqa: F401 (a fixture)

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec
pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device, pytest.mark.usefixtures("devices")]

# These programs are small, and would take far longer to optimize than to run.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def inner(left, right):
    """Passes over the LSE of a row with no key."""
    return sum((jnp.where(a == -jnp.inf, 0, a) * b).sum(dtype=jnp.float32) for a, b in zip(left, right, strict=True))


def random_mask():
    return (torch.rand(1, 1, 140, 200) < 0.7) & (torch.arange(140) != 5)[:, None]


# The type, the shapes of q, of k and v, and of a bias if any, and the options.
CASES = {
    "causal groups": (torch.bfloat16, (1, 300, 4, 64), (1, 330, 2, 64), None, lambda: {"causal": True}),
    "window": (torch.float16, (1, 270, 2, 128), (1, 270, 1, 128), None, lambda: {"window": (70, 9), "scale": 0.06}),
    "mask and bias": (torch.bfloat16, (2, 140, 2, 256), (2, 200, 2, 256), (2, 1, 200), lambda: {"mask": random_mask()}),
    "lengths, slopes and sinks": (
        *(torch.float32, (2, 70, 4, 37), (2, 150, 2, 37), (2, 4, 70, 150)),
        lambda: {"kv_lengths": torch.tensor([150, 61]), "alibi": torch.rand(4) / 8, "sinks": torch.randn(4)},
    ),
    "packed": (
        *(torch.bfloat16, (290, 4, 64), (290, 2, 64), (4, 290, 150)),
        lambda: {"cu_seqlens": torch.tensor([0, 150, 150, 151, 290]), "causal": True},
    ),
}


def by_definition(dtype, inputs, tangents, cotangents, options):
    """The tangents of the results, then those of the gradients."""
    leaves = [x.cpu().to(dtype).requires_grad_() for x in inputs]
    results = reference.attention(*leaves[:3], bias=leaves[3] if leaves[3:] else None, **options)
    incoming = [x.cpu().to(result.dtype).requires_grad_() for x, result in zip(cotangents, results, strict=True)]
    gradients = torch.autograd.grad(results, leaves, incoming, create_graph=True)
    return torch.autograd.grad(gradients, [*incoming, *leaves], [x.cpu().to(dtype) for x in tangents])


@pytest.mark.parametrize("name", CASES)
def test_each_way_to_both_tangents(backend, name):
    dtype, q_shape, k_shape, bias_shape, make_options = CASES[name]
    shapes, options = [q_shape, k_shape, k_shape, *filter(None, [bias_shape])], make_options()
    inputs, tangents = normal(backend, dtype, *shapes), normal(backend, dtype, *shapes)
    lse_shape = (*q_shape[:-3], q_shape[-2], q_shape[-3])
    cotangents = normal(backend, dtype, q_shape) + [x.float() for x in normal(backend, dtype, lse_shape)]
    arrays = jax.tree.map(to_jax, {key: x.int() if "len" in key else x for key, x in options.items()})

    def attend(inputs):
        return exattn.attention(*inputs[:3], bias=inputs[3] if inputs[3:] else None, return_lse=True, **arrays)

    @jit
    def each_way(x, t, g):
        def gradients(x, g):
            return jax.vjp(attend, x)[1](tuple(g))[0]

        def tangent(x):
            return jax.jvp(attend, (x,), (t,))[1]

        of_x, of_g = jax.vjp(gradients, x, g)[1](t)
        return {
            "forward over reverse": [*tangent(x), *jax.jvp(partial(gradients, g=g), (x,), (t,))[1]],
            "reverse over reverse": [*of_g, *of_x],
            "reverse over forward": [*jax.linearize(attend, x)[1](t), *jax.grad(lambda x: inner(tangent(x), g))(x)],
        }

    plain, exact = (by_definition(own, inputs, tangents, cotangents, options) for own in (dtype, torch.float64))
    for way, found in to_torch(each_way(*jax.tree.map(to_jax, (inputs, tangents, cotangents)))).items():
        for field, *three in zip(("out", "lse", "dq", "dk", "dv", "d_bias"), found, plain, exact, strict=False):
            assert_within_bound(f"the tangent of {field}, by {way},", *three, times=3)


def ours(q, k, v, bias):
    return exattn.attention(q, k, v, bias=bias, causal=True, return_lse=True)


def standard(q, k, v, bias):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5 + bias
    scores = jnp.where(np.tri(q.shape[1], dtype=bool), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v), jax.nn.logsumexp(scores, -1)


def small_inputs(seed):
    shapes = (2, 5, 2, 4), (2, 5, 1, 4), (2, 5, 1, 4), (1, 2, 5, 5)
    generator = np.random.default_rng(seed)
    return tuple(generator.standard_normal(shape, np.float32) for shape in shapes)


def assert_as_in_float64(transform, layer=ours):
    """`transform` takes a layer, inputs, and a direction for them."""
    arguments = small_inputs(0), small_inputs(1)
    found = jit(partial(transform, layer))(*arguments)
    with jax.enable_x64(True), jax.set_mesh(None), jax.default_device(jax.devices("cpu")[0]):
        exact = jit(partial(transform, standard))(*jax.tree.map(np.float64, arguments))
    for one, other in zip(*map(jax.tree.leaves, (found, exact)), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=2e-5 * np.abs(other).max())


def loss_of(layer):
    return lambda x: sum(jnp.sin(result).sum() for result in layer(*x))


def squares(tree):
    return sum((x * x).sum() for x in jax.tree.leaves(tree))


def hessian_product(layer, x, t):
    return jax.jvp(jax.grad(loss_of(layer)), (x,), (t,))[1]


def penalty_gradient(layer, x, t):
    return jax.grad(lambda x: squares(jax.grad(loss_of(layer))(x)))(x)


def trained_tangent(layer, x, t):
    return jax.grad(lambda x, t: squares(jax.jvp(layer, x, t)), (0, 1))(x, t)


def second_derivatives(layer, x, t):
    return [way(layer, x, t) for way in (hessian_product, penalty_gradient, trained_tangent)]


def mapped_directions(layer, x, t):
    def loss(x, directions):
        return squares(jax.vmap(jax.linearize(layer, *x)[1])(*directions))

    return jax.grad(loss, (0, 1))(x, jax.tree.map(lambda *both: jnp.stack(both), x, t))


def of_one(layer, x, index):
    return lambda own: layer(*x[:index], own, *x[index + 1 :])


TRANSFORMS = {
    "jacfwd": lambda layer, x, t: [jax.jacfwd(of_one(layer, x, index))(x[index]) for index in range(4)],
    "hessian": lambda layer, x, t: jax.hessian(loss_of(layer))(x),
    "jacrev of jacfwd": lambda layer, x, t: jax.jacrev(jax.jacfwd(lambda k: loss_of(of_one(layer, x, 1))([k])))(x[1]),
    "a product's own direction": lambda layer, x, t: jax.grad(lambda t: squares(hessian_product(layer, x, t)))(t),
    "a tangent of a tangent alone": lambda layer, x, t: jax.jvp(lambda *t: jax.jvp(layer, x, t), t, x),
    "only v, then only q": lambda layer, x, t: jax.jvp(
        lambda q: jax.grad(lambda v: loss_of(layer)((q, x[1], v, x[3])))(x[2]), x[:1], t[:1]
    ),
    "mapped directions": mapped_directions,
    "mapped directions in one sequence": lambda layer, *both: mapped_directions(
        layer, *jax.tree.map(lambda array: array[:1], both)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformation(backend, name):
    assert_as_in_float64(TRANSFORMS[name])


def in_scan(layer):
    return lambda q, *others: jax.lax.scan(lambda q, _: layer(q, *others), q, length=2)


def in_vmap(layer, maps_bias):
    def mapped(q, k, v, bias):
        biases = jnp.stack([bias, -bias], 1) if maps_bias else bias
        return jax.vmap(layer, (0, None, None, 1 if maps_bias else None))(jnp.stack([q, -q]), k, v, biases)

    return mapped


WRAPPERS = {
    "scan of checkpoint": lambda layer: in_scan(jax.checkpoint(layer)),
    "vmap in one call": partial(in_vmap, maps_bias=False),
    "vmap in a loop": partial(in_vmap, maps_bias=True),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_second_derivatives_through(backend, name):
    assert_as_in_float64(lambda layer, x, t: second_derivatives(WRAPPERS[name](layer), x, t))


def test_second_derivatives_through_shard_map_with_a_shared_bias(backend, devices):  # noqa: F811
    mesh = jax.sharding.Mesh(devices[:2], ("batch",))
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=(*[P("batch")] * 3, P()), out_specs=P("batch"))
    assert_as_in_float64(second_derivatives, sharded)


def test_second_derivatives_over_explicit_axes(backend, devices):  # noqa: F811
    def layer(q, k, v, bias):
        return ours(*(jax.sharding.reshard(x, P("batch")) for x in (q, k, v)), bias)

    with jax.set_mesh(jax.make_mesh((len(devices[:2]),), ("batch",), devices=devices[:2])):
        assert_as_in_float64(second_derivatives, layer)


@pytest.mark.parametrize("disabled", [False, True])
def test_eager_calls_find_no_fault_in_rows_with_no_key(backend, disabled):
    def layer(q, k, v, bias):
        return [exattn.attention(q, k, v, bias=bias, kv_lengths=jnp.array([0, 4]))]

    x, t = jax.tree.map(jnp.asarray, (small_inputs(0), small_inputs(1)))
    with jax.debug_infs(True), jax.debug_nans(True), jax.disable_jit(disabled):
        found = hessian_product(layer, x, t)
    assert not found[0][0].any() and found[0][1].any()
    torch.testing.assert_close(to_torch(found), to_torch(jit(partial(hessian_product, layer))(x, t)))


def test_what_lies_past_a_length_reaches_no_tangent(backend):
    def layer(q, k, v, bias):
        return [exattn.attention(q, k, v, bias=bias, q_lengths=jnp.array([3, 3]), kv_lengths=jnp.array([3, 3]))]

    def padded(inputs, value):
        q, k, v, bias = map(jnp.asarray, inputs)
        return *(x.at[:, 3:].set(value) for x in (q, k, v)), bias.at[:, :, 3:].set(value).at[..., 3:].set(value)

    step = jit(lambda value: second_derivatives(layer, padded(small_inputs(0), value), padded(small_inputs(1), value)))
    torch.testing.assert_close(to_torch(step(jnp.nan)), to_torch(step(0.0)))


def test_the_stand_in_has_the_second_derivatives_of_jaxs_own(backend):
    from exattn.jax import dot_product_attention

    def products(function):
        def layer(*inputs):
            return [function(*inputs, mask=np.arange(5)[None, None, None] > 0, is_causal=True)]  # row 0 sees no key

        with jax.default_matmul_precision("highest"):
            return to_torch(jit(partial(hessian_product, layer))(small_inputs(0), small_inputs(1)))

    found, expected = map(products, (dot_product_attention, jax.nn.dot_product_attention))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def passes_of(function, *arguments):
    """How often the compiled program runs each."""
    text = jit(function).lower(*arguments).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="exattn_attention"' in line]
    fields = [re.search(r'fields = \\?"(.*?)"', line)[1].split() for line in calls]
    return Counter(("backward" if "d_out" in f else "forward") + " tangent" * ("tangents.out" in f) for f in fields)


def test_no_pass_runs_in_vain(backend):
    x, t = small_inputs(0), small_inputs(1)
    assert passes_of(jax.value_and_grad(loss_of(ours)), x) == {"forward": 1, "backward": 1}
    assert passes_of(partial(jax.jvp, ours), x, t) == {"forward": 1, "forward tangent": 1}
    each_once = dict.fromkeys(("forward", "forward tangent", "backward", "backward tangent"), 1)
    assert passes_of(partial(hessian_product, ours), x, t) == each_once
    assert passes_of(partial(penalty_gradient, ours), x, t) == each_once | {"backward": 2}


@pytest.mark.only_on("cpu")
def test_a_tangent_that_is_held_still_needs_no_second_derivative(backend):
    """As in the target of a mean-flow model."""

    def step(layer, x, t):
        def loss(x):
            (out, _), (tangent, _) = jax.jvp(layer, x, t)
            return squares(out - jax.lax.stop_gradient(tangent))

        return jax.grad(loss)(x)

    assert_as_in_float64(step)
    assert "backward tangent" not in passes_of(partial(step, ours), small_inputs(0), small_inputs(1))


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("compiled", [False, True])
def test_what_is_not_built_is_refused_by_name(backend, compiled):
    q = jnp.asarray(small_inputs(0)[0])

    def loss(x=q, **options):
        return jnp.sin(exattn.attention(x, q, q, **options)).sum()

    def along(function):
        return lambda x: jax.jvp(function, (x,), (x,))[1]

    def reverse(function):
        return lambda x: squares(jax.grad(function)(x))

    def with_sinks(x):
        return loss(x, sinks=x[0, 0, :, 0])

    refused = [
        ("no forward mode over forward mode", along(along(loss))),
        ("^exattn has no third derivative", along(along(reverse(loss)))),
        ("^exattn has no third derivative", reverse(reverse(reverse(loss)))),
        ("^alibi", along(lambda x: loss(alibi=x[0, 0, :, 0]))),
        ("^sinks", along(with_sinks)),
        ("^sinks", reverse(along(lambda y: loss(sinks=y[0, 0, :, 0])))),
        ("^sinks", lambda x: jax.grad(lambda sinks: reverse(partial(loss, sinks=sinks))(x))(x[0, 0, :, 0])),
        ("8 bits", along(lambda x: exattn.attention(x, *[q.astype(jnp.float8_e4m3fn)] * 2))),
    ]
    for name, value in {"softcap": 2.0, "dropout": 0.5, "key_indices": jnp.zeros((2, 5, 1, 1), jnp.int32)}.items():
        own = partial(loss, seed=1, **{name: value})
        refused += [(f"^{name} is given", function) for function in (along(own), reverse(reverse(own)))]
    for cause, function in refused:
        with pytest.raises(NotImplementedError, match=cause):
            (jit(function) if compiled else function)(q)
