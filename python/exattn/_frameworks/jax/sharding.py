"""Where arrays lie on a mesh. A pass takes whole arrays, which all vary along the same axes of shard_map."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from exattn._frameworks.base import Array


def varying_axes(array: Array) -> frozenset[Any]:
    """Those of shard_map along which the array differs."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def varying(array: Array, axes: frozenset[Any]) -> Array:
    missing = axes - varying_axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def sharded(array: Array, like: Array, spec: Sequence[Any] = ()) -> Array:
    """Over the explicit axes of `like`'s mesh, which are part of an array's type. By default each device holds all."""
    mesh = jax.typeof(like).sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec))) if mesh.explicit_axes else array


def gathered(arrays: Any) -> Any:
    """A tree of arrays as a pass takes them. JAX then sums a shared one's gradient, and shards each like its input."""
    leaves = jax.tree.leaves(arrays)
    axes = frozenset().union(*map(varying_axes, leaves))
    like = max(leaves, key=lambda array: len(jax.typeof(array).sharding.mesh.explicit_axes))
    return jax.tree.map(lambda array: varying(sharded(array, like), axes), arrays)


def spec_of(array: Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(array).sharding.spec)
