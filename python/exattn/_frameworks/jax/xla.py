"""The four passes as JAX operations, through XLA's foreign function interface."""

import operator
import struct
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from exattn import _native, _operators
from exattn._frameworks import batching
from exattn._frameworks.base import Array, Arrays, Problem
from exattn._frameworks.jax.sharding import sharded, varying, varying_axes
from exattn._options import fields_of

Scalars: TypeAlias = tuple[tuple[str, int | float], ...]

RESULTS = ("out", "lse")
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


def _foreign_call(scalars: Scalars, arrays: Problem, shapes: Problem) -> Problem:
    """Gives the fields of `shapes`."""
    fields = "".join(f"{word} " for word in (*arrays, *shapes, *(f"{name}={_bits(x)}" for name, x in scalars)))
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in shapes.values()]
    found = jax.ffi.ffi_call(_TARGET, types)(*arrays.values(), fields=fields)
    q = arrays["q"]
    return {name: varying(sharded(array, q), varying_axes(q)) for name, array in zip(shapes, found, strict=True)}


def _run_pass(scalars: Scalars, arrays: Problem, shapes_of: Callable[[Problem], Problem]) -> Problem:
    """Under vmap, it makes one call on a larger batch where it can."""
    call = jax.custom_batching.custom_vmap(lambda arrays: _foreign_call(scalars, arrays, shapes_of(arrays)))
    sums = shapes_of(arrays).keys() & {"d_bias", "d_sinks"}  # over the batch

    @call.def_vmap
    def mapped_call(size: int, are_mapped: Sequence[dict[str, bool]], arrays: Problem) -> tuple[Problem, Any]:
        mapped = {name: array for name, array in arrays.items() if are_mapped[0][name]}
        folded = None if sums else batching.fold(jnp.broadcast_to, arrays | dict(scalars), mapped, size)
        if folded is None:
            results = jax.lax.map(lambda one: call(arrays | one), mapped)
        else:
            results = jax.tree.map(partial(batching.unfold, size=size), call({n: folded[n] for n in arrays}))
        return results, dict.fromkeys(results, True)

    results: Problem = call(arrays)
    return results


def forward_shapes(scalars: Scalars, wanted: Collection[str], arrays: Problem) -> Problem:
    """Placeholders for those of out, lse, row_max and out_rest that are wanted."""
    placeholders = Placeholders()
    problem: Problem = arrays | dict(scalars)
    _operators.add_results(placeholders, problem, with_lse=True)
    problem["row_max"] = problem["lse"]
    problem["out_rest"] = placeholders.empty(problem["out"], problem["out"].shape, jnp.int8)
    return {name: problem[name] for name in wanted}


def forward(scalars: Scalars, wanted: Collection[str], arrays: Problem) -> Problem:
    return _run_pass(scalars, arrays, partial(forward_shapes, scalars, wanted))


def _tangent_fields(tangents: Problem) -> Problem:
    return {f"tangents.{name}": array for name, array in tangents.items()}


def _refuse_tangents(problem: Problem, moved: Collection[str]) -> None:
    """XLA would report the library's own refusal only as the call runs."""
    given = [name for name in ("softcap", "dropout") if problem.get(name)] + [*problem.keys() & {"key_indices"}]
    if given:
        raise NotImplementedError(f"{given[0]} is given, but forward mode and second derivatives do not take it")
    if "sinks" in moved:
        raise NotImplementedError(
            "sinks is differentiated, but has only a first derivative in reverse mode; use stop_gradient"
        )


def forward_tangent(scalars: Scalars, arrays: Problem, tangent: Problem) -> Problem:
    """Of out and lse, which `arrays` holds. Always in float32, so that XLA can share it with a second derivative."""
    _refuse_tangents(arrays | dict(scalars), tangent)

    def shapes_of(arrays: Problem) -> Problem:
        return _tangent_fields({name: jax.ShapeDtypeStruct(arrays[name].shape, jnp.float32) for name in RESULTS})

    found = _run_pass(scalars, arrays | _tangent_fields(tangent), shapes_of)
    return {name: found[f"tangents.{name}"] for name in RESULTS}


def backward(
    scalars: Scalars, wanted: Collection[str], arrays: Problem, cotangent: Problem, tangent: Problem | None = None
) -> Problem:
    """The gradients of q, k, v and any other wanted input or, given a tangent, how fast they move along it."""
    given = {f"d_{name}": array for name, array in cotangent.items()}
    if "d_out" not in given:
        given["d_out"] = jnp.zeros_like(arrays["out"])
    if tangent is not None:
        _refuse_tangents(arrays | dict(scalars), wanted)
        given |= _tangent_fields(tangent | forward_tangent(scalars, arrays, tangent))
    fields = {name: _operators.GRADIENT_OF[name] for name in ("q", "k", "v", *wanted)}
    found = _run_pass(scalars, arrays | given, lambda arrays: {field: arrays[name] for name, field in fields.items()})
    return {name: found[field] for name, field in fields.items()}
