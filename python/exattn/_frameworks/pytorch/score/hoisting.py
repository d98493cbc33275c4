"""Turns a part of the graph into a table, and an index into it."""

import math
from typing import NamedTuple

import torch

from exattn._frameworks.pytorch.score.graph import (
    BATCH,
    DISTANCE,
    HEAD,
    KEY,
    MIXED,
    PLANE,
    QUERY,
    SCORE,
    TRAINED,
    Graph,
    Linear,
    Node,
    combined,
    in_order,
)

QUERY_OFFSETS, KEY_OFFSETS = -2, -1  # the slots of cu_seqlens and cu_seqlens_k, which follow the captured tensors


class Grid(NamedTuple):
    """A node as table[entry]. The table's node reads digits in place of the query and the key."""

    table: Node
    entry: Linear
    entries: int


def along_its_kind(graph: Graph, node: Node) -> tuple[Node, str | None]:
    """The table of a node that is not MIXED, and the step that it runs along."""
    kind, sizes = graph.kind(node), graph.sizes
    if kind == PLANE:
        return node, None
    place = {QUERY: graph.query, KEY: graph.key, DISTANCE: graph.distance}[kind]
    if node.reads & BATCH and ((kind == QUERY and sizes.packs_queries) or (kind == KEY and sizes.packs_keys)):
        return _along_tokens(graph, node, place), f"{place.operation}_token"
    return _grid(graph, node, [place]).table, place.operation


def _along_tokens(graph: Graph, node: Node, place: Node) -> Node:
    tokens, slot = place.bounds[1] + 1, QUERY_OFFSETS if place is graph.query else KEY_OFFSETS
    token, offsets = graph.digit(1, tokens, tokens), graph.tensor(slot, torch.int64, (graph.sizes.batch + 1,))
    sequence = graph.node("sequence", (offsets, token), torch.int64, limits=graph.batch.bounds)
    position = graph.apply("sub", token, graph.index(offsets, [sequence]))
    # A token that belongs to no sequence must still stay within the bounds.
    position = graph.apply("clamp_max", graph.apply("clamp_min", position, 0), tokens - 1)
    return graph.replaced(node, {graph.batch: sequence, place: position})


def _count(variable: Node) -> int:
    return variable.bounds[1] - variable.bounds[0] + 1


def _grid(graph: Graph, node: Node, variables: list[Node]) -> Grid:
    stride = entries = math.prod(map(_count, variables))
    replacements, index = {}, list[tuple[int, Linear]]()
    for variable in variables:
        stride //= _count(variable)
        digit, low = graph.digit(stride, _count(variable), entries), variable.bounds[0]
        replacements[variable] = graph.cast(graph.apply("add", digit, low) if low else digit, variable.dtype)
        index += [(stride, graph.linear(variable)), (-stride * low, {None: 1})]
    return Grid(graph.replaced(node, replacements), combined(*index), entries)


def _is_separable(graph: Graph, linear: Linear) -> bool:
    return all(atom is None or graph.kind(atom) in (PLANE, QUERY, KEY) for atom in linear)


def _planes(graph: Graph, node: Node) -> int:
    return (graph.sizes.batch if node.reads & BATCH else 1) * (graph.sizes.heads if node.reads & HEAD else 1)


def _budget(graph: Graph, node: Node, table: Node | None = None) -> int:
    """The entries that its table may have: a few for each token, or in all as many as it reads of one tensor."""
    sizes, planes = graph.sizes, _planes(graph, table) if table else 1
    is_for_each_sequence = sizes.packs_queries and table is not None and table.reads & BATCH
    linear = 4 * (sizes.queries + sizes.keys) // (sizes.batch if is_for_each_sequence else 1)
    budget = linear + 256
    for x in in_order([node]):
        # A trained entry costs far more than another.
        if x.operation == "index" and graph.kind(x) == MIXED and x.operands[0].reads & TRAINED == node.reads & TRAINED:
            source, *places = x.operands
            read = math.prod(n for n, place in zip(source.shape, places, strict=False) if graph.kind(place) != PLANE)
            own_planes = math.prod(_planes(graph, y) for y in x.operands if graph.kind(y) == PLANE)
            budget = max(
                budget, min(read, read * own_planes // planes) if graph.kind(source) == PLANE else linear * read
            )
    return min(budget, 2**29)


def as_grid(graph: Graph, root: Node, must_separate: bool = False) -> Grid | None:
    """Over the topmost integers of few values, through which alone it reads the query, the key and the score."""
    budget = _budget(graph, root)
    found: list[Node] = []
    seen: set[Node] = set()

    def visit(node: Node) -> bool:
        if graph.kind(node) == PLANE or node in seen:
            return True
        seen.add(node)
        has_few = node is not root and not node.is_float and not node.shape and _count(node) <= budget
        if has_few and (not must_separate or _is_separable(graph, graph.linear(node))):
            found.append(node)
            return True
        return bool(node.operands) and all(map(visit, node.operands))

    if not root.is_float and _count(root) <= budget and must_separate and _is_separable(graph, graph.linear(root)):
        found.append(root)
    elif not visit(root) or math.prod(map(_count, found)) > budget:
        return None
    grid = _grid(graph, root, found)
    return grid if grid.entries <= _budget(graph, root, grid.table) else None


def _clamped_grid(graph: Graph, root: Node) -> Grid | None:
    """For a function of one clamped sum, whose clamp is then the lookup's."""
    for node in reversed(in_order([root])):
        if node.operation == "place":
            inner, limits = node.operands[0], (-node.detail, node.detail - 1)
        elif node.operation in ("clamp_min", "clamp_max") and not node.is_float:
            inner, limits = node, node.bounds
            while inner.operation in ("clamp_min", "clamp_max") and inner.operands[1].value is not None:
                inner = inner.operands[0]
        else:
            continue
        count = limits[1] - limits[0] + 1
        if graph.kind(inner) != MIXED or count >= 2**30 or not _is_separable(graph, graph.linear(inner)):
            continue
        entry = graph.apply("add", graph.digit(1, count, count), limits[0])
        value = graph.place(entry, node.detail) if node.operation == "place" else graph.cast(entry, node.dtype)
        table = graph.replaced(root, {node: value})
        if graph.kind(table) == PLANE and count <= 2 * _budget(graph, root, table):  # negative indices double it
            return Grid(table, combined((1, graph.linear(inner)), (-limits[0], {None: 1})), count)
    return None


def as_pair(graph: Graph, node: Node) -> tuple[Node, Node, Node] | None:
    """As table[row + key]."""
    if node.reads & SCORE:
        return None
    grid = as_grid(graph, node, must_separate=True) or _clamped_grid(graph, node)
    if grid is None:
        return None
    of_key: Linear = {atom: n for atom, n in grid.entry.items() if atom is not None and graph.kind(atom) == KEY}
    return grid.table, graph.from_linear(combined((1, grid.entry), (-1, of_key))), graph.from_linear(of_key)
