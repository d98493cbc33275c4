"""How the attention operator returns `out_rest`, though saved programs fix its results at two.

With `rest_type`, the second has that type and one more axis. A row holds the bits of its LSE, and from word 4 its rest.
"""

import torch
from torch import Tensor

from exattn import _native, _operators
from exattn._frameworks.base import Problem

_FIRST_WORD = 4  # so that the rest is aligned


def word_type() -> torch.dtype:
    """A search for NaNs would find some among floats. But torch.func can neither map nor derive a view of integers."""
    return torch.float32 if torch._C._are_functorch_transforms_active() else torch.int32


def lse_in(words: Tensor) -> Tensor:
    return words[..., 0] if words.is_floating_point() else words[..., 0].view(torch.float32)


def allocate(problem: Problem, dtype: torch.dtype) -> Tensor:
    out: Tensor = problem["out"]
    rows = _operators.lse_shape(out.shape, problem.get("layout", _native.BSHD))
    return out.new_empty((*rows, _FIRST_WORD + (out.shape[-1] + 15) // 16 * 4), dtype=dtype)


def unpacked(problem: Problem, words: Tensor) -> Tensor:
    if words.dtype == torch.int8:  # it was saved in this form
        return words
    rest = words[..., _FIRST_WORD:].view(torch.int8)[..., : problem["out"].shape[-1]]
    return rest if problem.get("layout") == _native.BHSD else rest.transpose(-3, -2)


def as_saved(problem: Problem, words: Tensor) -> Tensor:
    """As an eager call saves it, since checkpointing may repeat one through the dispatcher. A graph keeps the words."""
    return unpacked(problem, words) if type(words) is Tensor and words.dtype == torch.int32 else words
