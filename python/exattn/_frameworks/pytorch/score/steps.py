"""The steps of the C interface's exa_score, written with Python's operators."""

import math
import struct
from dataclasses import dataclass
from typing import TypeAlias

import torch

from exattn._frameworks.pytorch.score import bounds
from exattn._frameworks.pytorch.score.bounds import Bounds

Operand: TypeAlias = "Step | float"

# exa_operation, which counts from 1
_NAMES = """score batch head query key query_token key_token float integer lookup add sub mul minimum maximum abs lt le
eq where floor_divide remainder bitwise_and bitwise_or bitwise_xor to_float to_integer div floor sqrt exp log tanh
sigmoid sin cos"""
_CODES = {name: code for code, name in enumerate(_NAMES.split(), 1)}
INT32 = bounds.of_type(torch.int32)


class TooWideError(Exception):
    """An integer may not fit into 32 bits."""


def _bits(number: float) -> int:
    try:
        return int(struct.unpack("<i", struct.pack("<f", number))[0])
    except OverflowError:
        return _bits(math.copysign(math.inf, number))


class Steps:
    def __init__(self) -> None:
        self.numbers: dict[tuple[int, ...], int] = {}  # of the steps, by their five fields
        self.may_wrap = False

    def flat(self) -> list[int]:
        return [field for fields in self.numbers for field in fields]

    def add(self, name: str, limits: Bounds | None, a: int = 0, b: int = 0, c: int = 0, constant: int = 0) -> "Step":
        if limits is not None and not bounds.lies_within(limits, INT32):
            if not self.may_wrap:
                raise TooWideError
            limits = INT32
        return Step(self, self.numbers.setdefault((_CODES[name], a, b, c, constant), len(self.numbers)), limits)

    def constant(self, value: float, is_float: bool) -> "Step":
        if is_float:
            return self.add("float", None, constant=_bits(value))
        wrapped = (int(value) + 2**31) % 2**32 - 2**31
        return self.add("integer", (int(value), int(value)), constant=wrapped)


@dataclass(frozen=True, eq=False)
class Step:
    steps: Steps
    number: int
    bounds: Bounds | None  # None for a float

    @property
    def is_float(self) -> bool:
        return self.bounds is None

    def like(self, other: Operand) -> "Step":
        return other if isinstance(other, Step) else self.steps.constant(other, self.is_float)

    def apply(self, name: str, *others: Operand) -> "Step":
        operands = [self, *map(self.like, others)]
        limits = (0, 1) if name in bounds.COMPARISONS else None
        if not self.is_float:
            limits = bounds.of_result(name, *(x.bounds or INT32 for x in operands))
        return self.steps.add(name, limits, *(x.number for x in operands))

    def choose(self, chosen: Operand, other: Operand) -> "Step":
        """`chosen` where this integer is not 0. Two numbers give a float."""
        is_float = all(x.is_float for x in (chosen, other) if isinstance(x, Step))
        a, b = (x if isinstance(x, Step) else self.steps.constant(x, is_float) for x in (chosen, other))
        limits = a.bounds and b.bounds and bounds.of_result("where", INT32, a.bounds, b.bounds)
        return self.steps.add("where", limits, a.number, b.number, self.number)

    def to_float(self) -> "Step":
        return self if self.is_float else self.steps.add("to_float", None, self.number)

    def equals(self, other: Operand) -> "Step":
        return self.apply("eq", other)

    def __add__(self, other: Operand) -> "Step":
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> "Step":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Step":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Step":
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> "Step":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Step":
        return self.like(other) / self

    def __neg__(self) -> "Step":
        return self * -1

    def __abs__(self) -> "Step":
        return self.apply("abs")

    def __lt__(self, other: Operand) -> "Step":
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> "Step":
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> "Step":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Step":
        return self.like(other) <= self

    def __and__(self, other: Operand) -> "Step":
        return self.apply("bitwise_and", other)

    def __or__(self, other: Operand) -> "Step":
        return self.apply("bitwise_or", other)

    def __xor__(self, other: Operand) -> "Step":
        return self.apply("bitwise_xor", other)
