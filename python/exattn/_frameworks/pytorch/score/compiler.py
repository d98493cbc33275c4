"""Marks for torch.compile that do without importing it, which takes seconds."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch._compile import _disable_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_to_the_compiler(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hidden_from_the_compiler(function: Function) -> Function:
    """After a graph break, it would try to compile each function that this one calls."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments)

    return wrapper  # type: ignore[return-value]
