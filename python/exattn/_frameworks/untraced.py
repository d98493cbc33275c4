"""Libraries that neither differentiate nor trace, so that each operator simply runs."""

from collections.abc import Iterable

from exattn import _operators
from exattn._frameworks.base import Array, Framework, Problem


class Untraced(Framework):
    def attention(self, problem: Problem, return_lse: bool) -> tuple[Array, ...]:
        return _operators.forward(self, problem, return_lse)

    def backward(self, problem: Problem) -> tuple[Array, ...]:
        return _operators.backward(self, problem)

    def merge(self, outs: tuple[Array, ...], lses: tuple[Array, ...], layout: int) -> tuple[Array, Array]:
        return _operators.merge(self, outs, lses, layout)

    def note_written(self, arrays: Iterable[Array]) -> None:
        """They keep no record of writes."""
