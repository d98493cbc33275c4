"""JAX arrays. They run the same kernels as PyTorch's tensors, whose results the other tests hold to the definition."""

from functools import partial

import numpy as np
import pytest
import torch

import exattn
from adapters import assert_within_bound, working_type
from checking import integers, normal

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec
pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


@pytest.fixture
def devices(backend):
    try:
        found = jax.devices(backend.device)
    except RuntimeError:
        pytest.skip("JAX has no plugin for the GPU")
    with jax.default_device(found[0]):
        yield found


def to_jax(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    values = tensor.detach().cpu()
    return jnp.asarray((values.float() if tensor.is_floating_point() else values).numpy(), str(tensor.dtype)[6:])


def to_torch(arrays):
    def one(array):
        return torch.tensor(np.asarray(array, np.float32)).to(getattr(torch, array.dtype.name))

    return jax.tree.map(one, arrays)


def qkv(backend, *leading):
    shapes = (*leading, 2, 37, 4, 32), (*leading, 2, 50, 2, 32), (*leading, 2, 50, 2, 32)
    return normal(backend, working_type(backend), *shapes)


def loss(results):
    return sum((result * result).sum() for result in results)


OPTIONS = {
    "plain": lambda backend: {},
    "numbers": lambda backend: (
        {"window": (9, None), "offset": -2, "scale": 1, "softcap": 2.5, "layout": "bshd"}
        | {"dropout": 0.2, "seed": 2**64 - 1, "sinks": normal(backend, torch.float32, (4,))[0]}
    ),
    "arrays": lambda backend: (
        {"causal": True, "kv_lengths": integers(backend, [50, 40])}
        | dict(zip(("bias", "sinks", "alibi"), normal(backend, torch.float32, (37, 50), (4,), (4,)), strict=True))
        | {"mask": torch.rand(2, 1, 37, 50, device=backend.device) < 0.8}
    ),
    "block mask": lambda backend: {"mask": exattn.BlockMask.from_dense(torch.rand(37, 50).to(backend.device) < 0.8)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_both_passes_under_jit_have_pytorchs_bits(backend, devices, name):
    options = dict(zip("qkv", qkv(backend), strict=True)) | OPTIONS[name](backend) | {"return_lse": True}
    leaves = {key: options.pop(key).requires_grad_() for key in ("q", "k", "v", "bias", "sinks") if key in options}
    results = exattn.attention(**leaves, **options)
    expected = results, dict(zip(leaves, torch.autograd.grad(results, [*leaves.values()], results), strict=True))

    @jax.jit
    def both_passes(leaves):
        results, pull = jax.vjp(lambda leaves: exattn.attention(**leaves, **jax.tree.map(to_jax, options)), leaves)
        return results, pull(results)[0]

    arrays = jax.tree.map(to_jax, leaves)
    assert "callback" not in both_passes.lower(arrays).as_text()
    found = both_passes(arrays)
    assert found[0][0].devices() == {devices[0]}
    torch.testing.assert_close(to_torch(found), expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("return_lse", [False, True])
def test_the_largest_scores_have_pytorchs_bits_and_no_derivative(backend, devices, return_lse):
    def call(q, k, v, lengths):
        return exattn.attention(q, k, v, causal=True, kv_lengths=lengths, return_lse=return_lse, return_max=True)

    tensors = *qkv(backend), integers(backend, [50, 20])
    q, *others = map(to_jax, tensors)
    expected = call(*tensors)
    assert len(expected) == 2 + return_lse and expected[-1].isneginf().any()
    torch.testing.assert_close(to_torch(call(q, *others)), expected, rtol=0, atol=0, check_device=False)
    mapped = jax.vmap(lambda q: call(q, *others)[-1])(jnp.stack([q, 2 * q]))
    torch.testing.assert_close(to_torch(mapped), torch.stack([expected[-1], 2 * expected[-1]]), check_device=False)
    results, pull = jax.vjp(lambda q: call(q, *others), q)
    assert not pull((*map(jnp.zeros_like, results[:-1]), jnp.ones_like(results[-1])))[0].any()


def test_an_8_bit_paged_cache(backend, devices):
    (q,), pools = normal(backend, torch.bfloat16, (2, 1, 4, 64)), normal(backend, torch.float8_e4m3fn, (4, 16, 2, 64))
    options = {"page_table": integers(backend, [[3, 0], [1, 2]]), "kv_lengths": integers(backend, [20, 5])}
    call = partial(exattn.attention, k_scale=0.5, v_scale=2.0)
    inputs, arrays = jax.tree.map(to_jax, ([q, *pools, *pools], options))
    assert torch.equal(to_torch(call(*inputs, **arrays)), call(q, *pools, *pools, **options).cpu())
    with pytest.raises(NotImplementedError, match="page_table"):
        jax.grad(lambda q: call(q, *inputs[1:], **arrays).sum())(inputs[0])


@pytest.mark.parametrize("sinks", [False, True])
def test_vmap_of_grad(backend, devices, sinks):
    def layer(q, k, v, shared):
        return loss(exattn.attention(q, k, v, causal=True, sinks=shared if sinks else None, return_lse=True))

    (q, _, v), k, shared = map(to_jax, qkv(backend, 3)), to_jax(qkv(backend)[1]), jnp.arange(4.0)
    step = jax.jit(jax.value_and_grad(layer, (0, 1, 2, 3)))
    mapped = jax.jit(jax.vmap(step, (0, None, 2, None)))
    arguments = q, k, jnp.moveaxis(v, 0, 2), shared
    each = jax.tree.map(lambda *parts: jnp.stack(parts), *(step(q[i], k, v[i], shared) for i in range(3)))
    torch.testing.assert_close(to_torch(mapped(*arguments)[1]), to_torch(each[1]))
    assert ("while" in mapped.lower(*arguments).as_text()) == sinks


def test_grad_of_vmap_and_checkpoint(backend, devices):
    q, k, v = map(to_jax, qkv(backend, 3))
    found = jax.grad(lambda q: loss([jax.vmap(jax.checkpoint(exattn.attention))(q, k, v)]))(q)
    joined = jax.grad(lambda q: loss([exattn.attention(*(x.reshape(6, *x.shape[2:]) for x in (q, k, v)))]))(q)
    torch.testing.assert_close(to_torch(found), to_torch(joined))


def test_the_gradient_of_what_a_mapped_loop_shares_is_not_summed_in_16_bits(backend, devices):
    q = jnp.ones((600, 1, 1, 8), jnp.bfloat16)
    layer = jax.vmap(partial(exattn.attention, cu_seqlens=jnp.array([0, 1])), (0, None, None))
    assert (jax.grad(lambda v: layer(q, v, v).sum())(q[0]) == 600).all()


def test_vmap_over_an_empty_axis(backend, devices):
    q = jnp.ones((0, 1, 4, 2, 8), jnp.bfloat16)
    assert jax.vmap(exattn.attention)(q, q, q).shape == q.shape


def test_shard_map_over_the_batch_with_shared_sinks(backend, devices):
    def layer(q, k, v, sinks):
        return exattn.attention(q, k, v, causal=True, sinks=sinks)

    mesh = jax.sharding.Mesh(devices[:2], ("batch",))
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(*[P("batch")] * 3, P()), out_specs=P("batch"))
    inputs = (*map(to_jax, qkv(backend)), jnp.arange(4.0))
    steps = [jax.jit(jax.grad(lambda inputs, f=f: loss([f(*inputs)]))) for f in (sharded, layer)]
    torch.testing.assert_close(*(to_torch(step(inputs)) for step in steps))
    assert "all-gather" not in steps[0].lower(inputs).compile().as_text()


def test_vmap_over_an_axis_of_shard_maps_mesh(backend, devices):
    mesh = jax.sharding.Mesh(devices[:2], ("batch",))
    sharded = jax.shard_map(exattn.attention, mesh=mesh, in_specs=P(), out_specs=P())
    q, (_, k, v) = to_jax(qkv(backend, 2)[0]), map(to_jax, qkv(backend))
    layers = jax.vmap(sharded, (0, None, None), spmd_axis_name="batch"), jax.vmap(exattn.attention, (0, None, None))
    steps = [jax.jit(jax.grad(lambda k, layer=layer: loss([layer(q, k, v)]))) for layer in layers]
    torch.testing.assert_close(*(to_torch(step(k)) for step in steps), atol=1e-2, rtol=2e-2)


def test_seeds_and_keys(backend, devices):
    q, k, v = map(to_jax, qkv(backend))
    dropped = partial(exattn.attention, q, k, v, dropout=0.5)
    traced = jax.jit(lambda seed: dropped(seed=seed))
    assert jnp.array_equal(traced(7), dropped(seed=7))
    assert jnp.array_equal(traced(jax.random.key(1)), traced(jax.random.PRNGKey(1)))
    assert not jnp.array_equal(*jax.vmap(traced)(jax.random.split(jax.random.key(1))))
    with pytest.raises(ValueError, match="dropout needs a seed"):
        dropped()


EMPTY_ROWS = {
    "rows that a mask hides": lambda: {"mask": jnp.arange(50) >= 10, "is_causal": True},
    "no keys": lambda: {"query_seq_lengths": jnp.array([20, 30]), "key_value_seq_lengths": jnp.array([0, 50])},
    "a window past the keys": lambda: {"local_window_size": 2, "key_value_seq_lengths": jnp.array([9, 50])},
    "few keys": lambda: {"local_window_size": 2},
}


@pytest.mark.parametrize("name", ["causal", "window", "lengths", "long lengths", "no batch", *EMPTY_ROWS])
def test_dot_product_attention(backend, devices, name):
    from exattn.jax import dot_product_attention

    inputs = [*map(to_jax, qkv(backend) + normal(backend, working_type(backend), (1, 4, 37, 50)))]
    options = {
        "causal": {"is_causal": True, "scale": 0.3},
        "window": {"local_window_size": (5, 2), "mask": jnp.arange(50)[None, None, None] % 3 > 0},
        "lengths": {"query_seq_lengths": jnp.array([37, 20]), "key_value_seq_lengths": jnp.array([9, 50])},
        "long lengths": {"query_seq_lengths": jnp.array([38, -1]), "key_value_seq_lengths": jnp.array([99, 50])},
        "no batch": {"local_window_size": 3, "scale": jnp.float32(0.25), "return_residual": True},
    }.get(name) or EMPTY_ROWS[name]()
    inputs = [x[0] for x in inputs] if name == "no batch" else inputs
    inputs = [inputs[0], inputs[1][:, :34], inputs[2][:, :34]] if name == "few keys" else inputs

    @partial(jax.jit, static_argnums=(0, 1))
    def both_passes(function, dtype):
        results, pull = jax.vjp(partial(function, **options), *(x.astype(dtype) for x in inputs))
        incoming = jax.tree.map(
            lambda x: jnp.sign(jnp.sin(jnp.arange(x.size) + 0.5)).reshape(x.shape).astype(dtype), results
        )
        return jax.tree.leaves([results, pull(incoming)])

    theirs, dtype = jax.nn.dot_product_attention, inputs[0].dtype
    with jax.default_matmul_precision("highest"):
        exact = both_passes(theirs, jnp.float32)
    found = to_torch([both_passes(dot_product_attention, dtype), both_passes(theirs, dtype), exact])
    for number, three in enumerate(zip(*found, strict=True)):
        assert_within_bound(f"result {number}", *three, times=3)


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
def test_the_residual_of_a_row_with_no_key_is_jaxs(backend, devices, dtype_name):
    from exattn.jax import dot_product_attention

    inputs, options = [to_jax(x).astype(dtype_name) for x in qkv(backend)], EMPTY_ROWS["no keys"]()
    functions = dot_product_attention, jax.nn.dot_product_attention
    found, expected = (to_torch(f(*inputs, return_residual=True, **options)[1]) for f in functions)
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


def test_a_scale_that_is_an_array(backend, devices):
    from exattn.jax import dot_product_attention

    call = partial(dot_product_attention, *(to_jax(x).astype(jnp.bfloat16) for x in qkv(backend)))
    for scale in (jnp.float32(0.375), np.array([0.375])):
        assert jnp.array_equal(call(scale=scale), call(scale=0.375))
    assert jnp.array_equal(jax.jit(call)(scale=0.25), call(scale=0.25))


@pytest.mark.parametrize("way", ["eager", "grad", "grad of jit", "no jit"])
@pytest.mark.parametrize("name", ["attention", "dot_product_attention"])
def test_debug_modes_find_no_fault_in_rows_with_no_key(backend, devices, name, way):
    from exattn.jax import dot_product_attention

    q, k, v = map(to_jax, qkv(backend))
    rows, keys = jnp.array([37, 20]), jnp.array([0, 50])
    layer = {
        "attention": lambda v: exattn.attention(q, k, v, q_lengths=rows, kv_lengths=keys).sum(),
        "dot_product_attention": lambda v: dot_product_attention(
            q, k, v, query_seq_lengths=rows, key_value_seq_lengths=keys
        ).sum(),
    }[name]
    step = {"eager": layer, "grad of jit": jax.grad(jax.jit(layer))}.get(way, jax.grad(layer))
    with jax.debug_infs(True), jax.debug_nans(True), jax.disable_jit(way == "no jit"):
        found = step(v)
    torch.testing.assert_close(to_torch(found), to_torch(step(v)), atol=1e-2, rtol=2e-2)
    faulty = v.at[1, 0].set(jnp.inf)
    with jax.debug_infs(True), pytest.raises(FloatingPointError):
        layer(faulty)


def test_numpys_masked_arrays_are_refused(backend, devices):
    from exattn.jax import dot_product_attention

    q, bias = jnp.ones((1, 4, 2, 8)), np.ma.zeros((4, 4), np.float32)
    for function in (exattn.attention, dot_product_attention):
        with pytest.raises(TypeError, match=r"^bias is a masked array"):
            function(q, q, q, bias=bias)
    for name, array in {
        "value": np.ma.ones(q.shape),
        "query_seq_lengths": np.ma.ones(1, int),
        "scale": np.ma.ones(1),
    }.items():
        with pytest.raises(TypeError, match=f"^{name} is a masked array"):
            dot_product_attention(**{"query": q, "key": q, "value": q, name: array})


@pytest.mark.only_on("cpu")
def test_mistakes_are_raised_while_tracing(backend, devices):
    from exattn.jax import dot_product_attention

    q = jnp.ones((1, 4, 2, 8))
    for error, cause, call in (
        (ValueError, "^scale", lambda q: dot_product_attention(q, q, q, scale=q[0, 0, 0])),
        (TypeError, "^local_window", lambda q: dot_product_attention(q, q, q, local_window_size=(q.argmax(), 0))),
        (ValueError, "^k ", lambda q: exattn.attention(q, q[..., :4], q)),
        (TypeError, "^scale", lambda q: exattn.attention(q, q, q, scale=q[0, 0, 0, 0])),
        (ValueError, "^out", lambda q: exattn.attention(q, q, q, out=q)),
        (NotImplementedError, "alibi", jax.grad(lambda q: exattn.attention(q, q, q, alibi=q[0, 0, :, 0]).sum())),
        (NotImplementedError, "only attention", lambda q: exattn.quantize(q, jnp.int8)),
    ):
        with pytest.raises(error, match=cause):
            jax.eval_shape(call, q)


def test_what_only_the_device_can_refuse(backend, devices):
    q, cause = jnp.ones((1, 4, 2, 584)), "kv_lengths" if backend.device == "cpu" else "head size 584"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=cause):
        exattn.attention(q, q, q, kv_lengths=jnp.array([5])).block_until_ready()


@pytest.mark.only_on("cuda")
def test_spare_multiprocessors_reach_a_compiled_call(backend, devices):
    q, call = jnp.ones((1, 4, 2, 64), jnp.bfloat16), jax.jit(lambda q: exattn.attention(q, q, q))
    call(q).block_until_ready()
    refusal = pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="spare_multiprocessors is 10000")
    with exattn.set_spare_multiprocessors(10_000), refusal:
        call(q).block_until_ready()


def test_numpy_indices_do_not_wrap(backend, devices):
    inputs = [*map(to_jax, qkv(backend))]
    found, expected = (exattn.attention(*inputs, key_range=(None, np.array([end]))) for end in (2**40, 2**20))
    assert jnp.array_equal(found, expected)


def test_a_block_mask_from_a_jax_array(backend, devices):
    inputs, mask = [*map(to_jax, qkv(backend))], to_jax(torch.rand(37, 50) < 0.5)
    found, expected = (exattn.attention(*inputs, mask=m) for m in (exattn.BlockMask.from_dense(mask), mask))
    assert jnp.array_equal(found, expected)


@pytest.mark.parametrize("kind", ["attention", "dot_product_attention", "vmap", "empty rows"])
def test_explicit_axes_of_a_mesh(backend, devices, kind):
    from exattn.jax import dot_product_attention

    layer = {
        "attention": lambda q, k, v, bias: exattn.attention(q, k, v, bias=bias, return_lse=True),
        "dot_product_attention": partial(dot_product_attention, return_residual=True),
        "vmap": jax.vmap(partial(dot_product_attention, return_residual=True)),
        "empty rows": lambda *x: [dot_product_attention(*x, x[3] > 2, dropout_rate=0.1, dropout_rng=jax.random.key(0))],
    }[kind]
    inputs = [*map(to_jax, qkv(backend) + normal(backend, torch.float32, (2, 4, 37, 50)))]
    step = jax.jit(jax.grad(lambda inputs: loss(layer(*inputs))))
    expected = step(inputs)
    with jax.set_mesh(jax.make_mesh((len(devices[:2]),), ("batch",), devices=devices[:2])):
        sharded = [jax.device_put(x, P("batch")) for x in inputs]
        found = step(sharded)
        assert all(jax.typeof(x).sharding.spec[0] == "batch" for x in (*layer(*sharded), *found))
    torch.testing.assert_close(to_torch(found), to_torch(expected))
