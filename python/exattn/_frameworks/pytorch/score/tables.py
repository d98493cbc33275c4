"""Computes the tables in torch. A node's value has three axes before its own: batch, head and entry, or 1 for each."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack

from exattn._frameworks.pytorch.score.elementwise import ELEMENTWISE
from exattn._frameworks.pytorch.score.gradients import gather, sparing_unread
from exattn._frameworks.pytorch.score.graph import TENSOR, TRAINED, Graph, Node
from exattn._frameworks.pytorch.score.program import Table
from exattn._frameworks.pytorch.score.reading import Call, name_of, refusal, run_call

# A function, and the numbers of the values that it takes. Value 0 is the device, and 1 the tensors.
_Task: TypeAlias = tuple[Callable[..., Any], tuple[int, ...]]

_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
_OF_FINITE_SLOPE = ("add", "sub", "neg", "where", "minimum", "maximum", "clamp_min", "clamp_max", "relu")
_MOST_KEPT_BYTES = 64 << 20  # besides the newest


class _Kept(NamedTuple):
    stream: object
    values: dict[int, Any]
    size: int


_KEPT: dict[tuple["Tables", torch.device], _Kept] = {}  # oldest first
_KEEPING = threading.Lock()
_READ_BY_GRAPHS: dict[int, object] = {}


def keep_for_graphs(owner: object) -> None:
    """A captured graph holds no reference to the tensors that it reads, and nothing tells when it is gone."""
    _READ_BY_GRAPHS[id(owner)] = owner


def _along(axis: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device).view([count if n == axis else 1 for n in range(3)])


def _digit(stride: int, count: int, entries: int, device: torch.device) -> Tensor:
    entry = _along(2, entries, device)
    return entry if count == entries else entry // stride % count


def _captured(slot: int, device: torch.device, tensors: Sequence[Tensor]) -> Tensor:
    tensor = tensors[slot]
    if tensor.device == device or device.type == "meta":
        return tensor.to(device)
    return torch.zeros((), dtype=tensor.dtype, device=device) + tensor  # a CPU's scalar, without a copy that waits


def _sequence(offsets: Tensor, token: Tensor) -> Tensor:
    return torch.searchsorted(offsets[0, 0, 0, 1:-1].contiguous(), token, right=True)


def _indexed(source: Tensor, *places: Tensor) -> Tensor:
    leading = [_along(axis, count, source.device) for axis, count in enumerate(source.shape[:3])]
    return gather(source.dtype, source, *leading, *places)


def _called(call: Call, *operands: Tensor) -> Tensor:
    leading = torch.broadcast_shapes(*(x.shape[:3] for x in operands))
    axes = tuple(None if math.prod(x.shape[:3]) == 1 else 0 for x in operands)
    flat = [
        x[0, 0, 0] if axis is None else x.expand(*leading, *x.shape[3:]).flatten(0, 2)
        for x, axis in zip(operands, axes, strict=True)
    ]
    if 0 not in axes:
        return run_call(call, *flat)[None, None, None]  # type: ignore[no-any-return]
    try:
        result: Tensor = torch.vmap(functools.partial(run_call, call), axes)(*flat)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise refusal(name_of(call[0]), str(error).partition("\n")[0]) from error
    return result.reshape(*leading, *result.shape[1:])


def _finished(table: Table, values: Tensor) -> Tensor:
    if table.limits is not None:
        low, high = table.limits
        message = f"score combines integers of the query and the key that lie outside [{low}, {high}]"
        torch._assert_async((values.clamp(low, high) == values).all(), f"{message}, and the kernels have 32 bits")
    return values.to(torch.float32 if table.node.is_float else torch.int32)


def _as_view(graph: Graph, node: Node) -> Callable[[Tensor], Tensor] | None:
    """For an index node that takes each axis at one place, or runs along it with the batch, the head or a digit."""
    cuts: list[int | slice] = []
    runners: list[Node] = []
    flipped: list[int] = []
    for place in node.operands[1:]:
        linear = dict(graph.linear(place))
        start = linear.pop(None, 0)
        if not linear:
            cuts.append(start)
            continue
        (runner, stride), *others = linear.items()
        if others or runner is None or runner.operation not in ("batch", "head", "digit") or runner in runners:
            return None
        end = start + stride * runner.bounds[1]
        cuts.append(slice(min(start, end), max(start, end) + 1, abs(stride)))
        flipped += [len(runners)] * (stride < 0)
        runners.append(runner)
    digits = sorted((x for x in runners if x.operation == "digit"), key=lambda x: -x.detail[0])
    entries = math.prod(x.detail[1] for x in digits)
    if digits and entries != digits[0].detail[2]:
        return None
    planes = [x for x in (graph.batch, graph.head) if x in runners]
    order = [*map(runners.index, planes + digits), *range(len(runners), len(runners) + len(node.shape))]
    shape = (*(x.bounds[1] + 1 if x in planes else 1 for x in (graph.batch, graph.head)), entries, *node.shape)
    index, is_in_order = tuple(cuts), order == sorted(order)
    is_whole = all(cut == slice(0, size, 1) for cut, size in zip(cuts, node.operands[0].shape, strict=False))

    def view(source: Tensor) -> Tensor:
        part = source if is_whole else source[index]
        part = part.flip(flipped) if flipped else part
        return (part if is_in_order else part.permute(order)).reshape(shape)

    return view


def _elementwise(node: Node) -> Callable[..., Tensor]:
    entry, divisor = ELEMENTWISE[node.operation], node.operands[-1]
    run = functools.partial(entry.run, **dict(zip(dict(entry.settings), node.detail, strict=True)))
    if node.operation in _DIVISIONS and not node.is_float and divisor.bounds[0] <= 0 <= divisor.bounds[1]:
        return lambda a, b: run(a, b + (b == 0)) * (b != 0)  # as in the kernels; torch would raise
    is_scaling = node.operation in ("mul", "div") and divisor.value is not None
    if node.is_float and node.reads & TRAINED and node.operation not in _OF_FINITE_SLOPE and not is_scaling:
        return functools.partial(sparing_unread, node.dtype, run)
    return run


class Tables:
    """The work that makes a program's tables. What reads no tensor is done once and kept."""

    def __init__(self, graph: Graph, tables: Sequence[Table]) -> None:
        self._graph = graph
        self._numbers: dict[object, int] = {}
        self._fixed: dict[int, _Task] = {}
        self._varying: dict[int, _Task] = {}
        self._results = [self._task(x, x.node, functools.partial(_finished, x), self._lifted(x.node)) for x in tables]
        self._needed = {*self._results, *(n for _, operands in self._varying.values() for n in operands)}

    def _task(self, key: object, node: Node, function: Callable[..., Any], *operands: int) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers) + 2
            (self._varying if node.reads & TENSOR else self._fixed)[self._numbers[key]] = function, operands
        return self._numbers[key]

    def _bare(self, node: Node) -> int:
        return self._task(("bare", node), node, functools.partial(_captured, node.detail), 0, 1)

    def _lifted(self, node: Node) -> int:
        if node not in self._numbers:
            function, operands = self._work(node)
            self._task(node, node, function, *operands)
        return self._numbers[node]

    def _is_gathered(self, node: Node) -> bool:
        return node.operation == "index" and node.operands[0].operation == "tensor" and not _as_view(self._graph, node)

    def _gathered(self, node: Node, dtype: torch.dtype) -> _Task:
        source, *places = node.operands
        return functools.partial(gather, dtype), (self._bare(source), *map(self._lifted, places))

    def _work(self, node: Node) -> _Task:
        detail, dtype = node.detail, node.dtype
        match node.operation:
            case "number":
                return lambda: detail, ()
            case "full":
                return lambda device: torch.full((1, 1, 1), detail, dtype=dtype, device=device), (0,)
            case "batch" | "head":
                return functools.partial(_along, int(node.operation == "head"), node.bounds[1] + 1), (0,)
            case "digit":
                return functools.partial(_digit, *detail), (0,)
            case "tensor":
                return lambda x: x[None, None, None], (self._bare(node),)
            case "index" if node.operands[0].operation == "tensor":
                view = _as_view(self._graph, node)
                return (view, (self._bare(node.operands[0]),)) if view else self._gathered(node, dtype)
            case "cast" if dtype == torch.float32 and self._is_gathered(node.operands[0]):
                return self._gathered(node.operands[0], dtype)  # so that its gradient is rounded once
        operands = tuple(map(self._lifted, node.operands))
        match node.operation:
            case "cast":
                return lambda x: x.to(dtype), operands
            case "place" if node.operands[0].bounds[0] >= 0:
                return lambda x: x.clamp_max(detail - 1), operands
            case "place":
                return lambda x: x.clamp(-detail, detail - 1) % detail, operands
            case "index":
                return _indexed, operands
            case "stack":
                return lambda *elements: torch.stack(torch.broadcast_tensors(*elements), -1), operands
            case "sequence":
                return _sequence, operands
            case "call":
                return functools.partial(_called, detail), operands
        return _elementwise(node), operands

    def _fixed_values(self, device: torch.device) -> dict[int, Any]:
        values = _run(self._fixed, {0: device})
        return {number: value for number, value in values.items() if number in self._needed}

    def _kept_values(self, device: torch.device) -> dict[int, Any]:
        if not self._fixed or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
            return self._fixed_values(device)
        kept, stream = _KEPT.get((self, device)), None
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                if kept is None:
                    return self._fixed_values(device)  # they exist only once the graph is replayed
                keep_for_graphs(kept)
                return kept.values
            stream = torch.cuda.current_stream(device)
        if kept is None or kept.stream != stream:
            with torch.inference_mode(False):
                values = self._fixed_values(device)
            kept = _Kept(stream, values, sum(x.nbytes for x in values.values() if isinstance(x, Tensor)))
            with _KEEPING:
                while len(_KEPT) >= 64 or sum(x.size for x in _KEPT.values()) > _MOST_KEPT_BYTES:
                    del _KEPT[next(iter(_KEPT))]
                _KEPT[self, device] = kept
        return kept.values

    def compute(self, device: torch.device, tensors: Sequence[Tensor | None]) -> list[Tensor]:
        values = _run(self._varying, self._kept_values(device) | {0: device, 1: tensors})
        return [values[number] for number in self._results]


def _run(tasks: dict[int, _Task], values: dict[int, Any]) -> dict[int, Any]:
    for number, (function, operands) in tasks.items():
        values[number] = function(*[values[operand] for operand in operands])
    return values
