"""JAX arrays."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from exattn import _native, _operators
from exattn._frameworks.base import Array, Framework, Problem, refuse_masked
from exattn._frameworks.jax import primitive, xla
from exattn._frameworks.jax.sharding import gathered, sharded, spec_of
from exattn._frameworks.numpy import FRAMEWORK as NUMPY


def _seed_words(seed: Array) -> Array:
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    if seed.dtype == np.uint32 and seed.shape in ((2,), (4,)):
        return seed[-2:]
    if not jnp.issubdtype(seed.dtype, jnp.integer) or seed.size != 1:
        raise TypeError(f"seed is {seed.dtype} {seed.shape}; it must be one integer or one key")
    return jnp.stack([seed, seed >> 16 >> 16]).astype(np.uint32).reshape(2)


def constant(array: Array, name: str) -> Array:
    """JAX would wrap NumPy's int64 into 32 bits. No index that large differs from the largest that fits."""
    refuse_masked(array, name)
    is_wide = isinstance(array, np.ndarray) and array.dtype == np.int64
    return jnp.asarray(array.clip(-(2**31), 2**31 - 1) if is_wide else array)


def _refuse() -> NoReturn:
    raise NotImplementedError(
        "of exattn's functions, only attention takes JAX arrays; jax.grad gives its backward pass"
    )


@partial(jax.jit, static_argnums=(0, 1))
def attention(scalars: xla.Scalars, returned: tuple[str, ...], arrays: Problem) -> Problem:
    results = primitive.bind(primitive.Call(scalars), dict.fromkeys(("out", "lse", *returned)), gathered(arrays))
    rows = spec_of(arrays["q"])[:-1]
    lse_rows = _operators.lse_shape((*rows, None), int(dict(scalars).get("layout", _native.BSHD)))
    specs = {"out": rows} | dict.fromkeys(returned, lse_rows)
    return {name: sharded(results[name], results[name], spec) for name, spec in specs.items()}


class JAX(xla.Placeholders, Framework):
    int32 = np.int32

    @property
    def handle(self) -> object:  # type: ignore[override]
        _refuse()

    def is_on_cpu(self, array: Array) -> bool:
        return False

    def draw_seed(self, like: Array) -> NoReturn:
        raise ValueError(
            "dropout needs a seed with JAX arrays, which have no global generator; give a key or an integer"
        )

    def attention(self, problem: Problem, return_lse: bool) -> tuple[Array, ...]:
        if "out" in problem:
            raise ValueError("out is given, but JAX arrays cannot be written; leave it out")
        arrays = {name: constant(x, name) for name, x in problem.items() if isinstance(x, jax.Array | np.ndarray)}
        scalars = {name: value for name, value in problem.items() if name not in arrays}
        shapes = {name: self.empty_like(array) for name, array in arrays.items() if name != "device_seed"} | scalars
        if "device_seed" in arrays:
            arrays["device_seed"], shapes["device_seed"] = _seed_words(arrays["device_seed"]), np.zeros(1, np.int64)
        if "block_mask.bits" in arrays:  # the one array that must be dense
            shapes["block_mask.bits"] = np.empty(arrays["block_mask.bits"].shape, np.int32)
        _operators.add_results(self, shapes, with_lse=True)
        _native.explain(NUMPY.handle, shapes)  # raises now what XLA would report only as it runs
        maxima = ("row_max",) if scalars.pop("return_max", False) else ()
        results = attention(xla.hashable(scalars), ("lse", *maxima) if return_lse else maxima, arrays)
        return results["out"], results.get("lse"), *(results[name] for name in maxima)

    def backward(self, problem: Problem) -> NoReturn:
        _refuse()

    def merge(self, outs: tuple[Array, ...], lses: tuple[Array, ...], layout: int) -> NoReturn:
        _refuse()

    def note_written(self, arrays: Iterable[Array]) -> None:
        """Nothing writes to a JAX array."""

    def device(self, array: Array) -> None:
        return None

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        return jnp.broadcast_to(array, shape)

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def move(self, array: Array, device: object) -> Array:
        return jnp.asarray(array)


FRAMEWORK = JAX()
