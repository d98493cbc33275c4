"""What is derived from a record, and kept for the next call that has the same."""

import functools
from typing import NamedTuple

from exattn._frameworks.pytorch.score.graph import Sizes
from exattn._frameworks.pytorch.score.program import write_program
from exattn._frameworks.pytorch.score.reading import Record, read
from exattn._frameworks.pytorch.score.tables import Tables


class Plan(NamedTuple):
    steps: tuple[int, ...]
    tables: Tables


@functools.lru_cache(64)
def plan_of(record: Record, sizes: tuple[int, int, int, int, bool, bool]) -> Plan:
    graph, result = read(record, Sizes(*sizes))
    steps, tables = write_program(graph, result)
    return Plan(tuple(steps), Tables(graph, tables))
