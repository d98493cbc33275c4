"""Attention and all its derivatives as one JAX primitive, with its rules for jvp, transposition and vmap.

A derivative of order n is linear in n tangents of the inputs and in one cotangent of the results. The primitive is
given all but one of these, its vectors, and returns the one that is left open:

    given                      open            pass
    a tangent                  the cotangent   forward tangent
    the cotangent              a tangent       backward
    a tangent, the cotangent   a tangent       backward tangent

So differentiating adds a tangent, and transposing swaps a vector with the open one. Any other set of vectors is refused
only if it is to run, since reverse mode passes through some that it then transposes or drops.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from exattn import _operators
from exattn._frameworks.base import Array, Problem
from exattn._frameworks.jax import xla
from exattn._frameworks.jax.sharding import gathered, sharded, spec_of

Vector: TypeAlias = Problem  # keyed by the inputs or the results that it belongs to; what is left out is zero

# What the forward pass leaves for the others. They follow from the inputs, so the rules pass over their tangents.
_SAVED = (*xla.RESULTS, "out_rest")


class Call(NamedTuple):
    scalars: xla.Scalars
    # Of the axes of vmap. Every array has them in front, and an operand that is not mapped along one has 1 there.
    sizes: tuple[int, ...] = ()
    wanted: tuple[str, ...] = ()  # the keys of the open vector or, if none is given, the forward pass's results
    operands: Any = None  # the tree of (arrays, *vectors)


_attention = Primitive("exattn_attention")
_attention.multiple_results = True


def bind(call: Call, wanted: Collection[str], arrays: Problem, *vectors: Vector) -> Problem:
    operands, tree = jax.tree.flatten((arrays, *vectors))
    results = _attention.bind(*operands, call=call._replace(wanted=tuple(wanted), operands=tree))
    return dict(zip(wanted, results, strict=True))


def _is_cotangent(vector: Collection[str]) -> bool:
    return any(name in vector for name in xla.RESULTS)


def _without_zeros(vector: Vector) -> Vector:
    return {name: array for name, array in vector.items() if not isinstance(array, ad.Zero)}


def _result_types(*operands: Any, call: Call) -> list[Any]:
    unmapped = [jax.ShapeDtypeStruct(x.shape[len(call.sizes) :], x.dtype) for x in operands]
    arrays, *vectors = call.operands.unflatten(unmapped)
    found = arrays if vectors else xla.forward_shapes(call.scalars, call.wanted, arrays)
    whole = operands[0].sharding.update(spec=jax.sharding.PartitionSpec())
    like = functools.partial(operands[0].update, weak_type=False, sharding=whole)
    return [
        like(shape=call.sizes + found[name].shape, dtype=jnp.float32 if name == "lse" else found[name].dtype)
        for name in call.wanted
    ]


def _run(*operands: Array, call: Call) -> list[Array]:
    if call.sizes:
        axes = [0 if len(x) == call.sizes[0] else None for x in operands]
        each = functools.partial(_run, call=call._replace(sizes=call.sizes[1:]))
        given = [x[0] if axis is None else x for x, axis in zip(operands, axes, strict=True)]
        return jax.vmap(each, axes, axis_size=call.sizes[0])(*given)
    arrays, *vectors = call.operands.unflatten(operands)
    tangents = [vector for vector in vectors if not _is_cotangent(vector)]
    cotangents = [vector for vector in vectors if _is_cotangent(vector)]
    if len(tangents) > 1:
        raise NotImplementedError(
            "exattn has no third derivative, and no forward mode over forward mode; for a second derivative, take one "
            "of the two in reverse mode, as jax.hessian does"
        )
    with jax.debug_infs(False):  # the LSE of a row with no key is no fault
        if not vectors:
            results = xla.forward(call.scalars, call.wanted, arrays)
        else:
            arrays["lse"] = jax.lax.bitcast_convert_type(arrays["lse"], jnp.float32)
            if cotangents:
                results = xla.backward(call.scalars, call.wanted, arrays, *cotangents, *tangents)
            else:
                results = xla.forward_tangent(call.scalars, arrays, *tangents)
                results["out"] = results["out"].astype(arrays["out"].dtype)
    return [results[name] for name in call.wanted]


def _refuse_derivative(arrays: Problem, moved: Collection[str]) -> None:
    if "page_table" in arrays or any(
        arrays[name].dtype != arrays["q"].dtype or arrays[name].dtype.itemsize == 1 for name in "qkv"
    ):
        raise NotImplementedError("page_table, and k or v in 8 bits or another type than q, have no derivative")
    if "alibi" in moved:
        raise NotImplementedError("alibi is differentiated, but slopes have no gradient; use stop_gradient, or a bias")
    if "bias" in moved and "key_indices" in arrays:
        raise NotImplementedError("bias is differentiated, but has no gradient under key_indices; use stop_gradient")


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[list[Array], list[Any]]:
    arrays, *vectors = call.operands.unflatten(operands)
    of_arrays, *of_vectors = map(_without_zeros, call.operands.unflatten(tangents))
    tangent = {name: array for name, array in of_arrays.items() if name not in _SAVED}
    _refuse_derivative(arrays, tangent)
    if vectors:
        results = bind(call, call.wanted, arrays, *vectors)
        moved = [(*vectors[:i], own, *vectors[i + 1 :]) for i, own in enumerate(of_vectors) if own]
        moved += [(*vectors, tangent)] if tangent else []
        terms = [bind(call, call.wanted, arrays, *given) for given in moved]
    else:
        rest = ("out_rest",) if _operators.needs_rest(arrays, tangent) else ()
        results = bind(call, dict.fromkeys(call.wanted + rest), arrays)
        saved = {name: results[name] for name in _SAVED if name in results}
        # As integers, since jax_debug_infs would take a saved -inf for a fault.
        saved["lse"] = jax.lax.bitcast_convert_type(saved["lse"], jnp.int32)
        terms = [bind(call, xla.RESULTS, arrays | saved, tangent)]

    def total(name: str) -> Any:
        zero = ad.Zero(jax.typeof(results[name]).to_tangent_aval())
        return functools.reduce(ad.add_tangents, (term[name] for term in terms if name in term), zero)

    return [results[name] for name in call.wanted], [total(name) for name in call.wanted]


def _transpose(incoming: Sequence[Any], *operands: Any, call: Call) -> list[Array | None]:
    groups = call.operands.unflatten(operands)
    unknown = [[name for name, array in group.items() if ad.is_undefined_primal(array)] for group in groups]
    if unknown[0] or sum(map(bool, unknown)) != 1:
        raise TypeError("attention is transposed, but is not linear in its inputs")
    given = _without_zeros(dict(zip(call.wanted, incoming, strict=True)))
    known = [group for group, names in zip(groups, unknown, strict=True) if not names]
    results = bind(call, next(filter(None, unknown)), *known, given) if given else {}

    def summed(name: str, operand: Any) -> Array | None:
        if name not in results or not ad.is_undefined_primal(operand):
            return None
        shared = [axis for axis, size in enumerate(call.sizes) if operand.aval.shape[axis] != size]
        return results[name].sum(shared, keepdims=True) if shared else results[name]

    return [summed(name, operand) for group in groups for name, operand in group.items()]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[list[Array], list[int]]:
    """Only notes the axis. A loop made here would, once transposed, sum the gradient of a shared input in 16 bits."""
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    first = next(x for x, axis in zip(moved, axes, strict=True) if axis is not None)
    results = _attention.bind(*gathered(moved), call=call._replace(sizes=(len(first), *call.sizes)))
    return [sharded(result, first, spec_of(first)[:1]) for result in results], [0] * len(results)


_attention.def_abstract_eval(_result_types)
_attention.def_impl(_run)
mlir.register_lowering(_attention, mlir.lower_fun(_run))
ad.primitive_jvps[_attention] = _jvp
ad.primitive_transposes[_attention] = _transpose
batching.primitive_batchers[_attention] = _batch
