"""A score function as a graph whose nodes know what they depend on."""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from exattn._frameworks.pytorch.score import bounds
from exattn._frameworks.pytorch.score.bounds import Bounds, lies_within
from exattn._frameworks.pytorch.score.elementwise import ELEMENTWISE

# What a node reads. The distance is query - key. A trained tensor is one that needs a gradient.
SCORE, BATCH, HEAD, QUERY, KEY, DISTANCE, TENSOR, TRAINED = (1 << n for n in range(8))
# A node's kind is QUERY, KEY or DISTANCE if it reads no other of them and no score, or else one of these.
PLANE, MIXED = 0, SCORE | QUERY | KEY | DISTANCE


class Sizes(NamedTuple):
    """At least those of the call. Packed queries or keys count their tokens."""

    batch: int
    heads: int
    queries: int
    keys: int
    packs_queries: bool = False
    packs_keys: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """Its operation is one of ELEMENTWISE, an argument of the function, "distance", or one of these.

    number    `detail` is a Python number, whose type gives way to a tensor's
    full      the same as a tensor
    tensor    the captured tensor in slot `detail`
    cast      its operand, in its own type
    place     its operand as an index into `detail` elements: wrapped if negative, and then clamped
    index     its first operand, at the places that the others give along the leading axes
    stack     a short vector of its operands
    call      any other function of torch; `detail` is a reading.Call whose symbols count the operands
    digit     one coordinate of a table's entry: entry // stride % count, with (stride, count, entries) in `detail`
    sequence  the sequence of a packed token, from the offsets and the token
    """

    operation: str
    operands: tuple["Node", ...]
    detail: Any
    dtype: torch.dtype
    shape: tuple[int, ...]  # for one score
    reads: int
    bounds: Bounds  # of an integer

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def value(self) -> Any:
        """Its number, if it is one."""
        return self.detail if self.operation in ("number", "full") else None


# An integer as whole multiples of nodes. None stands for 1.
Linear: TypeAlias = dict[Node | None, int]


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def combined(*parts: tuple[int, Linear]) -> Linear:
    total: Linear = {}
    for factor, part in parts:
        for atom, multiple in part.items():
            total[atom] = total.get(atom, 0) + factor * multiple
    return {atom: multiple for atom, multiple in total.items() if multiple}


def in_order(roots: Iterable[Node]) -> list[Node]:
    """The nodes and all that they read, with operands first."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for operand in node.operands:
                visit(operand)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


class Graph:
    """Equal nodes are one node."""

    def __init__(self, sizes: Sizes, default_float: torch.dtype) -> None:
        self.sizes, self.default_float = sizes, default_float
        self._nodes: dict[Hashable, Node] = {}
        self._linear: dict[Node, Linear] = {}
        self.score = self.node("score", (), torch.float32, reads=SCORE)
        self.batch = self.node("batch", (), torch.int64, reads=BATCH, limits=(0, sizes.batch - 1))
        self.head = self.node("head", (), torch.int64, reads=HEAD, limits=(0, sizes.heads - 1))
        self.query = self.node("query", (), torch.int64, reads=QUERY, limits=(0, sizes.queries - 1))
        self.key = self.node("key", (), torch.int64, reads=KEY, limits=(0, sizes.keys - 1))
        self.distance = self.node(
            "distance", (), torch.int64, reads=DISTANCE, limits=(1 - sizes.keys, sizes.queries - 1)
        )

    def node(
        self,
        operation: str,
        operands: tuple[Node, ...],
        dtype: torch.dtype,
        detail: Any = None,
        shape: tuple[int, ...] = (),
        reads: int = 0,
        limits: Bounds | None = None,
    ) -> Node:
        key = operation, operands, dtype, detail, shape
        if key not in self._nodes:
            for operand in operands:
                reads |= operand.reads
            if dtype.is_floating_point:
                limits = 0, 0
            elif limits is None or not lies_within(limits, bounds.of_type(dtype)):
                limits = bounds.of_type(dtype)
            self._nodes[key] = Node(operation, operands, detail, dtype, shape, reads, limits)
        return self._nodes[key]

    def kind(self, node: Node) -> int:
        kind = node.reads & MIXED
        if kind == DISTANCE and node.reads & BATCH and self.sizes.packs_queries:
            return MIXED  # a table for each sequence would grow with sequences x tokens
        return kind if kind in (PLANE, QUERY, KEY, DISTANCE) else MIXED

    def number(self, value: float) -> Node:
        if isinstance(value, float):
            return self.node("number", (), self.default_float, value)
        dtype = torch.bool if isinstance(value, bool) else torch.int64
        return self.node("number", (), dtype, value, limits=(int(value), int(value)))

    def full(self, value: float, dtype: torch.dtype) -> Node:
        if dtype.is_floating_point:
            return self.node("full", (), dtype, float(value))
        whole = bool(value) if dtype == torch.bool else int(value)
        return self.node("full", (), dtype, whole, limits=(int(whole), int(whole)))

    def tensor(self, slot: int, dtype: torch.dtype, shape: tuple[int, ...], is_trained: bool = False) -> Node:
        return self.node("tensor", (), dtype, slot, shape, TENSOR | (TRAINED if is_trained else 0))

    def digit(self, stride: int, count: int, entries: int) -> Node:
        return self.node("digit", (), torch.int64, (stride, count, entries), limits=(0, count - 1))

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if x.operation == "number":
            return self.full(x.value, dtype)
        if x.dtype == dtype:
            return x
        if x.operation == "stack":
            return self.stack([self.cast(element, dtype) for element in x.operands])
        return self.node("cast", (x,), dtype, shape=x.shape, limits=None if x.is_float else x.bounds)

    def stack(self, elements: list[Node]) -> Node:
        return self.node("stack", tuple(elements), elements[0].dtype, shape=(len(elements),))

    def place(self, index: Node, size: int) -> Node:
        index = self.cast(index, torch.int64)
        if lies_within(index.bounds, (0, size - 1)):
            return index
        return self.node("place", (index,), torch.int64, size, limits=(0, size - 1))

    def index(self, source: Node, indices: Iterable[Node]) -> Node:
        places = tuple(self.place(index, size) for index, size in zip(indices, source.shape, strict=False))
        if source.operation == "stack" and places[0].value is not None:
            return source.operands[int(places[0].value)]
        leading = source.operands if source.operation == "index" else (source,)
        return self.node("index", (*leading, *places), source.dtype, shape=source.shape[len(places) :])

    def common_type(self, operation: str, operands: Iterable[Node]) -> torch.dtype:
        """The type in which torch computes, if all operands are scalars."""
        typing, promoted = ELEMENTWISE[operation].typing, list(operands)[operation == "where" :]
        tensors = [x.dtype for x in promoted if x.operation != "number"]
        dtype = functools.reduce(torch.promote_types, tensors, torch.bool)
        dtype = max([dtype, *(x.dtype for x in promoted)], key=_category)
        if typing == "logic":
            return torch.bool
        return self.default_float if typing == "float" and not dtype.is_floating_point else dtype

    def apply(self, operation: str, *given: Node | float, settings: tuple[Any, ...] = ()) -> Node:
        """An elementwise operation on scalars."""
        operands = tuple(x if isinstance(x, Node) else self.number(x) for x in given)
        common = self.common_type(operation, operands)
        dtype = common if ELEMENTWISE[operation].typing in ("same", "float") else torch.bool
        limits = None if common.is_floating_point else bounds.of_result(operation, *(x.bounds for x in operands))
        node = self.node(operation, operands, dtype, settings, limits=limits)
        return self._unmixed(node, common) if node.reads & MIXED not in (PLANE, QUERY, KEY, DISTANCE) else node

    def _unmixed(self, node: Node, common: torch.dtype) -> Node:
        """Finds the distance in sums and comparisons of the indices."""
        if node.operation not in ("add", "sub", *bounds.COMPARISONS):
            return node
        operands = [x.operands[0] if x.operation == "cast" and x.is_float else x for x in node.operands]
        if common.is_floating_point:
            are_exact = all(x.dtype in (torch.float32, torch.float64) for x in node.operands if x.is_float) and all(
                not x.is_float and lies_within(x.bounds, (-(2**23), 2**23)) for x in operands
            )
            if not are_exact:
                return node
            return self.cast(self.apply(node.operation, *(self.cast(x, torch.int64) for x in operands)), node.dtype)
        if node.operation in bounds.COMPARISONS:
            if not all(lies_within(x.bounds, (-(2**29), 2**29)) for x in operands) or common.itemsize < 4:
                return node
            difference = self.from_linear(combined((1, self.linear(operands[0])), (-1, self.linear(operands[1]))))
            is_simpler = self.kind(difference) != MIXED or {self.kind(x) for x in operands} == {QUERY, KEY}
            return self.node(node.operation, (difference, self.number(0)), torch.bool, ()) if is_simpler else node
        if node in self.linear(node):
            return node
        simpler = self.from_linear(self.linear(node))
        return node if simpler.reads & MIXED not in (PLANE, QUERY, KEY, DISTANCE) else self.cast(simpler, node.dtype)

    def linear(self, node: Node) -> Linear:
        if node not in self._linear:
            self._linear[node] = self._find_linear(node)
        return self._linear[node]

    def _find_linear(self, node: Node) -> Linear:
        if node.value is not None:
            return combined((int(node.value), {None: 1}))
        if node is self.distance:
            return {self.query: 1, self.key: -1}
        may_wrap = node.dtype != torch.int64 and node.bounds == bounds.of_type(node.dtype)
        if may_wrap or node.shape or any(x.is_float for x in node.operands):
            return {node: 1}
        factors = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}.get(node.operation)
        if factors:
            return combined(*zip(factors, map(self.linear, node.operands), strict=True))
        if node.operation == "mul":
            for factor, other in (node.operands, node.operands[::-1]):
                if factor.value is not None:
                    return combined((int(factor.value), self.linear(other)))
        return {node: 1}

    def from_linear(self, linear: Linear) -> Node:
        """As an int64, with the terms of each kind together."""
        terms = dict(linear)
        if terms.get(self.query, 0) == -terms.get(self.key, 0) != 0:
            terms[self.distance] = terms.pop(self.query)
            del terms[self.key]
        constant = terms.pop(None, 0)
        groups: dict[int, Node] = {}
        for atom, multiple in terms.items():
            assert atom is not None
            term, kind = self.cast(atom, torch.int64), self.kind(atom)
            term = term if multiple == 1 else self._plain("mul", term, self.number(multiple))
            groups[kind] = self._plain("add", groups[kind], term) if kind in groups else term
        if not groups:
            return self.full(constant, torch.int64)
        total, *others = (groups[kind] for kind in sorted(groups))
        total = self._plain("add", total, self.number(constant)) if constant else total
        return functools.reduce(functools.partial(self._plain, "add"), others, total)

    def _plain(self, operation: str, a: Node, b: Node) -> Node:
        return self.node(operation, (a, b), torch.int64, (), limits=bounds.of_result(operation, a.bounds, b.bounds))

    def replaced(self, root: Node, replacements: dict[Node, Node]) -> Node:
        """Each replacement has the type and the values of what it replaces."""
        new = dict(replacements)
        for node in in_order([root]):
            if node not in new and any(x in new for x in node.operands):
                operands = tuple(new.get(x, x) for x in node.operands)
                new[node] = self.node(node.operation, operands, node.dtype, node.detail, node.shape, 0, node.bounds)
        return new.get(root, root)
