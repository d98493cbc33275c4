"""The back ends that this machine has, all usable in one process."""

import contextlib
import functools
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from dataclasses import dataclass
from types import ModuleType
from unittest import mock

import numpy as np
import torch

from exattn import _native
from exattn._frameworks.numpy import FRAMEWORK as NUMPY
from exattn._frameworks.pytorch.framework import FRAMEWORK as TORCH

PAIRED = ("amx", "avx512_bf16")  # they take bfloat16 alone, and leave other types to avx512
INSTRUCTION_SETS = (
    ("neon", "plain") if platform.machine() in ("aarch64", "arm64") else ("avx512", "avx2", "plain", *PAIRED)
)
# The GPU's own choice, and the portable kernels with the tiles of two chips. Hopper's float32 kernels are sm_80's.
GPUS = {
    "cuda": (torch.bfloat16, torch.float16),
    "sm_80": (torch.float32, torch.bfloat16, torch.float16),
    "sm_86": (torch.float32, torch.bfloat16, torch.float16),
}


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    dtypes: tuple[torch.dtype, ...]
    extension: ModuleType

    def activate(self, monkeypatch):
        for function in ("attend", "explain", "merge", "build_block_mask", "append", "quantize", "check"):
            monkeypatch.setattr(_native, function, getattr(self.extension, function))
        monkeypatch.setattr(NUMPY, "handle", self.extension.numpy_framework(np.ndarray))
        monkeypatch.setattr(TORCH, "handle", self.extension.torch_framework(torch.Tensor))


def collect_reports(patch):
    """Waits after each call, and takes what the GPU has reported. `patch` is like setattr."""
    found = []

    def call_and_check(function, *arguments):
        function(*arguments)
        try:
            _native.check()
        except ValueError as report:
            found.append(str(report))

    for name in ("attend", "append"):
        patch(_native, name, functools.partial(call_and_check, getattr(_native, name)))
    return found


@contextlib.contextmanager
def _own_extension(**settings):
    """The library reads its settings once, so each back end gets a copy of the extension to itself."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, settings), mock.patch.dict(sys.modules):
        spec = importlib.util.spec_from_file_location(_native.__name__, shutil.copy(_native.__file__, folder))
        yield importlib.util.module_from_spec(spec)


def _cpu(instruction_set):
    with _own_extension(EXATTN_CPU=instruction_set) as extension:
        tensors = {name: np.zeros((1, 1, 1, 1), np.float32) for name in ("q", "k", "v", "out")}
        extension.explain(extension.numpy_framework(np.ndarray), tensors)
    dtypes = (torch.bfloat16,) if instruction_set in PAIRED else (torch.float32, torch.bfloat16, torch.float16)
    return Backend(instruction_set, "cpu", dtypes, extension)


def _cuda(name):
    if not torch.cuda.is_available():
        raise NotImplementedError("PyTorch sees no CUDA device")
    tensors = {name: torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda") for name in ("q", "k", "v", "out")}
    with contextlib.nullcontext(_native) if name == "cuda" else _own_extension(EXATTN_GPU=name) as extension:
        extension.explain(extension.torch_framework(torch.Tensor), tensors)
    return Backend(name, "cuda", GPUS[name], extension)


@functools.cache
def survey():
    """The back ends that work here, and for each of the others the reason."""
    present, missing = [], {}
    for name in (*INSTRUCTION_SETS, *GPUS):
        try:
            present.append(_cuda(name) if name in GPUS else _cpu(name))
        except NotImplementedError as reason:
            missing[name] = str(reason)
    return present, missing
