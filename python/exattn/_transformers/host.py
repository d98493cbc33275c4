"""The name by which Transformers knows exattn, and the way in where it has no registry."""

import functools
from collections.abc import Callable
from typing import Any

NAME = "exattn"


def is_chosen(config: object) -> bool:
    return getattr(config, "_attn_implementation", None) == NAME


def intercept(owner: object, name: str, handler: Callable[..., Any]) -> None:
    """Sends the calls of a function or method to `handler`, which gets the original first."""
    original = getattr(owner, name)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    # Its attributes stay behind: torch.compile would follow them past the handler.
    setattr(owner, name, functools.update_wrapper(intercepted, original, updated=()))
