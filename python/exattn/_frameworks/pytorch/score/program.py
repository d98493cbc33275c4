"""Writes a graph as steps and tables."""

import functools
import math
import operator
from typing import NamedTuple

import torch

from exattn._frameworks.pytorch.score import bounds, hoisting
from exattn._frameworks.pytorch.score.bounds import Bounds, lies_within
from exattn._frameworks.pytorch.score.elementwise import ELEMENTWISE, exp, greatest, least, power_by_number
from exattn._frameworks.pytorch.score.form import fast_form
from exattn._frameworks.pytorch.score.graph import MIXED, SCORE, TRAINED, Graph, Node
from exattn._frameworks.pytorch.score.reading import name_of, refusal
from exattn._frameworks.pytorch.score.steps import INT32, Step, Steps, TooWideError

# The kernels' integers have 32 bits. Those of unknown size are held to the first of these under which none overflows.
_WIDTHS = (31, 30, 29, 24, 15, 10)


class Table(NamedTuple):
    node: Node
    limits: Bounds | None  # that its values must be checked against


class Program(NamedTuple):
    steps: list[int]
    tables: list[Table]


class _Writer:
    def __init__(self, graph: Graph, width: int) -> None:
        self.graph, self.steps, self.limits = graph, Steps(), (-(2**width), 2**width - 1)
        self.tables: dict[Table, int] = {}
        self.overflows: list[Step] = []
        self.written: dict[Node, Step] = {}
        self.too_wide = ""

    def program(self, result: Node) -> Program:
        last = self.fast(result) or self.converted(result, torch.float32)
        if self.overflows:
            last = functools.reduce(operator.or_, self.overflows).choose(math.nan, last)
        if last.number != len(self.steps.numbers) - 1:
            last * 1
        return Program(self.steps.flat(), list(self.tables))

    def fast(self, result: Node) -> Step | None:
        graph, form = self.graph, fast_form(self.graph, result)
        if form is None:
            return None
        gain, terms = form
        pairs = {term: hoisting.as_pair(graph, term.node) for term in terms if graph.kind(term.node) == MIXED}
        if None in pairs.values():
            return None
        total, hiding = self.write(graph.score), []
        if gain.value != 1:
            total = total * self.converted(gain, torch.float32)
        for term in terms:
            if pair := pairs.get(term):
                step = self.lookup(pair[0], self.hoisted(pair[1]) + self.hoisted(pair[2]))
            else:
                step = self.hoisted(term.node)
            total = total - step if term.is_subtracted else total + step
            hiding += [step] * term.hides
        for step in hiding:  # or a NaN that is hidden would get through the sum
            total = step.equals(-math.inf).choose(-math.inf, total)
        return total

    def lookup(self, node: Node, index: Step) -> Step:
        limits, checked = None if node.is_float else node.bounds, None
        if limits and not lies_within(
            limits, INT32 if node.dtype.itemsize <= 4 and self.limits == INT32 else self.limits
        ):
            limits = checked = max(limits[0], self.limits[0]), min(limits[1], self.limits[1])
            if limits[0] > limits[1]:
                raise TooWideError
        table = self.tables.setdefault(Table(node, checked), len(self.tables))
        return self.steps.add("lookup", limits, index.number, table)

    def hoisted(self, node: Node) -> Step:
        table, along = hoisting.along_its_kind(self.graph, node)
        if along == "distance":
            return self.lookup(table, self.write(self.graph.distance) + (self.graph.sizes.keys - 1))
        return self.lookup(table, self.steps.add(along, INT32) if along else self.steps.constant(0, False))

    def write(self, node: Node) -> Step:
        if node not in self.written:
            try:
                self.written[node] = self._write(node)
            except TooWideError:
                self.too_wide = self.too_wide or node.operation
                raise
        return self.written[node]

    def _write(self, node: Node) -> Step:
        graph = self.graph
        if node.value is not None:
            return self.steps.constant(node.value, node.is_float)
        if node is graph.distance:
            return self.write(graph.query) - self.write(graph.key)
        if node in (graph.score, graph.batch, graph.head, graph.query, graph.key):
            return self.steps.add(node.operation, None if node.is_float else node.bounds)
        if graph.kind(node) != MIXED:
            return self.hoisted(node)
        if node.operation == "cast":
            return self.converted(node.operands[0], node.dtype)
        if node.operation == "place":
            index = self.write(node.operands[0])
            if node.operands[0].bounds[0] < 0:
                index = (index < 0).choose(least(index, -1) + node.detail, index)
            return least(greatest(index, 0), node.detail - 1)
        if node.operation in ELEMENTWISE and (step := self.elementwise(node)):
            return step
        name = name_of(node.detail[0]) if node.operation == "call" else node.operation
        if grid := hoisting.as_grid(graph, node):
            return self.lookup(grid.table, self.write(graph.from_linear(grid.entry)))
        mixed = [x for x in node.operands if x.shape and graph.kind(x) == MIXED]
        what = f"{name} of a tensor of shape {mixed[0].shape}" if mixed else name
        raise refusal(
            f"{what} on {'the score' if node.reads & SCORE else 'both the query and the key'}",
            "the kernels lack it, so it may read only one of the query, the key and their difference",
        )

    def converted(self, node: Node, dtype: torch.dtype) -> Step:
        if self.graph.kind(node) != MIXED and (node.is_float != dtype.is_floating_point or dtype == torch.bool):
            return self.write(self.graph.cast(node, dtype))
        step = self.write(node)
        if dtype.is_floating_point:
            return step.to_float()
        if dtype == torch.bool:
            return step if node.dtype == torch.bool else step.equals(0) ^ 1
        if step.is_float:
            limits = self.limits if dtype == torch.int64 or self.limits != INT32 else INT32
            size = abs(step)
            self.overflows.append((size >= float(limits[1] + 1)) & (size < math.inf))
            step = self.steps.add("to_integer", limits, step.number)
        return self.wrapped(step, dtype)

    def wrapped(self, step: Step, dtype: torch.dtype) -> Step:
        if step.bounds is None or lies_within(step.bounds, bounds.of_type(dtype)):
            return step
        if dtype == torch.bool:
            return step.equals(0) ^ 1
        low, high = bounds.of_type(dtype)
        return ((step ^ -low) & (high - low)) + low if low else step & high

    def elementwise(self, node: Node) -> Step | None:
        name, common = node.operation, self.graph.common_type(node.operation, node.operands)
        base, exponent = node.operands[0].value, node.operands[-1].value
        if name == "pow" and exponent is None and base is not None and base > 0 and node.is_float:
            return exp(self.converted(node.operands[1], common) * math.log(base))
        if name == "pow" and not node.is_float and (exponent is None or exponent < 0):
            return None
        by_number = name == "pow" and exponent is not None and abs(exponent) <= 64
        types = [torch.bool if name == "where" and n == 0 else common for n in range(len(node.operands) - by_number)]
        operands = [self.converted(x, dtype) for x, dtype in zip(node.operands, types, strict=False)]
        if not node.reads & (SCORE | TRAINED):  # then no gradient is shared in a tie
            name = {"minimum": "clamp_max", "maximum": "clamp_min"}.get(name, name)
        self.steps.may_wrap = common.itemsize <= 4  # as it does in torch
        if name == "pow" and not by_number and not node.is_float:
            raise TooWideError
        step = power_by_number(operands[0], exponent) if by_number else ELEMENTWISE[name].write(*operands, *node.detail)
        self.steps.may_wrap = False
        return self.wrapped(step, node.dtype)


def write_program(graph: Graph, result: Node) -> Program:
    for width in _WIDTHS:
        writer = _Writer(graph, width)
        try:
            return writer.program(result)
        except TooWideError:
            continue
    raise refusal(
        f"{writer.too_wide or 'an index'} on integers that may need more than 32 bits",
        "the kernels have no more; convert them to float32 first, or to int32 if they may wrap around",
    )
