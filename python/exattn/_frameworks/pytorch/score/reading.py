"""From the record of a function's calls to its graph."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from exattn._frameworks.pytorch.score.compiler import constant_to_the_compiler, hidden_from_the_compiler
from exattn._frameworks.pytorch.score.elementwise import ELEMENTWISE
from exattn._frameworks.pytorch.score.graph import MIXED, PLANE, SCORE, TRAINED, Graph, Node, Sizes, in_order

ARGUMENTS = 5  # the first symbols; each call makes the next
Argument: TypeAlias = tuple[str, Any]  # a tag and a value
# A function or the name of a method, its arguments, and those with names.
Call: TypeAlias = tuple[Any, tuple[Argument, ...], tuple[tuple[str, Argument], ...]]
# The calls, the result, each tensor's type, shape and need of a gradient, and torch's default type.
Record: TypeAlias = tuple[
    tuple[Call, ...], Argument, tuple[tuple[torch.dtype, tuple[int, ...], bool], ...], torch.dtype
]

_OPERATORS = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
} | {name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")}
_REFLECTED = {f"__r{operator}__": name for operator, name in _OPERATORS.items()} | {"rsub": "sub"}
_ALIASES = {f"__{operator}__": name for operator, name in _OPERATORS.items()}
_ALIASES |= {f"__{name}__": name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "getitem")}
_ALIASES |= {
    "__invert__": "bitwise_not",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    "clip": "clamp",
    "fix": "trunc",
    "sgn": "sign",
    "expit": "sigmoid",
    "log_sigmoid": "logsigmoid",
    "min": "minimum",
    "max": "maximum",
    "type": "to",
    "type_as": "to",
} | dict.fromkeys(("__pos__", "positive", "contiguous", "cuda", "cpu"), "clone")
_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_LONGEST_UNROLLED = 8  # two such vectors take all the lookups that a program may have
_FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1}
_RESHAPES = ("squeeze", "view", "reshape", "expand", "expand_as", "view_as", "sum", "mean")
_ADDS_ATOMICALLY = ("gather", "index_select", "take", "take_along_dim", "embedding", "embedding_bag", "grid_sample")


def refusal(what: str, why: str) -> NotImplementedError:
    return NotImplementedError(f"exattn cannot trace {what} in a score or mask function: {why}")


def name_of(function: Any) -> str:
    """Only torch's own functions have a bare name."""
    if isinstance(function, str):
        return function
    name = getattr(function, "__name__", str(function))
    if str(function).startswith("aten."):
        return str(function).split(".")[1]
    for bare in (name, name.removeprefix("special_"), name.replace("_", "")):
        if any(getattr(home, bare, None) is function for home in (torch, Tensor, functional, torch.special)):
            return bare
    if getattr(function, "__objclass__", None) is torch._C.TensorBase:
        return name
    return str(function) if hasattr(function, "_op") else f"{getattr(function, '__module__', '')}.{name}"


def decoded(argument: Argument, symbols: Sequence[Any], tensors: Sequence[Any] = ()) -> Any:
    tag, value = argument
    if tag in ("tuple", "list", "slice"):
        parts = [decoded(part, symbols, tensors) for part in value]
        return parts if tag == "list" else tuple(parts) if tag == "tuple" else slice(*parts)
    return symbols[value] if tag == "symbol" else tensors[value] if tag == "tensor" else value


def run_call(call: Call, *symbols: Any, tensors: Sequence[Tensor] = ()) -> Any:
    function, args, named = call
    function = getattr(Tensor, function) if isinstance(function, str) else function
    keywords = {name: decoded(x, symbols, tensors) for name, x in named}
    return function(*(decoded(x, symbols, tensors) for x in args), **keywords)


def replay(record: Record, tensors: Sequence[Tensor], *arguments: Any) -> Any:
    """Does with real tensors what the function did with symbols."""
    symbols = list(arguments)
    for call in record[0]:
        symbols.append(run_call(call, *symbols, tensors=tensors))
    return decoded(record[1], symbols, tensors)


def symbols_read(record: Record) -> set[int]:
    """Not counting those that only lend their type and device, as to new_ones."""

    def within(argument: Argument) -> set[int]:
        tag, value = argument
        return (
            set().union(*map(within, value))
            if tag in ("tuple", "list", "slice")
            else {value}
            if tag == "symbol"
            else set()
        )

    found = within(record[1])
    for function, args, named in record[0]:
        found |= within(("tuple", (*args[name_of(function) in _FILLS :], *(x for _, x in named))))
    return found


def _encoded(value: Any, operands: list[Node]) -> Argument:
    if isinstance(value, Node):
        operands.append(value)
        return "symbol", len(operands) - 1
    if isinstance(value, slice):
        return "slice", tuple(_encoded(part, operands) for part in (value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        return type(value).__name__, tuple(_encoded(part, operands) for part in value)
    return type(value).__name__, value


def _is_scalar(value: Any) -> bool:
    return value.shape == () if isinstance(value, Node) else isinstance(value, int | float)


class _Reader:
    """A method read_x takes the arguments of torch's x. If it gives None, only torch can run that call."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def read(self, function: Any, args: list[Any], named: dict[str, Any]) -> Node:
        name = name_of(function)
        if "out" in named or name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise refusal(name, "it writes to a tensor")
        operands, options = self.squeezed(args), dict(zip(named, self.squeezed(list(named.values())), strict=True))
        if name == "where" and function in ("where", Tensor.where) and len(args) > 1:
            operands[:2] = operands[1::-1]
        if name in _REFLECTED and not named:
            return self.read_known(_REFLECTED[name], operands[::-1], {}) or self.call(function, args, named)
        known = _ALIASES.get(name, name)
        if known in ("getitem", "embedding"):
            operands, options = args, named
        return self.read_known(known, operands, options) or self.call(function, args, named)

    def squeezed(self, values: list[Any]) -> list[Any]:
        """Beside the score, a tensor of one element counts as a scalar."""
        nodes = [x for x in values if isinstance(x, Node)]
        if not any(self.graph.kind(x) == MIXED and not x.shape for x in nodes):
            return list(values)
        return [self.scalar(x) if isinstance(x, Node) else x for x in values]

    def scalar(self, x: Node) -> Node:
        if x.shape and math.prod(x.shape) == 1:
            return self.graph.index(x, [self.graph.number(0)] * len(x.shape))
        return x

    def read_known(self, name: str, args: list[Any], named: dict[str, Any]) -> Node | None:
        if name in _CASTS:
            return self.graph.cast(args[0], _CASTS[name])
        if name in _FILLS:
            name, named = "new_full" if name.startswith("new") else "full_like", named | {"fill_value": _FILLS[name]}
        reader = getattr(self, f"read_{name}", None)
        if reader is None:
            return self.elementwise(name, *args, **named) if name in ELEMENTWISE else None
        try:
            inspect.signature(reader).bind(*args, **named)
        except TypeError:
            return None
        found: Node | None = reader(*args, **named)
        return found

    def elementwise(self, name: str, /, *args: Any, **named: Any) -> Node | None:
        entry = ELEMENTWISE[name]
        keywords = ("condition", "input", "other") if name == "where" else ("input", "other")[: entry.operands]
        keywords += tuple(keyword for keyword, _ in entry.settings)
        if len(args) == len(keywords) + 1 and isinstance(args[-1], bool):  # an activation's `inplace`
            args = args[:-1]
        given = dict(zip(keywords, args, strict=False))
        given |= {"other" if keyword in ("exponent", "min", "max") else keyword: x for keyword, x in named.items()}
        given = dict(entry.settings) | given
        if len(args) > len(keywords) or given.keys() != set(keywords):
            return None
        values = [given[keyword] for keyword in keywords]
        operands, settings = values[: entry.operands], tuple(values[entry.operands :])
        is_reduction = name in ("minimum", "maximum") and not isinstance(operands[1], Node)
        if is_reduction or any(isinstance(x, Node) for x in settings):
            return None
        if not all(map(_is_scalar, operands)):
            rows = self.unrolled(operands)
            return self.graph.stack([self.graph.apply(name, *row, settings=settings) for row in rows]) if rows else None
        node = self.graph.apply(name, *operands, settings=settings)
        if (name.startswith("bitwise") and node.is_float) or (name in ("sub", "neg") and node.dtype == torch.bool):
            raise TypeError(f"score applies {name} to {node.dtype}, which torch does not allow")
        if name == "where" and node.operands[0].dtype != torch.bool:
            raise TypeError(f"score gives where a condition of type {node.operands[0].dtype}; it must be bool")
        return node

    def unrolled(self, operands: list[Any]) -> list[list[Any]]:
        """Element by element, if they are short vectors that cannot be hoisted together."""
        nodes = [x for x in operands if isinstance(x, Node)]
        shapes, kinds = {x.shape for x in nodes} - {()}, {self.graph.kind(x) for x in nodes} - {PLANE}
        if len(shapes) != 1 or not all(isinstance(x, Node | int | float) for x in operands):
            return []
        count, *more = shapes.pop()
        is_hoisted = len(kinds) < 2 and MIXED not in kinds
        is_opaque = any(x.operation == "call" and self.graph.kind(x) == MIXED for x in nodes)
        if more or count > _LONGEST_UNROLLED or is_hoisted or is_opaque:
            return []
        numbers = map(self.graph.number, range(count))
        return [[x if _is_scalar(x) else self.graph.index(x, [n]) for x in operands] for n in numbers]

    def read_sum(self, input: Node | None, dim: Any = None) -> Node | None:
        if input is None or input.operation != "stack" or dim not in (None, 0, -1):
            return None
        elements = input.operands if input.is_float else self.graph.cast(input, torch.int64).operands
        return functools.reduce(functools.partial(self.graph.apply, "add"), elements)

    def read_dot(self, input: Any, other: Any) -> Node | None:
        return self.read_sum(self.elementwise("mul", input, other)) if input.shape == other.shape else None

    read_matmul = read_dot

    def call(self, function: Any, args: Sequence[Any], named: dict[str, Any]) -> Node:
        name, operands = name_of(function), list[Node]()
        positional = tuple(_encoded(x, operands) for x in args)
        call = function, positional, tuple((keyword, _encoded(x, operands)) for keyword, x in named.items())
        if name in _ADDS_ATOMICALLY and any(x.is_float and x.reads & TRAINED for x in operands):
            raise refusal(f"{name} on a tensor that needs a gradient", "its bits would vary; index with [] instead")
        try:
            with _disable_current_modes():
                example = run_call(call, *(torch.empty(x.shape, dtype=x.dtype, device="meta") for x in operands))
        except Exception as error:
            raise refusal(name, str(error).partition("\n")[0]) from error
        if not isinstance(example, Tensor) or example.is_complex():
            raise refusal(name, "it does not give one real tensor")
        if name in _RESHAPES and example.shape == operands[0].shape == ():
            return self.graph.cast(operands[0], example.dtype)
        return self.graph.node("call", tuple(operands), example.dtype, call, tuple(example.shape))

    def scaled(self, name: str, x: Any, other: Any, alpha: Any) -> Node | None:
        return self.elementwise(name, x, other if alpha == 1 else self.times(other, alpha))

    def times(self, a: Any, b: Any) -> Any:
        return self.elementwise("mul", a, b) if isinstance(a, Node) or isinstance(b, Node) else a * b

    def read_add(self, input: Any, other: Any, *, alpha: Any = 1) -> Node | None:
        return self.scaled("add", input, other, alpha)

    def read_sub(self, input: Any, other: Any, *, alpha: Any = 1) -> Node | None:
        return self.scaled("sub", input, other, alpha)

    def read_div(self, input: Any, other: Any, *, rounding_mode: str | None = None) -> Node | None:
        name = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}.get(rounding_mode)
        return self.elementwise(name, input, other) if name else None

    def read_square(self, input: Any) -> Node | None:
        return self.elementwise("pow", input, 2)

    def read_clamp(self, input: Any, min: Any = None, max: Any = None) -> Node | None:
        raised = input if min is None else self.elementwise("clamp_min", input, min)
        return raised if max is None else self.elementwise("clamp_max", raised, max)

    def read_masked_fill(self, input: Node, mask: Any, value: Any) -> Node | None:
        filled = self.graph.cast(value if isinstance(value, Node) else self.graph.number(value), input.dtype)
        return self.elementwise("where", mask, filled, input)

    def read_lerp(self, input: Any, end: Any, weight: Any) -> Node | None:
        return self.elementwise("add", input, self.elementwise("mul", self.elementwise("sub", end, input), weight))

    def read_bitwise_not(self, input: Node) -> Node | None:
        if input.dtype == torch.bool:
            return self.elementwise("logical_not", input)
        return self.elementwise("bitwise_xor", input, -1 if input.dtype.is_signed else torch.iinfo(input.dtype).max)

    def shifted(self, name: str, x: Any, shift: Any) -> Node | None:
        if not isinstance(shift, Node):
            fits = not x.is_float and 0 <= shift < 8 * x.dtype.itemsize - 1
            return self.elementwise(name, x, 1 << shift) if fits else None
        if shift.is_float or shift.shape or not _is_scalar(x) or not 0 <= shift.bounds[0] <= shift.bounds[1] <= 30:
            return None
        power = self.graph.apply("pow", 2, self.graph.cast(shift, torch.int64))
        dtype = torch.promote_types(x.dtype, shift.dtype) if isinstance(x, Node) else shift.dtype
        return None if dtype.is_floating_point else self.graph.cast(self.graph.apply(name, x, power), dtype)

    def read_bitwise_left_shift(self, input: Any, other: Any) -> Node | None:
        return self.shifted("mul", input, other)

    def read_bitwise_right_shift(self, input: Any, other: Any) -> Node | None:
        return self.shifted("floor_divide", input, other)

    def read_clone(self, input: Node, *_: Any, **__: Any) -> Node:
        return input

    def read_to(self, input: Node, *args: Any, **named: Any) -> Node | None:
        types = [x for x in (getattr(x, "dtype", x) for x in (*args, *named.values())) if isinstance(x, torch.dtype)]
        if any(isinstance(x, str) and x.startswith("torch.") for x in args) or any(x.is_complex for x in types):
            return None
        return self.graph.cast(input, types[0]) if types else input

    def read_full_like(self, input: Node, fill_value: Any, *, dtype: Any = None, **_: Any) -> Node | None:
        return self.read_new_full(input, input.shape, fill_value, dtype=dtype)

    def read_new_full(self, input: Node, size: Any, fill_value: Any, *, dtype: Any = None, **_: Any) -> Node | None:
        is_number = size in ((), []) and not isinstance(fill_value, Node)
        return self.graph.full(fill_value, dtype or input.dtype) if is_number else None

    def read_new_tensor(self, input: Node, data: Any, **named: Any) -> Node | None:
        return self.read_new_full(input, (), data, **named) if isinstance(data, int | float) else None

    def read_detach(self, input: Node) -> Node | None:
        if self.graph.kind(input) != MIXED or input.reads & SCORE:
            return None
        trained = [x for x in in_order([input]) if x.operation == "tensor" and x.reads & TRAINED]
        return self.graph.replaced(input, {x: self.call("detach", (x,), {}) for x in trained})

    def read_addcmul(self, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Node | None:
        return self.scaled("add", input, self.times(tensor1, tensor2), value)

    def read_nan_to_num(self, input: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node | None:
        if input.shape or not input.is_float:
            return None
        apply, largest = self.graph.apply, torch.finfo(input.dtype).max
        result = apply("where", apply("isnan", input), nan or 0.0, input)
        result = apply("where", apply("eq", input, math.inf), largest if posinf is None else posinf, result)
        return apply("where", apply("eq", input, -math.inf), -largest if neginf is None else neginf, result)

    def read_embedding(
        self,
        input: Any,
        weight: Any,
        padding_idx: Any = None,
        max_norm: Any = None,
        norm_type: Any = 2.0,
        scale_grad_by_freq: Any = False,
        sparse: Any = False,
    ) -> Node | None:
        is_plain = padding_idx is None and max_norm is None and not (scale_grad_by_freq or sparse)
        if not is_plain or weight.shape[1:] == () or input.dtype not in (torch.int32, torch.int64):
            return None
        if math.prod(input.shape) != 1:
            return None
        row = self.graph.index(weight, [self.scalar(input)])
        return self.call("reshape", (row, (*input.shape, -1)), {}) if input.shape else row

    def read_getitem(self, source: Node, index: Any) -> Node | None:
        parts = list(index) if isinstance(index, tuple) else [index]
        parts = [self.scalar(x) if isinstance(x, Node) else x for x in parts]
        nodes = [x for x in parts if isinstance(x, Node)]
        if any(x.is_float or x.dtype in (torch.bool, torch.uint8) for x in nodes):
            raise refusal(f"an index of type {[x.dtype for x in nodes]}", "indices must be signed integers")
        if any(x.shape for x in nodes) or any(isinstance(x, list | tuple | bool) for x in parts):
            if source.reads & TRAINED:
                raise refusal("several indices at once into a tensor that needs a gradient", "its bits would vary")
            return None
        used = sum(x is not None and x is not ... for x in parts)
        if used > len(source.shape):
            raise IndexError(f"score gives {used} indices to a tensor of shape {source.shape}")
        if ... in parts:
            parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * (len(source.shape) - used)
        axes = [axis for axis, x in enumerate(parts) if isinstance(x, Node | int)]
        if len(axes) < len(parts):
            whole = tuple(slice(None) if axis in axes else x for axis, x in enumerate(parts))
            source = self.call("__getitem__", (source, whole), {})
            source = self.call("movedim", (source, tuple(axes), tuple(range(len(axes)))), {})
        indices = [parts[axis] for axis in axes]
        for x, size in zip(indices, source.shape, strict=False):
            if size == 0 or (isinstance(x, int) and not -size <= x < size):
                raise IndexError(f"score reads past the end of an axis of size {size}")
        indices = [
            x if isinstance(x, Node) else self.graph.number(x % n) for x, n in zip(indices, source.shape, strict=False)
        ]
        return self.graph.index(source, indices) if indices else source


def _result(record: Record, graph: Graph) -> tuple[_Reader, Any]:
    calls, result, described, _ = record
    reader = _Reader(graph)
    symbols = [graph.score, graph.batch, graph.head, graph.query, graph.key]
    tensors = [graph.tensor(slot, *description) for slot, description in enumerate(described)]
    for function, args, named in calls:
        keywords = {name: decoded(x, symbols, tensors) for name, x in named}
        symbols.append(reader.read(function, [decoded(x, symbols, tensors) for x in args], keywords))
    return reader, decoded(result, symbols, tensors)


def read(record: Record, sizes: Sizes) -> tuple[Graph, Node]:
    """The graph, and the function's result in it."""
    reader, result = _result(record, Graph(sizes, record[3]))
    if isinstance(result, int | float):
        return reader.graph, reader.graph.full(result, torch.float32)
    if not isinstance(result, Node) or reader.scalar(result).shape:
        found = f"shape {result.shape}" if isinstance(result, Node) else type(result).__name__
        raise TypeError(f"score must return one number for each score, not {found}")
    return reader.graph, reader.scalar(result)


@hidden_from_the_compiler
@functools.lru_cache(256)
def _described(record: Record) -> tuple[torch.dtype, tuple[int, ...]]:
    result = _result(record, Graph(Sizes(1, 1, 1, 1), record[3]))[1]
    return result.dtype, result.shape


@constant_to_the_compiler
def describe(record: Record) -> tuple[torch.dtype, tuple[int, ...]]:
    """The result's type and shape."""
    return _described(record)
