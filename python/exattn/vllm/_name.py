"""The name EXATTN among vLLM's back ends. This runs for every user of vLLM, so it must not fail in any release."""

import importlib
import re
from typing import Any

NAME = "EXATTN"
RELEASES = ("0.32", "0.36")


def _refuse_release(backends: Any, version: str) -> None:
    """Adds no member, since another release may do that differently."""
    look_up = type(backends).__getitem__

    def look_up_or_refuse(enumeration: Any, name: str) -> Any:
        if name == NAME:
            raise ValueError(f"vLLM is at {version}, but exattn serves only {' and '.join(RELEASES)}.")
        return look_up(enumeration, name)

    type(backends).__getitem__ = look_up_or_refuse


def add() -> Any:
    """Returns the member, or None in a release that exattn does not serve."""
    import vllm

    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends
    except ImportError:  # so old that vLLM itself refuses the name
        return None
    if ".".join(re.findall(r"\d+", vllm.__version__)[:2]) not in RELEASES:
        _refuse_release(Backends, vllm.__version__)
        return None
    if NAME not in Backends.__members__:
        member = Backends.register(NAME, "exattn.vllm._dense_backend.DenseBackend")
        # A spawned process unpickles the settings before it loads plugins.
        member.__reduce_ex__ = lambda protocol: (add, ())
        importlib.import_module("exattn.vllm._platform").install(member)
    return Backends[NAME]
