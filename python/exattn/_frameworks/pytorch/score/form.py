"""Brings a function into the fast form: gain * score, plus one term for each of row, key, distance and pair."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from exattn._frameworks.pytorch.score.graph import MIXED, PLANE, QUERY, SCORE, Graph, Node

_MOST_TERMS = 256  # before they are merged. A sum that is used twice doubles them


class Term(NamedTuple):
    node: Node
    is_subtracted: bool = False
    hides: bool = False  # it is -inf where a condition fails, whatever the score


class _Sum(NamedTuple):
    """gain * score + terms where all conditions hold, and else -inf."""

    gain: Node | None
    terms: tuple[Term, ...] = ()
    conditions: tuple[Node, ...] = ()


class _NoFormError(Exception):
    pass


def _wide(graph: Graph, node: Node) -> Node:
    return node if node.dtype == torch.float64 and node.value is None else graph.cast(node, torch.float32)


def _total(graph: Graph, terms: list[Term]) -> Term:
    """Keeps the sign of the first, so that a single term needs no work."""
    total = _wide(graph, terms[0].node) if terms else graph.full(0, torch.float32)
    for term in terms[1:]:
        operation = "add" if term.is_subtracted == terms[0].is_subtracted else "sub"
        total = graph.apply(operation, total, _wide(graph, term.node))
    return Term(total, bool(terms) and terms[0].is_subtracted)


def _signed(graph: Graph, term: Term) -> Node:
    return graph.apply("neg", term.node) if term.is_subtracted else term.node


class _Algebra:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sum_of = functools.cache(self._sum_of)

    def _sum_of(self, node: Node) -> _Sum:
        if node is self.graph.score:
            return _Sum(self.graph.full(1, torch.float32))
        if self.graph.kind(node) == MIXED and node.is_float:
            try:
                return self.split(node)
            except _NoFormError:
                pass
        if node.reads & SCORE:
            raise _NoFormError
        return _Sum(None, () if node.value == 0 else (Term(node),))

    def split(self, node: Node) -> _Sum:
        match node.operation, node.operands:
            case "add", (a, b):
                return self.added(self.sum_of(a), self.sum_of(b))
            case "sub", (a, b):
                return self.added(self.sum_of(a), self.negated(self.sum_of(b)))
            case "neg", (a,):
                return self.negated(self.sum_of(a))
            case "cast", (a,) if a.is_float:
                return self.sum_of(a)
            case (("mul" | "div"), (a, b)) if self.graph.kind(b) in (PLANE, QUERY):
                return self.scaled(node.operation, self.sum_of(a), b)
            case "mul", (a, b) if self.graph.kind(a) in (PLANE, QUERY):
                return self.scaled("mul", self.sum_of(b), a)
            case "where", (condition, a, b) if node.reads & SCORE and not condition.reads & SCORE:
                return self.chosen(condition, a, b)
        raise _NoFormError

    def arithmetic(self, operation: str, a: Node, b: Node) -> Node:
        if a.value is not None and b.value:
            value = {"add": a.value + b.value, "mul": a.value * b.value, "div": a.value / b.value}[operation]
            return self.graph.full(value, torch.float32)
        if operation == "mul" and a.value == 1:
            return _wide(self.graph, b)
        return self.graph.apply(operation, _wide(self.graph, a), _wide(self.graph, b) if b.value is None else b.value)

    def added(self, a: _Sum, b: _Sum) -> _Sum:
        if len(a.terms + b.terms + a.conditions + b.conditions) > _MOST_TERMS:
            raise _NoFormError
        gain = self.arithmetic("add", a.gain, b.gain) if a.gain and b.gain else a.gain or b.gain
        return _Sum(gain, a.terms + b.terms, a.conditions + b.conditions)

    def negated(self, x: _Sum) -> _Sum:
        if x.conditions:
            raise _NoFormError
        gain = x.gain and self.arithmetic("mul", x.gain, self.graph.number(-1.0))
        return _Sum(gain, tuple(Term(term.node, not term.is_subtracted) for term in x.terms))

    def scaled(self, operation: str, x: _Sum, factor: Node) -> _Sum:
        if x.conditions and not 0 < (factor.value or 0) < math.inf:
            raise _NoFormError
        terms = tuple(Term(self.arithmetic(operation, term.node, factor), term.is_subtracted) for term in x.terms)
        return _Sum(x.gain and self.arithmetic(operation, x.gain, factor), terms, x.conditions)

    def chosen(self, condition: Node, chosen: Node, other: Node) -> _Sum:
        graph, fails = self.graph, self.graph.apply("logical_not", condition)
        if -math.inf in (chosen.value, other.value):
            kept, keeps = (chosen, condition) if other.value == -math.inf else (other, fails)
            return self.added(self.sum_of(kept), _Sum(None, (), (keeps,)))
        a, b = self.sum_of(chosen), self.sum_of(other)
        if not (a.gain and b.gain) or len(a.conditions + b.conditions) > _MOST_TERMS:
            raise _NoFormError
        shared, only_a, only_b = [], [], list(b.terms)
        for term in a.terms:
            if term in only_b:
                shared.append(only_b.pop(only_b.index(term)))
            else:
                only_a.append(term)
        if only_a or only_b:
            either = (_signed(graph, _total(graph, terms)) for terms in (only_a, only_b))
            shared.append(Term(graph.apply("where", condition, *either)))
        conditions = [
            graph.apply("logical_or", x, y) for x, side in ((fails, a), (condition, b)) for y in side.conditions
        ]
        gain = a.gain if a.gain is b.gain else graph.apply("where", condition, a.gain, b.gain)
        return _Sum(gain, tuple(shared), tuple(conditions))


def _conjuncts(graph: Graph, condition: Node, seen: set[tuple[Node, bool]], is_negated: bool = False) -> Iterator[Node]:
    if (condition, is_negated) in seen:
        return
    seen.add((condition, is_negated))
    splits = ("bitwise_or", "logical_or") if is_negated else ("bitwise_and", "logical_and")
    if graph.kind(condition) == MIXED and condition.operation in (*splits, "logical_not"):
        for operand in condition.operands:
            yield from _conjuncts(
                graph, graph.cast(operand, torch.bool), seen, is_negated ^ (len(condition.operands) == 1)
            )
    elif condition.value is None or condition.value == is_negated:
        yield graph.apply("logical_not", condition) if is_negated else condition


def fast_form(graph: Graph, result: Node) -> tuple[Node, list[Term]] | None:
    """The gain, and at most one term of each kind. The MIXED one has yet to prove that it is a pair."""
    try:
        gain, terms, conditions = _Algebra(graph).sum_of(result)
    except _NoFormError:
        return None
    if gain is None or graph.kind(gain) not in (PLANE, QUERY):
        return None
    groups: dict[int, tuple[list[Term], list[Node]]] = {}
    for term in terms:
        groups.setdefault(graph.kind(term.node) or QUERY, ([], []))[0].append(term)
    for condition in (part for whole in conditions for part in _conjuncts(graph, whole, set())):
        groups.setdefault(graph.kind(condition) or QUERY, ([], []))[1].append(condition)
    merged = []
    for alike, keeps in groups.values():
        total = _total(graph, alike)
        if keeps:
            kept = functools.reduce(functools.partial(graph.apply, "logical_and"), keeps)
            total = Term(graph.apply("where", kept, _signed(graph, total), -math.inf), hides=True)
        merged.append(total)
    return gain, merged
