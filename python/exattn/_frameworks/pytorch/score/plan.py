"""What is derived from a record, and kept for the next call that has the same."""

import functools
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from exattn._frameworks.pytorch.score.compiler import hidden_from_the_compiler
from exattn._frameworks.pytorch.score.graph import Sizes
from exattn._frameworks.pytorch.score.program import write_program
from exattn._frameworks.pytorch.score.reading import Record, read, refusal
from exattn._frameworks.pytorch.score.tables import Tables

PlainSizes: TypeAlias = tuple[int, int, int, int, bool, bool]  # the fields of Sizes


class Plan(NamedTuple):
    steps: tuple[int, ...]
    tables: Tables


@functools.lru_cache(64)
def plan_of(record: Record, sizes: PlainSizes) -> Plan:
    try:
        graph, result = read(record, Sizes(*sizes))
        steps, tables = write_program(graph, result)
        return Plan(tuple(steps), Tables(graph, tables))
    except RecursionError:
        raise refusal(f"{len(record[0])} operations", "their chain is too long; compute a table beforehand") from None


@hidden_from_the_compiler
def steps_and_tables(
    record: Record, sizes: PlainSizes, device: torch.device, tensors: list[Tensor | None]
) -> tuple[tuple[int, ...], list[Tensor]]:
    plan = plan_of(record, sizes)
    return plan.steps, plan.tables.compute(device, tensors)
