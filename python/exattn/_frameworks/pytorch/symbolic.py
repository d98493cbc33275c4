"""Sizes that are symbols, as they are under torch.compile and torch.export."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling


def known(condition: Any) -> bool:
    """Whether a condition on sizes holds. It counts as false if that depends on a tensor's values."""
    if type(condition) is bool and not is_dynamo_compiling():
        return condition
    return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)  # loaded by whatever makes symbols
