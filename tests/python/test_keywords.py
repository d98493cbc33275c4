"""Each keyword in the signatures of `attention` and `backward` arrives in C's fields, by every route.

A new keyword fails here until SAMPLES has a row for it.
"""

import inspect
from contextlib import nullcontext
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import exattn
from adapters import Allocations
from exattn import _native
from exattn._options import OPTIONS

pytestmark = pytest.mark.unguarded


def keywords_of(function):
    return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY}


FORWARD, BACKWARD = keywords_of(exattn.attention), keywords_of(exattn.backward)
RESULTS = ("out", "return_lse", "return_max")  # the keywords that `backward` does not share
GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=GENERATOR)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


class Sample(NamedTuple):
    value: object
    fields: dict | None = None  # default: the value, under the keyword
    beside: dict | None = None  # other arguments that it needs
    has_backward: bool = True


Q, K, V = normal(2, 5, 5, 8), normal(2, 5, 5, 8), normal(2, 5, 5, 8)  # valid in both layouts
PACKED = {"q": Q[0], "k": K[0], "v": V[0]}
MASK, STARTS, ENDS = normal(2, 1, 5, 5) > -0.5, integers([[1], [0]]), integers([[4], [3]])
INDICES = torch.randint(-1, 5, (2, 5, 5, 3), generator=GENERATOR, dtype=torch.int32)
TILED = exattn.BlockMask.from_dense(MASK)
TILED_FIELDS = {f"block_mask.{name}": getattr(TILED, f"_{name}") for name in ("queries", "keys", "tiles", "bits")}


def scales_of(name):
    beside = {"k": K.bfloat16(), "v": V.bfloat16()} if name == "q" else {}
    beside[name] = (normal(2, 5, 5, 8) * 20).to(torch.int8)
    number = Sample(0.125, {f"{name}_scale": torch.tensor([0.125])}, beside, False)
    return [Sample(normal(2, 5, 5, 1).abs() / 20, None, beside, False), number]


def tail_of(name):
    beside = {"q": normal(2, 5, 5, 24)} if name == "k" else {}
    beside |= {name: (normal(2, 5, 5, 16) * 20).to(torch.int8), f"{name}_scale": 0.05}
    return [Sample(normal(2, 5, 5, 8), None, beside, False)]


def gap_of(name):
    beside = {"q": normal(2, 5, 5, 32)} if name == "k" else {}
    beside |= {name: (normal(2, 5, 5, 34) * 20).to(torch.int8), f"{name}_scale": normal(2, 5, 5, 2) / 20}
    return [Sample(2, None, beside, False)]


SAMPLES = {
    "causal": [Sample(True, {"causal": 1})],
    "window": [Sample((2, None), {"window[0]": 2, "window[1]": -1}), Sample((0, 1), {"window[0]": 0, "window[1]": 1})],
    "offset": [Sample(0), Sample(offsets := integers([1, -1]), {"sequence_offsets": offsets}, {"causal": True})],
    "scale": [Sample(0.5), Sample(0.0)],
    "softcap": [Sample(1.5)],
    "alibi": [Sample(normal(2, 5).abs())],
    "sinks": [Sample(normal(5))],
    "bias": [Sample(normal(2, 1, 5, 5))],
    "mask": [Sample(MASK), Sample(TILED, TILED_FIELDS)],
    "key_range": [Sample((STARTS, ENDS), {"key_start": STARTS, "key_end": ENDS})],
    "q_lengths": [Sample(integers([3, 4]))],
    "kv_lengths": [Sample(integers([4, 2]))],
    "cu_seqlens": [Sample(integers([0, 2, 5]), None, PACKED)],
    "cu_seqlens_k": [Sample(integers([0, 4, 5]), None, PACKED | {"cu_seqlens": integers([0, 2, 5])})],
    "dropout": [Sample(0.25, None, {"seed": 1})],
    "seed": [
        Sample(2**64 - 2, None, {"dropout": 0.25}),
        Sample(seed := torch.tensor([9]), {"device_seed": seed}, {"dropout": 0.25}),
    ],
    "layout": [Sample("bhsd", {"layout": _native.BHSD})],
    "deterministic": [Sample(False, {"nondeterministic": 1})],
    "return_lse": [Sample(True, {"lse": exattn.attention(Q, K, V, return_lse=True)[1]}, None, False)],
    "out": [Sample(torch.empty(Q.shape), None, None, False)],
    "page_table": [Sample(integers([[1], [0]]), None, {"kv_lengths": integers([4, 2])}, False)],
    "q_scale": scales_of("q"),
    "k_scale": scales_of("k"),
    "v_scale": scales_of("v"),
    "batch_invariant": [Sample(True, {"batch_invariant": 1})],
    "key_indices": [Sample(INDICES), Sample(INDICES[:1, :, :1])],
    "key_block": [Sample(2, None, {"key_indices": INDICES // 2})],
    "k_tail": tail_of("k"),
    "v_tail": tail_of("v"),
    "k_gap": gap_of("k"),
    "v_gap": gap_of("v"),
    "score": [Sample(lambda s, b, h, i, j: s * 2, {"score.tables": ()})],
    "return_max": [Sample(True, {"row_max": exattn.attention(Q, K, V, return_max=True)[1]}, None, False)],
    # Those of `backward` alone.
    "d_lse": [Sample(normal(2, 5, 5))],
    "dq": [Sample(torch.empty(Q.shape))],
    "dk": [Sample(torch.empty(K.shape))],
    "dv": [Sample(torch.empty(V.shape))],
    "d_bias": [Sample(torch.empty(5, 5), None, {"bias": normal(5, 5)})],
    "d_sinks": [Sample(torch.empty(5), None, {"sinks": normal(5)})],
}


def calls_with(keyword):
    """The arguments, the fields that they must give, and whether there is a backward pass."""
    for value, fields, beside, has_backward in SAMPLES[keyword]:
        arguments = {"q": Q, "k": K, "v": V} | (beside or {}) | {keyword: value}
        yield arguments, fields or {keyword: value}, has_backward


@pytest.fixture
def passes(monkeypatch):
    """The fields of each pass that C has taken."""
    found, attend = [], _native.attend

    def spy(handle, fields, *rest):
        attend(handle, fields, *rest)
        found.append(dict(fields))

    monkeypatch.setattr(_native, "attend", spy)
    return found


def assert_arrived(expected, fields):
    for name, value in expected.items():
        assert name in fields
        assert torch.equal(torch.as_tensor(fields[name]), value) if torch.is_tensor(value) else fields[name] == value


def route(name):
    return Allocations() if name == "dispatcher" else nullcontext()


def refused_outside_pytorch(keyword, way):
    is_refused = keyword == "score" and way in ("numpy", "jax")
    return pytest.raises(NotImplementedError, match=r"score .* only PyTorch") if is_refused else nullcontext()


def to_numpy(x):
    return x.float().numpy().astype(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def for_route(name, arguments):
    return tree_map_only(torch.Tensor, to_numpy, arguments) if name == "numpy" else arguments


def test_the_table_has_the_keywords_of_the_signature():
    listed = {option.keyword.partition("[")[0].partition(".")[0] for option in OPTIONS.values() if option.keyword}
    assert listed == FORWARD.keys() - {*RESULTS, "score"}  # a function, which becomes steps and tables


def test_the_defaults_of_the_signature_give_no_field(passes):
    exattn.attention(Q, K, V, **FORWARD)
    assert [set(fields) for fields in passes] == [{"q", "k", "v", "out"}]


@pytest.mark.parametrize("name", ["casual", "sequence_offsets", "window[0]", "nondeterministic", "out_rest", "lse"])
@pytest.mark.parametrize("value", [None, 1])
def test_other_keywords_are_refused(name, value):
    with pytest.raises(TypeError, match="is not among the options"):
        exattn.attention(Q, K, V, **{name: value})


@pytest.mark.parametrize("way", ["eager", "dispatcher", "numpy"])
@pytest.mark.parametrize("keyword", FORWARD)
def test_forward(passes, keyword, way):
    for arguments, expected, _ in calls_with(keyword):
        given = for_route(way, arguments)
        with route(way), refused_outside_pytorch(keyword, way):
            exattn.attention(**given)
            assert_arrived(expected, passes.pop())


@pytest.mark.parametrize("way", ["eager", "dispatcher"])
@pytest.mark.parametrize("keyword", [name for name in FORWARD if name not in RESULTS])
def test_autograd(passes, keyword, way):
    for arguments, expected, has_backward in calls_with(keyword):
        name = next(name for name in "qkv" if arguments[name].is_floating_point())
        arguments[name] = arguments[name].clone().requires_grad_()
        with route(way), nullcontext() if has_backward else pytest.raises(NotImplementedError, match="no backward"):
            exattn.attention(**arguments).sum().backward()
            assert "d_out" in passes[-1]
            assert_arrived(expected, passes.pop())
            assert_arrived(expected, passes.pop())


@pytest.mark.parametrize("way", ["eager", "dispatcher", "numpy"])
@pytest.mark.parametrize("keyword", [name for name in FORWARD | BACKWARD if name not in RESULTS])
def test_backward(passes, keyword, way):
    for arguments, expected, has_backward in calls_with(keyword):
        out, lse = exattn.attention(**{n: x for n, x in arguments.items() if n not in BACKWARD}, return_lse=True)
        given = for_route(way, arguments | {"d_out": out.cos(), "out": out, "lse": lse})
        refusal = pytest.raises(NotImplementedError, match="backward")
        with route(way), refused_outside_pytorch(keyword, way) if has_backward else refusal:
            exattn.backward(**given)
            assert_arrived(expected, passes.pop())


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("keyword", [name for name in FORWARD if name not in RESULTS])
def test_vmap(passes, keyword, is_mapped):
    for arguments, expected, _ in calls_with(keyword):
        names = ["v", keyword] if is_mapped and torch.is_tensor(arguments[keyword]) else ["v"]
        other = {n: arguments[n] if n.startswith("cu_") else arguments[n].flip(0) for n in names}
        each = [exattn.attention(**arguments | changes) for changes in ({}, other)]
        mapped = {name: torch.stack([arguments[name], x]) for name, x in other.items()}
        found = torch.vmap(lambda mapped, arguments=arguments: exattn.attention(**arguments | mapped))(mapped)
        assert expected.keys() <= passes[-1].keys()
        assert_close(found, torch.stack(each))


@pytest.mark.parametrize("keyword", FORWARD)
def test_explain_gives_each_shape_a_type_that_c_takes(monkeypatch, keyword):
    seen, explain = [], _native.explain
    monkeypatch.setattr(_native, "explain", lambda *given: (seen.append(given[1]), explain(*given))[1])
    for arguments, expected, _ in calls_with(keyword):
        if arguments[keyword] is not TILED:  # which has no form as a shape
            is_scaled = keyword.endswith(("_scale", "_tail", "_gap"))
            types = {"dtype": "int8" if keyword == "q_scale" else "float32", "kv_dtype": "int8" if is_scaled else None}
            exattn.explain(**tree_map_only(torch.Tensor, lambda x: tuple(x.shape), arguments), **types)
            assert expected.keys() <= seen.pop().keys()


@pytest.mark.parametrize("keyword", [name for name in FORWARD if name != "out"])
def test_jax(monkeypatch, keyword):
    jax = pytest.importorskip("jax")
    passes, ffi_call = [], jax.ffi.ffi_call

    def spy(*target):
        def call(*operands, fields):
            passes.append({word.partition("=")[0] for word in fields.split()})
            return ffi_call(*target)(*operands, fields=fields)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", spy)
    for arguments, expected, has_backward in calls_with(keyword):
        jax.clear_caches()
        q = arguments.pop("q")
        with jax.default_device(jax.devices("cpu")[0]), refused_outside_pytorch(keyword, "jax"):
            given = tree_map_only(torch.Tensor, lambda x: jax.numpy.asarray(to_numpy(x)), arguments)

            def attend(q, given=given):
                return exattn.attention(q, **given)

            found = jax.tree.leaves(attend(jax.numpy.asarray(q.numpy())))
            assert expected.keys() <= passes[-1]
            ours = jax.tree.leaves(exattn.attention(q, **arguments))
            assert all(np.array_equal(np.asarray(a, np.float32), b.float()) for a, b in zip(found, ours, strict=True))
            if has_backward:
                jax.grad(lambda q, attend=attend: attend(q).sum())(jax.numpy.asarray(q.numpy()))
                assert expected.keys() | {"d_out"} <= passes[-1]
