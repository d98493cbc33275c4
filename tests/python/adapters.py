"""What the tests of the adapters share."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from checking import difference, rounding_step
from exattn import _native


def working_type(backend):
    return torch.float32 if backend.device == "cpu" else torch.bfloat16


def count_calls(monkeypatch):
    """A list that gains "forward" or "backward" with each pass."""
    calls, attend = [], _native.attend

    def spy(handle, problem, *rest):
        calls.append("backward" if "d_out" in problem else "forward")
        attend(handle, problem, *rest)

    monkeypatch.setattr(_native, "attend", spy)
    return calls


class Allocations(TorchDispatchMode):
    """Notes the bytes of the largest tensor that an operator makes."""

    largest = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        old = {x.untyped_storage().data_ptr() for x in tree_leaves((arguments, keywords)) if torch.is_tensor(x)}
        for x in tree_leaves(result):
            if torch.is_tensor(x) and x.untyped_storage().data_ptr() not in old:
                self.largest = max(self.largest, x.untyped_storage().nbytes())
        return result


def assert_within_bound(name, found, plain, exact, times=2):
    """The error may be some times that of the plain way in the same type, plus a rounding step."""
    assert found.shape == exact.shape, name
    error, plain_error = (difference(result, exact.double()).max() for result in (found, plain))
    bound = times * plain_error + rounding_step(found.dtype) * exact.nan_to_num(0, 0, 0).abs().max()
    assert error <= bound, f"{name} is off by {error:.3g}, the plain way by {plain_error:.3g}"


def assert_as_exact(ours, plain, inputs, backward=True, **options):
    """Compares the output, and the gradient of each input, with `plain` in float64."""

    def run(function, dtype):
        leaves = [t.detach().to(dtype).requires_grad_(backward) for t in inputs]
        out = function(*leaves, **options)
        d_out = torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(inputs[0].dtype).to(dtype)
        return [out.detach(), *(torch.autograd.grad(out, leaves, d_out) if backward else ())]

    results = run(ours, inputs[0].dtype), run(plain, inputs[0].dtype), run(plain, torch.float64)
    for number, (found, yardstick, exact) in enumerate(zip(*results, strict=True)):
        assert_within_bound(f"gradient {number}" if number else "out", found, yardstick, exact, 3 if number else 2)
