"""Calls a function on symbols, and writes down what it does with them.

This happens at every call, so the function's Python values and tensors are never stale. torch.compile follows it too,
so it keeps to plain Python.
"""

import inspect
import operator
import traceback
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from exattn._frameworks.pytorch.score.compiler import constant_to_the_compiler, hidden_from_the_compiler
from exattn._frameworks.pytorch.score.reading import (
    ARGUMENTS,
    Argument,
    Call,
    Record,
    describe,
    refusal,
)

_PROPERTIES = frozenset(name for name, x in inspect.getmembers(Tensor) if not callable(x))


class Symbol:
    """Stands for a tensor that depends on the function's arguments."""

    def __init__(self, recording: "Recording", number: int) -> None:
        self._recording, self._number = recording, number

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _recorded(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("item", "tolist", "numpy"):
            _refuse_value(f"{name}()")
        if name in _PROPERTIES:
            raise refusal(f"the property {name}", "only dtype, device, shape and ndim are known")

        def method(*args: Any, **kwargs: Any) -> Symbol:
            result = self._recording.call(name.removesuffix("_"), (self, *args), kwargs)
            return self._become(result) if name.endswith("_") else result

        return method

    def _become(self, result: "Symbol") -> "Symbol":
        """A write in place."""
        self._number = result._number
        return self

    @property
    def device(self) -> torch.device:
        return self._recording.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self._number == 0 else describe(self._recording.record(self))[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(describe(self._recording.record(self))[1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def unbind(self, dim: int = 0) -> tuple["Symbol", ...]:
        return tuple([self.select(dim, n) for n in range(self.shape[dim])])

    def __iter__(self) -> Iterator["Symbol"]:
        if not self.shape:
            raise TypeError("iteration over a 0-d tensor")
        return iter([self[n] for n in range(self.shape[0])])

    def __getitem__(self, index: Any) -> "Symbol":
        return self._recording.call("__getitem__", (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise refusal("an assignment to elements", "it writes to a tensor; use torch.where")

    def __bool__(self) -> NoReturn:
        raise refusal("`if`, `and`, `or`, `not`, min() or max()", "Python cannot branch on it; use torch.where, & or |")

    def __index__(self) -> NoReturn:
        _refuse_value("int() or an index into a list")

    def __float__(self) -> NoReturn:
        _refuse_value("float() or a function of the math module")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse_value("a conversion to NumPy, or an index into its arrays,")

    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that NumPy's numbers leave an operator to the symbol


def _refuse_value(what: str) -> NoReturn:
    raise refusal(what, "the score and the indices have no value in Python; use torch's operations and tensors")


def _operator(name: str, writes: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        result = self._recording.call(name, (self, *others), {})
        return self._become(result) if writes else result

    return method


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift", "matmul")
for _name in (*_BINARY, *(f"r{x}" for x in _BINARY), "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__"))
for _name in _BINARY:
    setattr(Symbol, f"__i{_name}__", _operator(f"__{_name}__", writes=True))


def _recordings_in(value: Any) -> list["Recording"]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, (tuple, list)):
        return [found for part in value for found in _recordings_in(part)]
    return [value._recording] if isinstance(value, Symbol) else []


def _fixed(number: Any) -> Any:
    if is_dynamo_compiling() or isinstance(number, torch.SymFloat):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(number)  # loaded by whatever makes symbols
    return number


@constant_to_the_compiler
def _is_product(function: Any) -> bool:
    return function in (Tensor.matmul, Tensor.__matmul__)


@hidden_from_the_compiler
def _called(function: Callable[..., Any], symbols: list[Symbol]) -> Any:
    return function(*symbols)


def _recorded(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    recordings = _recordings_in([args, list(kwargs.values())])
    is_product = len(recordings) > 0 and is_dynamo_compiling() and _is_product(function)
    if is_product and isinstance(args[0], Tensor) and args[0].ndim + args[1].ndim > 2:
        raise refusal("`@` with a captured matrix", "torch.compile may swap its operands; write torch.matmul")
    return recordings[0].call(function, args, kwargs) if recordings else function(*args, **kwargs)


class _EveryCall(TorchFunctionMode):
    """For torch.compile, which overlooks a symbol within a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _recorded(function, args, kwargs or {})


@constant_to_the_compiler
def _inlined_functions() -> int:
    """Where no tensor needs a gradient, the compiler inlines an autograd.Function, and leaves the gradient mode on."""
    return sum(frame.f_code.co_name == "call_apply" for frame, _ in traceback.walk_stack(None))


class Recording:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.calls: list[Call] = []
        self.is_differentiated = torch.is_grad_enabled()
        self.inlined = _inlined_functions() if is_dynamo_compiling() else 0

    def _result(self, function: Callable[..., Any], first: int) -> Any:
        symbols = [Symbol(self, number) for number in range(first, ARGUMENTS)]
        if not is_dynamo_compiling():
            return _called(function, symbols)
        with _EveryCall():
            return function(*symbols)

    def run(self, function: Callable[..., Any]) -> Record:
        return self.record(self._result(function, 0))

    def run_mask(self, function: Callable[..., Any]) -> Record:
        """For a function without the score, to be replayed. That needs no shapes, so the compiler need not fix them."""
        self.is_differentiated = False
        result = self.argument(self._result(function, 1))
        return tuple(self.calls), result, tuple([(x.dtype, (), False) for x in self.tensors]), torch.get_default_dtype()

    def record(self, result: Any) -> Record:
        found = self.argument(result)
        tensors = [
            (x.dtype, tuple([operator.index(size) for size in x.shape]), x.requires_grad and self.is_differentiated)
            for x in self.tensors
        ]
        return tuple(self.calls), found, tuple(tensors), torch.get_default_dtype()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Symbol:
        is_inlined = is_dynamo_compiling() and _inlined_functions() > self.inlined
        if self.is_differentiated and (is_inlined or not torch.is_grad_enabled()):
            raise refusal("an autograd.Function or no_grad()", "its gradient would be lost")
        named = tuple([(name, self.argument(value)) for name, value in kwargs.items() if name != "inplace"])
        self.calls.append((function, tuple([self.argument(value) for value in args]), named))
        result = Symbol(self, ARGUMENTS + len(self.calls) - 1)
        return Symbol._become(args[0], result) if kwargs.get("inplace") else result

    def argument(self, value: Any) -> Argument:
        """Tagged, since 1, 1.0 and True are equal."""
        if isinstance(value, Symbol):
            if value._recording is not self:
                raise refusal("a value kept from an earlier call", "it has no meaning in this one")
            return "symbol", value._number
        if isinstance(value, Tensor):
            return "tensor", self.slot(value)
        if isinstance(value, bool):
            return "bool", bool(value)
        if isinstance(value, (int, torch.SymInt, Integral)):
            return "int", operator.index(value)
        if isinstance(value, (float, torch.SymFloat, Real)):
            return "float", float(_fixed(value))
        if isinstance(value, (tuple, list)):
            return "list" if isinstance(value, list) else "tuple", tuple([self.argument(part) for part in value])
        if isinstance(value, slice):
            return "slice", tuple([self.argument(part) for part in (value.start, value.stop, value.step)])
        if value is None or value is ... or isinstance(value, (str, torch.dtype, torch.device, torch.memory_format)):
            return "other", value
        raise refusal(f"a value of type {type(value).__name__}", "it is neither a tensor nor a number")

    def slot(self, tensor: Tensor) -> int:
        for number, known in enumerate(self.tensors):
            if known is tensor:
                return number
        is_number = tensor.ndim == 0 and tensor.device.type == "cpu"
        if tensor.device != self.device and not is_number and self.device.type != "meta":
            raise ValueError(f"the function reads a tensor on device {tensor.device}, but q is on {self.device}")
        self.tensors.append(tensor)
        return len(self.tensors) - 1
