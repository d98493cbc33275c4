"""The public functions."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from exattn import _native, _operators
from exattn._block_mask import BlockMask
from exattn._frameworks.base import Array
from exattn._frameworks.registry import framework_of
from exattn._problem import layout_number, normalise

Function = TypeVar("Function", bound=Callable[..., Any])


def _attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: bool = False,
    return_max: bool = False,
    out: Array = None,
    **options: Any,
) -> Any:
    framework = framework_of(q, "q")
    problem = normalise(framework, q, k, v, options, draws_seed=True)
    if out is not None:
        problem["out"] = out
    if return_max:
        problem["return_max"] = 1
    results = framework.attention(problem, return_lse)
    if out is not None:
        framework.note_written([out])
    return results if return_lse else (results[0], results[2]) if return_max else results[0]


def _declares(body: Callable[..., Any]) -> Callable[[Function], Function]:
    """Lends `body` a signature and a docstring. Python then hands it only the keywords that a caller gave."""
    return functools.partial(functools.update_wrapper, body)  # type: ignore[return-value]


@_declares(_attention)
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    offset: int | Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | BlockMask | None = None,
    key_range: tuple[Array | None, Array | None] | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    cu_seqlens: Array | None = None,
    cu_seqlens_k: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    deterministic: bool = True,
    return_lse: bool = False,
    out: Array | None = None,
    page_table: Array | None = None,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    batch_invariant: bool = False,
    key_indices: Array | None = None,
    key_block: int = 1,
    k_tail: Array | None = None,
    v_tail: Array | None = None,
    k_gap: int | None = None,
    v_gap: int | None = None,
    score: Callable[..., Any] | None = None,
    return_max: bool = False,
) -> Any:
    """softmax(scale * q k^T) v, for arrays of PyTorch, JAX, NumPy or CuPy, and differentiable in the first two.

    A row sees the keys that every option keeps. One that sees none gives output 0, LSE -inf and no gradient.

    Args:
        q: (batch, queries, heads, head size), float32, float16, bfloat16, or with 8 bits.
        k: (batch, keys, key heads, head size). Query head h reads key head h // (heads / key heads).
        v: (batch, keys, key heads, value size).
        causal: A row sees no key to the right of its position.
        window: How many keys a row sees to the left and to the right of its position. None or -1 is open.
        offset: Query i stands at key i + offset. An integer or (batch). Default: keys - queries.
        scale: Default: 1 / sqrt(head size).
        softcap: c turns a score s into c * tanh(s / c).
        alibi: Slopes, (heads) or (batch, heads). Adds -slope * |position - key| to the scores.
        sinks: (heads). One more score in each row, whose value is zero.
        bias: Added to the scores. Broadcasts to (batch, heads, queries, keys).
        mask: Boolean, True keeps, and broadcasts likewise; or a BlockMask.
        key_range: (start, end), each broadcasting to (batch, queries). A row keeps start <= key < end.
        q_lengths: (batch). The queries in use; the rest may hold anything.
        kv_lengths: (batch). The keys in use.
        cu_seqlens: (sequences + 1). Where packed (varlen) sequences start and end; q, k and v then have no batch.
        cu_seqlens_k: The same for the keys. Default: cu_seqlens.
        dropout: The share of weights dropped, in [0, 1).
        seed: An integer, one int64 on the device, or a JAX key. Default: drawn from the framework's generator.
        layout: "bhsd" puts the heads before the sequence, in the inputs and the output.
        deterministic: False allows the last bits of dq to differ between runs, which saves Hopper GPUs a
            little time in long sequences.
        return_lse: Also return the natural log of each row's softmax denominator, float32 (batch, heads, queries).
        out: Written in place, at any strides, in q's type or float32. It has no autograd.
        page_table: (batch, pages per sequence), with kv_lengths. k and v are then (pages, page size, key heads, size).
        q_scale, k_scale, v_scale: Multipliers of float8_e4m3fn, float8_e5m2 or int8 inputs. A number, or float32 that
            broadcasts to the input's shape with a last axis of 1, or has one value for each block of 2^n tokens.
            Those of k and v may also have one for each block of 16, 32, 64, ... columns, and be float16, bfloat16 or
            float8_e8m0fnu.
        batch_invariant: A row's bits depend on nothing but its own query, keys and options.
        key_indices: (batch or 1, queries, key heads or 1, count) in either layout. The keys that a token may see, as
            positions in its sequence. -1 names none, and a key that is named twice counts twice.
        key_block: An index n names the keys from n * key_block up to the next block.
        k_tail, v_tail: Further columns of an 8-bit k or v, unscaled, in q's type (bfloat16 if q has 8 bits).
        k_gap, v_gap: So many elements are skipped between two blocks of columns of k_scale or v_scale, as in ggml's
            q8_0. The last axis of k or v counts them too. CPU only.
        score: A function of (score, batch, head, query, key) that gives the new score, after the bias. The last two
            count within a sequence, and -inf hides the key. Tensors that it captures get gradients. PyTorch only.
        return_max: Also return each row's largest score, shaped like the LSE. It has no gradient.

    Returns:
        out, (batch, queries, heads, value size), which is bfloat16 if q has 8 bits. Or a tuple: out, then the LSE and
        the largest scores, as far as they are asked for.
    """


def backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    d_bias: Array | None = None,
    d_sinks: Array | None = None,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """The backward pass without autograd: returns (dq, dk, dv).

    It trusts `out` and `lse`, so with merged ones it gives the share of the gradients that falls to these keys.

    Args:
        d_lse: The gradient of the LSE, if the loss uses it.
        dq, dk, dv: Written in place if given, in q's type or float32.
        d_bias, d_sinks: Computed only if given, and written in place. Each has the shape of its input.
        options: Those of the forward call, but for return_lse and return_max. Dropout needs that call's seed.
    """
    framework = framework_of(q, "q")
    problem = normalise(framework, q, k, v, options)
    if "dropout" in problem and options.get("seed") is None:
        raise ValueError("dropout needs the seed of the forward pass; give the same seed to both")
    problem |= {"out": out, "lse": lse, "d_out": d_out} | ({} if d_lse is None else {"d_lse": d_lse})
    given = zip(_operators.GRADIENT_OF.values(), (dq, dk, dv, d_bias, d_sinks), strict=True)
    buffers = {name: array for name, array in given if array is not None}
    dq, dk, dv, *_ = framework.backward(problem | buffers)
    framework.note_written(buffers.values())
    return dq, dk, dv


def merge(
    outs: Iterable[Array], lses: Iterable[Array], *, layout: Literal["bshd", "bhsd"] = "bshd"
) -> tuple[Array, Array]:
    """Merges attention over separate sets of keys into (out, lse) over all of them. Differentiable in PyTorch.

    Sinks belong to one part only. An infinite LSE, of either sign, means that the row saw none of a part's keys.
    """
    outs, lses = tuple(outs), tuple(lses)
    if not outs:
        raise ValueError("outs is empty; there must be at least one part")
    return framework_of(outs[0], "outs[0]").merge(outs, lses, layout_number(layout))


def check() -> None:
    """Waits for each GPU that exattn has run on, and raises ValueError if a kernel there has met a bad value.

    Kernels make bad lengths, offsets, indices, pages and slots harmless, and report them. Else a later call raises it.
    """
    _native.check()
