"""A mask tensor that is only a pattern until an operation needs its elements. From then on it is those elements.

The tensor itself is a shell with the right shape, type and device. Operations are caught by __torch_function__, which
torch.compile follows, as it does not follow __torch_dispatch__.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from exattn._transformers.pattern import Pattern


def _functions(names: str) -> frozenset[Any]:
    found = (getattr(Tensor, name) for name in names.split())
    return frozenset(x.__get__ if inspect.isgetsetdescriptor(x) else x for x in found)


# Questions that the shell answers: the first until there are elements, the second, which torch.compile asks, always.
_ABOUT_ELEMENTS = _functions(
    "shape size ndim dim ndimension numel __len__ dtype is_floating_point is_complex element_size itemsize nbytes "
    "device get_device is_cpu is_cuda is_meta requires_grad grad grad_fn is_leaf"
) | {torch.is_floating_point, torch.is_complex, torch.numel}
_ABOUT_THE_SHELL = _functions(
    "stride storage_offset untyped_storage layout names _base _is_view _version is_conj is_neg is_inference "
    "is_nested is_sparse is_mkldnn is_quantized"
)
_ALIASES = _functions("contiguous detach data") | {torch.detach}
_COPIES = _functions("clone __deepcopy__") | {torch.clone}
_CONVERSIONS = _functions("to cpu cuda type_as bool float half bfloat16")
_SET_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__set__
_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
_NO_MEMORY = "exattn builds this attention mask only for PyTorch's operators; pass mask.view_as(mask) to other code"


class _Memory:
    """What a mask shares with its views, so that each sees what is written through another."""

    def __init__(self, pattern: Pattern, dtype: torch.dtype, device: torch.device) -> None:
        self.pattern, self.dtype, self.device = pattern, dtype, device
        self.elements: Tensor | None = None


class LazyMask(Tensor):
    memory: _Memory
    pattern: Pattern  # of this view
    first_row: int | None  # None if the view is whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _CHECKPOINT:  # under torch.compile, where it only hands the mask on
            return func(lambda: args[0](*args[1:]), **kwargs)
        if args and isinstance(args[0], LazyMask):
            mask = args[0]
            if func in _ABOUT_THE_SHELL or (func in _ABOUT_ELEMENTS and mask.memory.elements is None):
                with DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if mask.memory.elements is None and (result := _without_elements(func, mask, args[1:], kwargs)) is not None:
                return result
        return _on_elements(func, args, kwargs)


class _Traced(LazyMask):
    """For torch.export, whose tensors are of a subclass already."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_elements(func, args, kwargs or {})


@functools.cache
def _unreadable(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The one element behind every shell."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():  # it outlives both
        element = torch.empty((), dtype=dtype, device=device)
    torch._C._set_storage_data_ptr_access_error_msg(element.untyped_storage()._cdata, _NO_MEMORY)
    return element


def _view(memory: _Memory, pattern: Pattern, first_row: int | None) -> LazyMask:
    shape, dtype, device = (pattern.batch, 1, pattern.queries, pattern.keys), memory.dtype, memory.device
    mask: LazyMask
    if is_dynamo_compiling():
        mask = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    elif _len_torch_dispatch_stack() and type(torch.empty((), device=device)) is not Tensor:
        mask = Tensor._make_wrapper_subclass(_Traced, shape, dtype=dtype, device=device)
    else:
        mask = Tensor._make_subclass(LazyMask, _unreadable(dtype, device).as_strided(shape, (0, 0, 0, 0)))
    mask.memory, mask.pattern, mask.first_row = memory, pattern, first_row
    return mask


def lazy_mask(pattern: Pattern, dtype: torch.dtype, device: torch.device) -> LazyMask:
    return _view(_Memory(pattern, dtype, device), pattern, None)


def _without_elements(func: Any, mask: LazyMask, args: Any, kwargs: dict[str, Any]) -> LazyMask | None:
    """The result of an operation that keeps the pattern."""
    memory = mask.memory
    if func in _ALIASES or (func == _SET_REQUIRES_GRAD and not args[0]):  # as checkpointing does
        return mask
    if func in _COPIES:
        return lazy_mask(mask.pattern, memory.dtype, memory.device)
    if func in _CONVERSIONS:
        before = torch.empty(0, 0, 0, 0, dtype=memory.dtype, device=memory.device)
        after = func(before, *args, **kwargs)
        if after.dtype == memory.dtype:
            is_same = after.device == before.device and not kwargs.get("copy")
            return mask if is_same else lazy_mask(mask.pattern.to(after.device), after.dtype, after.device)
    return _cut_rows(mask, args[0]) if func is Tensor.__getitem__ else None


def _cut_rows(mask: LazyMask, index: Any) -> LazyMask | None:
    cuts, pattern = list(index) if isinstance(index, tuple) else [index], mask.pattern
    if cuts and cuts[0] is Ellipsis:
        cuts = [slice(None)] * (5 - len(cuts)) + cuts[1:]
    if len(cuts) > 4 or not all(isinstance(cut, slice) and cut.step is None for cut in cuts):
        return None
    batch, heads, queries, keys = torch.empty(mask.shape, device="meta")[tuple(cuts)].shape
    if (batch, heads, keys) != (pattern.batch, 1, pattern.keys) or queries == 0:
        return None
    if queries == pattern.queries:
        return mask
    start = int(cuts[2].start or 0)
    first = start + pattern.queries if -pattern.queries < start < 0 else max(start, 0)
    return _view(mask.memory, pattern.rows(first, queries), first + (mask.first_row or 0))


def _on_elements(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    built: list[tuple[_Memory, Tensor]] = []

    def real(value: Any) -> Any:
        if not isinstance(value, LazyMask):
            return type(value)(real(item) for item in value) if type(value) in (list, tuple) else value
        memory, elements = value.memory, value.memory.elements
        for known, tensor in built:
            elements = tensor if known is memory else elements
        if elements is None:
            elements = memory.pattern.build(memory.dtype, memory.device)
            built.append((memory, elements))
        return elements if value.first_row is None else elements.narrow(2, value.first_row, value.pattern.queries)

    result = func(*real(args), **{name: real(value) for name, value in kwargs.items()})
    # A compiled checkpoint allows no side effect, so there a mask that was only read stays a pattern.
    is_new = is_dynamo_compiling() and isinstance(result, Tensor) and result._base is None
    for memory, elements in built:
        if not is_new or result is elements:
            memory.elements = elements
    return result


def mask_options(mask: Tensor, batch: int, queries: int, keys: int) -> dict[str, Any]:
    """The keywords of exattn.attention for any mask. The caller must not change them."""
    if isinstance(mask, LazyMask):
        pattern = mask.pattern
        fits = pattern.queries == queries and pattern.keys == keys and pattern.batch == batch
        if mask.memory.elements is None and (fits or not pattern.options):
            return pattern.options
        mask = mask.view_as(mask)
    if mask.ndim != 4:
        raise ValueError(f"attention_mask reaches attention with rank {mask.ndim}; it must have rank 4 there")
    return {"bias" if mask.is_floating_point() else "mask": mask}
