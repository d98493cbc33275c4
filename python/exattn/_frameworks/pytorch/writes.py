"""The operators that write their arguments, in the form that a compiler gets.

Inductor loses the offset of a view that an operator writes, and misplaces its copy of one. Indexed assignment survives,
but copies the whole tensor under the view. So `append` becomes `appended`, which writes nothing: it maps the tensors
that own the memory to new ones, and takes the views as numbers. That is right under any compiler. Inductor also learns
that `append_within` does the same in place, and uses it wherever nothing needs the old contents.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import PythonFunctionalizeAPI

from exattn._frameworks.pytorch.schemas import APPENDED, CACHED, TAGS, WRITING, ops

_OWNERS = len(CACHED)


def functional_append(mode: Any, operator: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> None:
    arrays, flags = dict(zip(APPENDED, arguments, strict=False)), arguments[len(APPENDED) :]
    owners: list[Tensor] = []
    views, places = [], []
    for name in CACHED if flags[-1] else CACHED[:2]:  # scales are written only if they are computed
        if (view := arrays.pop(name)) is None:
            continue
        owner = view if get_base(view) is None else get_base(view)
        if all(owner is not known for known in owners):
            owners.append(owner)
        views.append(f"{name} {[known is owner for known in owners].index(True)} {view.dtype} {view.ndim}")
        start = view.storage_offset() * view.itemsize - owner.storage_offset() * owner.itemsize
        places += [start, *view.shape, *view.stride()]
    with mode:
        spares = [owners[0].new_empty(0) for _ in range(_OWNERS - len(owners))]
        written = ops.appended.default(*owners, *spares, views, places, *map(arrays.get, APPENDED), *flags)
    api = PythonFunctionalizeAPI(mode)
    for owner, contents in zip(owners, written, strict=False):
        api.replace(owner, api.unwrap_tensors(contents))
        api.commit_update(owner)
        api.sync(owner)


def functional_quantize(mode: Any, operator: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> None:
    x, *results, layout, hadamard = arguments
    with mode:
        fresh = [result.new_empty(result.shape) for result in results]
    mode.__torch_dispatch__(operator, types, (x, *fresh, layout, hadamard), keywords)
    with mode:
        for result, contents in zip(results, fresh, strict=True):
            result.copy_(contents)


def append_within(*arguments: Any) -> None:
    owners, (views, places, *others) = arguments[:_OWNERS], arguments[_OWNERS:]
    for name, number, dtype, rank in map(str.split, views):
        owner, end = owners[int(number)], 1 + 2 * int(rank)
        (start, *axes), places = places[:end], places[end:]
        view = owner.new_empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")))
        offset = (owner.storage_offset() * owner.itemsize + start) // view.itemsize
        others[APPENDED.index(name)] = view.set_(owner.untyped_storage(), offset, axes[: int(rank)], axes[int(rank) :])
    ops.append.default(*others)


def _alike(owner: Tensor) -> Tensor:
    return owner.new_empty_strided(owner.shape, owner.stride())


def appended(*arguments: Any) -> tuple[Tensor, ...]:
    copies = tuple(_alike(owner).copy_(owner) for owner in arguments[:_OWNERS])
    append_within(*copies, *arguments[_OWNERS:])
    return copies


def fake_appended(*arguments: Any) -> tuple[Tensor, ...]:
    if "torch._inductor.lowering" in sys.modules:  # which takes seconds to import
        _teach_inductor()
    return tuple(map(_alike, arguments[:_OWNERS]))


@functools.cache
def _teach_inductor() -> torch.library.Library:
    """Inductor expects an operator that works in place to return what it wrote. `within` does, until it is lowered."""
    lowering, reinplace = (importlib.import_module(f"torch._inductor.{n}") for n in ("lowering", "fx_passes.reinplace"))
    library = torch.library.Library("exattn_inductor", "DEF")
    library.define(f"within({WRITING}) -> (Tensor(a!), Tensor(b!), Tensor(c!), Tensor(d!))", tags=TAGS)
    # Its results must look new. Inductor would not let the next layer write to an alias of an input.
    library.impl("within", fake_appended, "Meta")
    within = torch.ops.exattn_inductor.within.default
    reinplace.inplaceable_ops[ops.appended.default] = reinplace.InplaceableOp(within, tuple(range(_OWNERS)))

    def lower(*arguments: Any) -> Sequence[Any]:
        lowering.fallback_handler(ops.append_within.default)(*arguments)
        return arguments[:_OWNERS]

    lowering.register_lowering(within, type_promotion_kind=None)(lower)
    return library  # which the cache keeps alive
