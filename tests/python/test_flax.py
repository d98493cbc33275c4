"""Flax's layers with exattn's attention_fn, beside the same layers with their own."""

from functools import partial

import numpy as np
import pytest

jax, linen, nnx = (pytest.importorskip(name) for name in ("jax", "flax.linen", "flax.nnx"))
from exattn.jax import dot_product_attention  # noqa: E402
from test_jax import devices  # noqa: E402, F401

jnp = jax.numpy
pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device, pytest.mark.usefixtures("devices")]
assert_close = partial(np.testing.assert_allclose, atol=2e-4, rtol=2e-4)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def linen_layer(x, mask, function, **options):
    layer = linen.MultiHeadAttention(2, attention_fn=function or linen.dot_product_attention, **options)
    weights = layer.init(jax.random.key(1), x, deterministic=True)
    return layer.apply(weights, x, mask=mask, deterministic=False, rngs={"dropout": jax.random.key(2)})


def nnx_layer(x, mask, function, **options):
    function, rngs = function or nnx.dot_product_attention, nnx.Rngs(1)
    layer = nnx.MultiHeadAttention(4, 32, num_kv_heads=2, attention_fn=function, decode=False, rngs=rngs, **options)
    return layer(x, mask=mask, deterministic=False, is_causal=True)


@pytest.mark.parametrize(
    ("layer", "batch", "dropout"),
    [(linen_layer, (), 0.0), (linen_layer, (2, 3), 0.5), (nnx_layer, (2,), 0.0), (nnx_layer, (2,), 0.5)],
)
def test_both_passes_with_a_floating_mask_and_the_same_dropout(backend, layer, batch, dropout):
    x, is_real = normal(*batch, 9, 32), normal(*batch, 9) > -0.5
    mask = linen.combine_masks(linen.make_attention_mask(is_real, is_real), linen.make_causal_mask(is_real))
    assert mask.dtype == jnp.float32 and not is_real.all()

    @partial(jax.jit, static_argnums=0)
    def both_passes(function):
        out, pull = jax.vjp(lambda x: layer(x, mask, function, dropout_rate=dropout), x)
        return jnp.stack([out, *pull(x)])

    assert_close(both_passes(dot_product_attention), both_passes(None))


def test_a_mask_and_a_bias_broadcast_over_several_batch_axes(backend):
    inputs, bias, mask = normal(3, 2, 3, 9, 2, 8), normal(3, 1, 9, 9), 7 * jnp.tri(9, dtype=int)
    assert_close(*(jax.jit(f)(*inputs, bias, mask) for f in (dot_product_attention, linen.dot_product_attention)))
    with pytest.raises(ValueError, match=r"^bias has shape \(2, 1, 9, 9\)"):
        dot_product_attention(*inputs, bias[:2])


def test_dropout_that_is_not_broadcast_differs_between_heads_and_keys(backend):
    q, v = jnp.zeros((1, 64, 2, 64)), jnp.broadcast_to(jnp.eye(64)[:, None], (1, 64, 2, 64))
    call = partial(dot_product_attention, q, q, v, mask=jnp.arange(64)[:, None] < 32, dropout_rate=0.25)
    one, other = (call(dropout_rng=jax.random.key(n), broadcast_dropout=False) for n in (1, 2))
    assert_close(one[one != 0], 1 / 64 / 0.75)
    for rows in (slice(32), slice(32, 64)):  # the later rows see no key
        assert abs((one[:, rows] == 0).mean() - 0.25) < 0.03
        assert (one[:, rows] != other[:, rows]).mean() > 0.3 and (one[:, rows, 0] != one[:, rows, 1]).mean() > 0.3
    assert_close(call(dropout_rng=jax.random.key(1), deterministic=True), 1 / 64)


def test_inputs_take_the_layers_type(backend):
    q = normal(1, 9, 2, 8)
    assert dot_product_attention(q, q, q, dtype=jnp.bfloat16).dtype == jnp.bfloat16
    assert dot_product_attention(q.astype(jnp.bfloat16), q, q).dtype == jnp.float32


def test_what_cannot_be_served_is_refused_by_name(backend):
    x, q = normal(1, 9, 32), normal(1, 9, 2, 8)
    layer = partial(linen.MultiHeadAttention, 2, attention_fn=dot_product_attention)
    with pytest.raises(NotImplementedError, match=r"^module"):
        layer().init(jax.random.key(0), x, sow_weights=True)
    with pytest.raises(NotImplementedError, match=r"^qk_attn_weights_einsum"):
        layer(qk_attn_weights_einsum_cls=lambda: jnp.einsum).init(jax.random.key(0), x)
    with pytest.raises(ValueError, match=r"^dropout_rng is None"):
        dot_product_attention(q, q, q, dropout_rate=0.5)
    with pytest.raises(ValueError, match=r"^dropout_rate is 1"):
        dot_product_attention(q, q, q, dropout_rate=1.0, dropout_rng=jax.random.key(0))
