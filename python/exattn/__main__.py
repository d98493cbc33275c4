"""`python -m exattn` names the kernels that each device gets, and checks both passes against float64."""

import importlib
import math
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import exattn
from exattn._frameworks.base import Array

_SHAPE = (1, 2, 200, 64)  # (batch, heads, tokens, head size), with tokens that end inside a tile
_OPTIONS: dict[str, Any] = {"causal": True, "layout": "bhsd"}
_TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}  # of an error, as a share of the largest value


class _Device(NamedTuple):
    name: str
    library: Any  # NumPy or PyTorch
    dtype: str
    array: Callable[[Array], Array]  # brings a float64 array of that library to this device and type
    is_gpu: bool = False


def _devices() -> Iterator[_Device]:
    if find_spec("numpy"):
        np = importlib.import_module("numpy")
        yield _Device("cpu", np, "float32", partial(np.asarray, dtype=np.float32))
    if find_spec("torch"):
        torch = importlib.import_module("torch")
        yield _Device("cpu", torch, "float32", partial(torch.asarray, dtype=torch.float32))
        # The count alone includes GPUs whose driver is too old for this PyTorch.
        for ordinal in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            array = partial(torch.asarray, dtype=torch.bfloat16, device=f"cuda:{ordinal}")
            yield _Device(f"cuda:{ordinal} ({torch.cuda.get_device_name(ordinal)})", torch, "bfloat16", array, True)


def _inputs(library: Any) -> list[Array]:
    """q, k, v and d_out in float64, with so few bits that every type holds them exactly."""
    numbers = random.Random(0).choices(range(-128, 129), k=4 * math.prod(_SHAPE))
    return list(library.asarray(numbers, dtype=library.float64).reshape(4, *_SHAPE) / 64)


def _plain_formula(library: Any, q: Array, k: Array, v: Array, d_out: Array) -> list[Array]:
    """out, dq, dk and dv."""
    scale = q.shape[-1] ** -0.5
    weights = library.tril(library.exp(scale * q @ k.swapaxes(-1, -2)))
    weights /= weights.sum(-1)[..., None]
    out = weights @ v
    d_scores = scale * weights * (d_out @ v.swapaxes(-1, -2) - (d_out * out).sum(-1)[..., None])
    return [out, d_scores @ k, d_scores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ d_out]


def _error(library: Any, result: Array, exact: Array) -> float:
    return float(abs(library.asarray(result.tolist(), dtype=exact.dtype) - exact).max() / abs(exact).max())


def _passes(device: _Device) -> bool:
    print(f"{device.name}, {device.dtype}, through {device.library.__name__} {device.library.__version__}")
    inputs = _inputs(device.library)
    try:
        q, k, v, d_out = map(device.array, inputs)
        print("  forward ", exattn.explain(q, k, v, **_OPTIONS).kernel)
        print("  backward", exattn.explain(q, k, v, backward=True, **_OPTIONS).kernel)
        out, lse = exattn.attention(q, k, v, return_lse=True, **_OPTIONS)
        results = [out, *exattn.backward(d_out, q, k, v, out, lse, **_OPTIONS)]
        errors = list(map(partial(_error, device.library), results, _plain_formula(device.library, *inputs)))
    except (ImportError, RuntimeError, ValueError) as refusal:
        # A GPU that has no kernels is a fact about the machine, and the other devices still serve.
        is_unserved = device.is_gpu and isinstance(refusal, NotImplementedError)
        print("  not served:" if is_unserved else "  FAILED:", refusal)
        return is_unserved
    is_close = all(error <= _TOLERANCE[device.dtype] for error in errors)
    listed = ", ".join(f"{name} {error:.1e}" for name, error in zip(("out", "dq", "dk", "dv"), errors, strict=True))
    print(f"  errors   {listed}; {_TOLERANCE[device.dtype]:.0e} is allowed{'' if is_close else ': FAILED'}")
    return is_close


def _main() -> None:
    print("exattn", exattn.__version__, flush=True)
    devices = list(_devices())
    if not devices:
        sys.exit("Nothing was checked, because that needs arrays: pip install numpy, or torch to check GPUs too")
    passed = [_passes(device) for device in devices]
    if not any(device.is_gpu for device in devices):
        print("No GPU was checked: PyTorch", "sees none" if find_spec("torch") else "is needed for that")
    print("The self-check", "passed" if all(passed) else "failed")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    _main()
