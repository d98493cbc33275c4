"""Both passes as JAX operations, through XLA's foreign function interface."""

import operator
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from exattn import _native, _operators
from exattn._frameworks import batching
from exattn._frameworks.base import Array, Arrays, Problem
from exattn._options import fields_of

Scalars: TypeAlias = tuple[tuple[str, int | float], ...]

_TARGET = "exattn_attention"
_NUMBERS = fields_of("number")

if not (_handlers := _native.xla_handlers()):
    raise ImportError("exattn was built without XLA's header: install jaxlib, and then build exattn again")
for _platform, _handler in _handlers.items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


class Placeholders(Arrays):
    """XLA allocates the results, so a call is checked and shaped on NumPy arrays that hold nothing."""

    array_type = jax.Array
    float32 = np.float32

    def empty(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        return np.ndarray(shape, dtype, np.empty(1, dtype).view(np.uint8), strides=(0,) * len(shape))

    def empty_like(self, like: Array) -> Array:
        return self.empty(like, like.shape, like.dtype)


def hashable(scalars: Problem) -> Scalars:
    return tuple((name, (float if name in _NUMBERS else operator.index)(value)) for name, value in scalars.items())


def _bits(value: int | float) -> int:
    return int.from_bytes(struct.pack(">d", value), "big") if isinstance(value, float) else value % 2**64


def _axes(array: Array) -> frozenset[Any]:
    """Those of shard_map along which the array differs."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varying(array: Array, axes: frozenset[Any]) -> Array:
    missing = axes - _axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def _sharded(array: Array, like: Array, spec: Sequence[Any] = ()) -> Array:
    """Over the explicit axes of `like`'s mesh, which are part of an array's type. By default each device holds all."""
    mesh = jax.typeof(like).sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec))) if mesh.explicit_axes else array


def _spec(array: Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(array).sharding.spec)


def _foreign_call(scalars: Scalars, wanted: Sequence[str], arrays: Problem) -> Problem:
    placeholders = Placeholders()
    problem: Problem = arrays | dict(scalars)
    if "d_out" in arrays:
        _operators.add_gradients(placeholders, problem, wanted)
    else:
        _operators.add_results(placeholders, problem, with_lse=True)
        if "out_rest" in wanted:
            problem["out_rest"] = placeholders.empty(problem["out"], problem["out"].shape, jnp.int8)
    results = [name for name in problem if name not in arrays and name not in dict(scalars)]
    fields = "".join(f"{word} " for word in (*arrays, *results, *(f"{name}={_bits(x)}" for name, x in scalars)))
    shapes = [jax.ShapeDtypeStruct(problem[name].shape, problem[name].dtype) for name in results]
    found = jax.ffi.ffi_call(_TARGET, shapes)(*arrays.values(), fields=fields)
    q = arrays["q"]
    return {name: _varying(_sharded(array, q), _axes(q)) for name, array in zip(results, found, strict=True)}


def _refuse_second_derivative(primals: Any, tangents: Any) -> NoReturn:
    """The custom derivative takes the first, so a pass is itself differentiated only for another."""
    raise NotImplementedError("exattn has no second derivative")


def _run_pass(scalars: Scalars, wanted: Sequence[str], arrays: Problem) -> Problem:
    """The results of the forward pass or, given d_out, the gradients of q, k and v. `wanted` names more of either."""
    call = jax.custom_batching.custom_vmap(partial(_foreign_call, scalars, wanted))

    @call.def_vmap
    def mapped_call(size: int, are_mapped: Sequence[dict[str, bool]], arrays: Problem) -> tuple[Problem, Any]:
        given = {name: array for name, array in arrays.items() if are_mapped[0][name]}
        mapped = {name: _sharded(array, array) for name, array in given.items()}
        arrays, first = arrays | mapped, next(iter(given.values()))
        # The gradients of a bias and of sinks are sums over the batch.
        sums = wanted and "d_out" in arrays
        folded = None if sums else batching.fold(jnp.broadcast_to, arrays | dict(scalars), mapped, size)
        if folded is None:
            results = jax.lax.map(lambda one: call(arrays | one), mapped)
        else:
            results = jax.tree.map(partial(batching.unfold, size=size), call({n: folded[n] for n in arrays}))
        results = {name: _sharded(array, first, _spec(first)[:1]) for name, array in results.items()}
        return results, dict.fromkeys(results, True)

    guarded = jax.custom_jvp(lambda arrays: call(arrays))
    guarded.defjvp(_refuse_second_derivative)
    results: Problem = guarded(arrays)
    return results


def _run_forward(scalars: Scalars, wanted: Sequence[str], arrays: Problem) -> Problem:
    """The LSE of a row with no key is 0 here, and marked in `is_empty`: jax_debug_infs would take -inf for a fault."""
    with jax.debug_infs(False):
        results = _run_pass(scalars, wanted, arrays)
        is_empty = jnp.isneginf(results["lse"])
    return results | {"lse": jnp.where(is_empty, 0, results["lse"]), "is_empty": is_empty}


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(scalars: Scalars, arrays: Problem) -> Problem:
    return _run_forward(scalars, (), arrays)


def _forward(scalars: Scalars, primals: Problem) -> tuple[Problem, Any]:
    perturbed = [name for name, primal in primals.items() if primal.perturbed]
    arrays = {name: primal.value for name, primal in primals.items()}
    if "page_table" in arrays or any(
        arrays[name].dtype != arrays["q"].dtype or arrays[name].itemsize == 1 for name in "qkv"
    ):
        raise NotImplementedError("page_table, and k or v in 8 bits or another type than q, have no backward pass")
    if "alibi" in perturbed:
        raise NotImplementedError("alibi is differentiated, but slopes have no gradient; use stop_gradient, or a bias")
    if "bias" in perturbed and "key_indices" in arrays:
        raise NotImplementedError("bias is differentiated, but has no gradient under key_indices; use stop_gradient")
    results = _run_forward(scalars, ("out_rest",) if _operators.needs_rest(arrays, perturbed) else (), arrays)
    if "out_rest" in results:
        arrays["out_rest"] = results.pop("out_rest")
    return results, (arrays, results, {name: None for name in ("bias", "sinks") if name in perturbed})


def _backward(scalars: Scalars, saved: Any, incoming: Problem) -> tuple[Problem]:
    arrays, results, wanted = saved
    given = {f"d_{name}": incoming[name] for name in ("out", "lse") if not isinstance(incoming[name], SymbolicZero)}
    if "d_out" not in given:
        given["d_out"] = jnp.zeros_like(results["out"])
    with jax.debug_infs(False):
        given["lse"] = jnp.where(results["is_empty"], -jnp.inf, results["lse"])
    gradients = _run_pass(scalars, tuple(wanted), arrays | given | {"out": results["out"]})
    return ({name: gradients.get(_operators.GRADIENT_OF.get(name, "")) for name in arrays if name != "out_rest"},)


_attention.defvjp(_forward, _backward, symbolic_zeros=True)


@partial(jax.jit, static_argnums=(0, 1))
def attention(scalars: Scalars, with_lse: bool, arrays: Problem) -> tuple[Array, Array | None]:
    # Done outside the custom derivative, so that JAX sums the gradient of what the devices share.
    axes = frozenset().union(*map(_axes, arrays.values()))
    # Likewise, JAX gives each gradient the sharding that its input had before it was gathered.
    like = max(arrays.values(), key=lambda array: len(jax.typeof(array).sharding.mesh.explicit_axes))
    results = _attention(scalars, {name: _varying(_sharded(array, like), axes) for name, array in arrays.items()})
    rows = _spec(arrays["q"])[:-1]
    out = _sharded(results["out"], like, rows)
    if not with_lse:
        return out, None
    lse_rows = _operators.lse_shape((*rows, None), int(dict(scalars).get("layout", _native.BSHD)))
    return out, _sharded(jnp.where(results["is_empty"], -jnp.inf, results["lse"]), like, lse_rows)
