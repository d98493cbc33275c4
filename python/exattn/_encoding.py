"""The public functions that write rows: into a cache, or quantized."""

from typing import Any, Literal

from exattn import _native
from exattn._frameworks.base import Array, plain_number, refuse_gradients
from exattn._frameworks.registry import framework_of
from exattn._problem import layout_number, scale_fields

_EIGHT_BITS = ("float8_e4m3fn", "float8_e5m2", "int8")


def append(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    slots: Array,
    *,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    interleaved: bool = False,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    compute_scales: bool = False,
    layout: Literal["bshd", "bhsd"] = "bshd",
) -> None:
    """Writes new keys and values into a plain or paged cache, in the cache's type. It has no autograd.

    Args:
        k, v: (batch, tokens, heads, size) or (tokens, heads, size), floating. v and v_cache may both be None.
        k_cache, v_cache: (pages, page size, heads, size), or (batch, capacity, heads, size). Floating, or with 8 bits.
        slots: (batch, tokens) or (tokens). Slot s is row s % page size of page s // page size; -1 skips the token.
        cos, sin: (positions, pairs). A rotary embedding (RoPE) rotates the first 2 * pairs columns of k.
        positions: Each token's row of cos and sin. Broadcasts to the shape of slots.
        interleaved: Columns 2i and 2i + 1 rotate together. Default: i and i + pairs.
        k_scale, v_scale: Those of an 8-bit cache, as `attention` takes them. New rows are divided by them.
        compute_scales: Write each new row's scale, so that its largest element fills the type. The scales then have
            their cache's shape with a last axis of 1.
        layout: "bhsd" puts the heads before the tokens, in every argument.
    """
    framework = framework_of(k, "k")
    arrays = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    arrays |= {"cos": cos, "sin": sin, "positions": positions}
    arrays |= scale_fields(framework, k, k_scale=k_scale, v_scale=v_scale)
    refuse_gradients(arrays, "a cache")
    framework.append(arrays, layout_number(layout), interleaved, compute_scales)
    written = ("k_cache", "v_cache", "k_scale", "v_scale") if compute_scales else ("k_cache", "v_cache")
    framework.note_written(arrays[name] for name in written if arrays.get(name) is not None)


def _scales_shape(shape: tuple[int, ...], per: str | int, layout: int) -> tuple[int, ...]:
    """Cut from x's shape whatever its rank, so that it is C that refuses a wrong one."""
    rows, heads = (-2, -3) if layout == _native.BHSD else (-3, -2)
    block = 1 if per == "token" else per
    if per in ("tensor", "head"):
        return tuple(n if per == "head" and axis == heads else 1 for axis, n in enumerate(shape, -len(shape)))
    if isinstance(block, int) and block > 0 and block & (block - 1) == 0:
        return (*(-(-n // block) if axis == rows else n for axis, n in enumerate(shape[:-1], -len(shape))), 1)
    raise ValueError(f"per is {per!r}; it must be 'tensor', 'head', 'token', or a power of two: the tokens in a block")


def _type_name(dtype: object) -> str:
    return getattr(dtype, "__name__", str(dtype))


def quantize(
    x: Array,
    dtype: Any,
    *,
    per: Literal["tensor", "head", "token"] | int = "token",
    hadamard: bool = False,
    layout: Literal["bshd", "bhsd"] = "bshd",
) -> tuple[Array, Array]:
    """Returns x in 8 bits, and the float32 scales that `attention` takes with it. It has no autograd.

    Args:
        x: (batch, tokens, heads, size) or (tokens, heads, size), floating.
        dtype: The framework's float8_e4m3fn, float8_e5m2 or int8.
        per: What has one scale: the tensor, a head, or in each sequence and head, a token or a block of so many.
        hadamard: First spread outliers over each row by a fixed rotation. Do it to both q and k, and not to v.
        layout: "bhsd" puts the heads before the tokens.
    """
    framework, number = framework_of(x, "x"), layout_number(layout)
    refuse_gradients({"x": x}, "quantize")
    prefix = _type_name(framework.float32).removesuffix("float32")
    if _type_name(dtype) not in [prefix + name for name in _EIGHT_BITS]:
        raise TypeError(f"dtype is {dtype!r}; it must be the framework's float8_e4m3fn, float8_e5m2 or int8")
    scales = framework.empty(x, _scales_shape(tuple(x.shape), plain_number(per), number), framework.float32)
    out = framework.empty(x, x.shape, dtype)
    framework.quantize(x, out, scales, number, hadamard)
    return out, scales
