"""Memory that shows when it is left unwritten, or written past."""

import math

import numpy as np
import torch

from exattn._frameworks import base
from exattn._frameworks.numpy import FRAMEWORK as NUMPY
from exattn._frameworks.pytorch.framework import FRAMEWORK as TORCH

ZONE = 4096  # bytes on each side
POISON = 0xFF  # NaN in every floating type, and -1 in every integer


class Guards:
    def __init__(self):
        self.zones = []
        self.filling = POISON

    def allocate(self, shape, strides, dtype, device):
        """For strides that leave no gaps."""
        buffer = torch.full((math.prod(shape) * dtype.itemsize + 2 * ZONE,), POISON, dtype=torch.uint8, device=device)
        if self.filling != POISON:
            buffer[ZONE:-ZONE] = self.filling
        self.zones.append((f"{dtype} {tuple(shape)}", buffer[:ZONE], buffer[-ZONE:]))
        tensor = torch.empty(0, dtype=dtype, device=device)
        return tensor.set_(buffer.untyped_storage(), ZONE // dtype.itemsize, tuple(shape), strides)

    def empty(self, like, shape, dtype):
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return self.allocate(shape, strides, dtype, like.device)

    def copy(self, tensor):
        return self.empty(tensor, tensor.shape, tensor.dtype).copy_(tensor)

    def install(self, monkeypatch):
        """Takes over every result and workspace that exattn allocates."""
        torch_like, numpy_like = TORCH.empty_like, NUMPY.empty_like

        def guarded_like(like):
            return self.allocate(like.shape, torch_like(like).stride(), like.dtype, like.device)

        def poisoned(array):
            array[...] = -1 if array.dtype.kind in "iub" else np.nan
            return array

        monkeypatch.setattr(base, "_MOST_KEPT_WORDS", 0)
        monkeypatch.setattr(TORCH, "empty", self.empty)
        monkeypatch.setattr(TORCH, "empty_output", lambda q: self.empty(q, q.shape, q.dtype))
        monkeypatch.setattr(TORCH, "empty_like", guarded_like)
        monkeypatch.setattr(NUMPY, "empty", lambda like, shape, dtype: poisoned(np.empty(shape, dtype)))
        monkeypatch.setattr(NUMPY, "empty_like", lambda like: poisoned(numpy_like(like)))

    def check(self):
        zones, self.zones = self.zones, []
        for number, (what, before, after) in enumerate(zones):
            touched = (torch.cat([before, after]) != POISON).nonzero().flatten().tolist()
            assert not touched, (
                f"allocation {number} of this test, {what}: {len(touched)} bytes were written outside it, from "
                f"{touched[0] - ZONE} to {touched[-1] - ZONE} (below 0 is before its start; 0 is its end)"
            )
