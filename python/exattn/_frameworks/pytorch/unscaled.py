"""An int8 cache without scales. C refuses one, but programs that release 0.1.0 exported may hold such calls.

So the operators take a missing scale for 1, as that release did, and exattn's functions refuse before they call them.
"""

import torch

from exattn._frameworks.base import Problem


def _unscaled(fields: Problem) -> dict[str, str]:
    """The missing scales, each with the field that it belongs to."""
    owners = {f"{name}_scale": f"{name}_cache" if "k_cache" in fields else name for name in "kv"}
    return {
        scale: owner
        for scale, owner in owners.items()
        if fields.get(scale) is None and getattr(fields.get(owner), "dtype", None) == torch.int8
    }


def refuse(fields: Problem) -> None:
    for scale, owner in _unscaled(fields).items():
        raise ValueError(f"{scale} is missing, but {owner} has type int8; give its scales, or 1 if it has none")


def add_scales(fields: Problem) -> None:
    if missing := _unscaled(fields):  # one array, so that values which are cut from the keys are still seen to be
        fields |= dict.fromkeys(missing, fields["k"].new_ones(1, dtype=torch.float32))
