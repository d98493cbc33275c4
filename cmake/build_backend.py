"""scikit-build-core's backend, which also asks for NVIDIA's compiler wheels where they would be of use.

The Makefile imports this module for the same decisions, before anything is installed.
"""

import ctypes
import os
import re
import shutil
import subprocess
import tomllib
from importlib import import_module
from pathlib import Path


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def has_nvcc() -> bool:
    """Whether nvcc.cmake would find a toolkit."""
    for folder in (None, f"{os.environ.get('CUDA_HOME', '')}/bin", "/usr/local/cuda/bin"):
        if nvcc := shutil.which("nvcc", path=folder):
            release = re.search(r"release (\d+)\.(\d+)", subprocess.check_output([nvcc, "--version"], text=True))
            if release and (int(release[1]), int(release[2])) >= (12, 9):
                return True
    return False


def compiler_wheels(config_settings: dict[str, str] | None = None) -> list[str]:
    """EXATTN_CUDA=ON needs no driver, so a machine without a GPU can build a wheel for one that has it."""
    cuda = (config_settings or {}).get("cmake.define.EXATTN_CUDA", "AUTO")
    wants_kernels = has_driver() if cuda == "AUTO" else cuda.upper() in ("ON", "TRUE", "YES", "Y", "1")
    if not wants_kernels or has_nvcc():
        return []
    return tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]["nvcc"]


def get_requires_for_build_wheel(config_settings=None):
    return __getattr__("get_requires_for_build_wheel")(config_settings) + compiler_wheels(config_settings)


def get_requires_for_build_editable(config_settings=None):
    return __getattr__("get_requires_for_build_editable")(config_settings) + compiler_wheels(config_settings)


def __getattr__(hook: str):
    if hook.startswith("_"):
        raise AttributeError(hook)
    return getattr(import_module("scikit_build_core.build"), hook)
