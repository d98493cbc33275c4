"""A bad argument gets an exception that names it, and no output is touched."""

import numpy as np
import pytest
import torch

import exattn


def bad_calls(new):
    """(exception, what its message names, changed arguments). The good call has 2 x 8 queries and 2 x 10 keys."""
    packed = {"q": new(16, 4, 16), "k": new(20, 2, 16), "v": new(20, 2, 16), "out": new(16, 4, 16)}
    shared, whole = new(2, 10, 4, 16), torch.int32
    return [
        (ValueError, "q", {"q": new(8, 16)}),
        (ValueError, "q", {"q": new()}),
        (ValueError, "q", {"q": new(1, 2, 8, 4, 16)}),
        (ValueError, "k", {"k": new(1, 1, 1, 2, 10, 2, 16)}),
        (ValueError, "v", {"v": new()}),
        (ValueError, "q", packed),
        (TypeError, "q", {"q": new(2, 8, 4, 16, dtype=torch.float64)}),
        (TypeError, "q", {"q": new(2, 8, 4, 16, dtype=whole)}),
        (TypeError, "k", {"k": new(2, 10, 2, 16, dtype=torch.float16)}),
        (TypeError, "k", {"k": new(2, 10, 2, 16, dtype=torch.float8_e4m3fnuz)}),
        (TypeError, "q", {"q": [[1.0]]}),
        (TypeError, "k", {"k": None}),
        (TypeError, "v", {"v": np.zeros((2, 10, 2, 16), np.float32)}),
        (ValueError, "k", {"k": new(2, 10, 2, 16).to("meta")}),
        (ValueError, "mask", {"mask": torch.ones(8, 10, dtype=torch.bool).to_sparse()}),
        (ValueError, "k", {"k": new(3, 10, 2, 16)}),
        (ValueError, "k", {"k": new(2, 10, 2, 24)}),
        (ValueError, "v", {"v": new(2, 11, 2, 16)}),
        (ValueError, "v", {"v": new(2, 10, 4, 16)}),
        (ValueError, "k", {"k": new(2, 10, 3, 16), "v": new(2, 10, 3, 16)}),
        (ValueError, "k", {name: new(2, 1, 2, 16).expand(2, 2**40, 2, 16) for name in "kv"}),
        (ValueError, "out", {"out": new(2, 4, 8, 16)}),
        (TypeError, "out", {"out": new(2, 8, 4, 16, dtype=torch.float16)}),
        (ValueError, "out", {"out": new(1, 8, 4, 16).expand(2, 8, 4, 16)}),
        (ValueError, "out", {"q": shared[:, :8], "out": shared[:, 2:]}),
        (ValueError, "layout", {"layout": "sbhd"}),
        (ValueError, "scale", {"scale": float("nan")}),
        (TypeError, "scale", {"scale": "1"}),
        (TypeError, "scale", {"scale": new()}),
        (ValueError, "window", {"window": (-1, -3), "causal": True}),
        (TypeError, "window", {"window": 128}),
        (TypeError, "window", {"window": (1.5, 0)}),
        (ValueError, "window", {"window": (2**70, 0)}),
        (ValueError, "offset", {"offset": 2**40}),
        (ValueError, "offset", {"offset": new(3, dtype=whole)}),
        (ValueError, "softcap", {"softcap": -1.0}),
        *((ValueError, "dropout", {"dropout": share}) for share in (-0.1, 1.0, float("nan"))),
        (ValueError, "seed", {"dropout": 0.1, "seed": -1}),
        (TypeError, "seed", {"dropout": 0.1, "seed": new(1)}),
        (ValueError, "alibi", {"alibi": new(3)}),
        (ValueError, "sinks", {"sinks": new(2)}),
        (ValueError, "bias", {"bias": new(2, 2, 8, 10)}),
        (ValueError, "mask", {"mask": new(10, 8, dtype=torch.bool)}),
        (TypeError, "bias.*mask", {"bias": new(8, 10, dtype=torch.bool)}),
        (TypeError, "mask.*bias", {"mask": new(8, 10)}),
        (TypeError, "key_range", {"key_range": new(2, 8, dtype=whole)}),
        (ValueError, "key_range", {"key_range": (None, new(2, 10, dtype=whole))}),
        (TypeError, "kv_lengths", {"kv_lengths": [10, 10]}),
        (TypeError, "kv_lengths", {"kv_lengths": new(2)}),
        (ValueError, "kv_lengths", {"kv_lengths": new(3, dtype=whole)}),
        (ValueError, "q_lengths", {"q_lengths": new(2, dtype=whole), "causal": True}),
        (ValueError, "q", {"cu_seqlens": new(3, dtype=whole)}),
        (ValueError, "cu_seqlens_k", {"cu_seqlens_k": new(3, dtype=whole)}),
        (ValueError, "cu_seqlens_k", packed | {"cu_seqlens": new(3, dtype=whole), "cu_seqlens_k": new(4, dtype=whole)}),
        (ValueError, "mask", {"mask": exattn.BlockMask.from_dense(new(8, 11, dtype=torch.bool))}),
    ]


def test_each_bad_argument_is_named(backend):
    def new(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, device=backend.device).to(dtype)

    good = {"q": new(2, 8, 4, 16), "k": new(2, 10, 2, 16), "v": 2 * new(2, 10, 2, 16), "out": new(2, 8, 4, 16)}
    for exception, named, changes in bad_calls(new):
        arguments = good | changes
        with pytest.raises(exception, match=rf"\b{named}\b"):
            exattn.attention(**arguments)
        assert (arguments["out"] == 1).all(), f"out was touched by the call with a bad {named}"
        if "out" not in changes:
            with pytest.raises(exception, match=rf"\b{named}\b"):
                exattn.attention(**arguments | {"out": None}, return_lse=True)
    assert (exattn.attention(**good) == 2).all()


ARRAY = np.ones((1, 4, 2, 8), np.float32)


@pytest.mark.parametrize(
    ("exception", "message", "changes"),
    [
        (TypeError, "q has type float64", {"q": ARRAY.astype(float)}),
        (TypeError, "k has type float32, but must be float16, float8_e4m3fn, ", {"q": ARRAY.astype(np.float16)}),
        (TypeError, "k has type >f4", {"k": ARRAY.astype(">f4")}),
        (TypeError, "k has type datetime64", {"k": np.zeros(ARRAY.shape, "M8[s]")}),
        (TypeError, "k must be a NumPy array", {"k": torch.from_numpy(ARRAY)}),
        (ValueError, "out is read-only", {"out": np.broadcast_to(ARRAY.copy(), ARRAY.shape)}),
        (ValueError, "v has a stride", {"v": np.zeros(ARRAY.shape, "f4,u1")["f0"]}),
        (ValueError, "v .* aligned", {"v": np.zeros(257, np.uint8)[1:].view(np.float32).reshape(ARRAY.shape)}),
        (ValueError, "out .*overlap", {"out": ARRAY}),
    ],
)
def test_bad_numpy_arrays(exception, message, changes):
    with pytest.raises(exception, match=message):
        exattn.attention(**dict.fromkeys("qkv", ARRAY) | changes)


@pytest.mark.parametrize(
    ("exception", "message", "changes"),
    [
        (ValueError, "d_out", {"d_out": ARRAY[:, :3]}),
        (TypeError, "lse", {"lse": None}),
        (TypeError, "v must be", {"v": None}),
        (ValueError, "dq .*overlap", {"dq": ARRAY}),
        (ValueError, "dk is read-only", {"dk": np.broadcast_to(ARRAY.copy(), ARRAY.shape)}),
        (ValueError, "d_bias", {"d_bias": np.zeros((4, 4), np.float32)}),
        (ValueError, "seed", {"dropout": 0.5}),
        (TypeError, "^is_causal is not among", {"is_causal": True}),
    ],
)
def test_bad_arguments_to_backward(exception, message, changes):
    good = dict.fromkeys(("d_out", "q", "k", "v", "out"), ARRAY) | {"lse": np.ones((1, 2, 4), np.float32)}
    with pytest.raises(exception, match=message):
        exattn.backward(**good | changes)


def test_an_interruption_while_reading_a_number_is_passed_on():
    class Interrupted:
        def __float__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        exattn.attention(ARRAY, ARRAY, ARRAY, scale=Interrupted())


@pytest.mark.parametrize("start", ["", "a"])
def test_a_message_may_be_cut_inside_a_character(start):
    with pytest.raises(ValueError, match=r"^device"):
        exattn.explain(ARRAY, ARRAY, ARRAY, device=start + "é" * 600)
