"""Plans under torch.compile, which sees a plan's steps as constants and its tables as one call."""

import torch
from torch import Tensor

from exattn._frameworks.pytorch.score.plan import Plan, plan_of
from exattn._frameworks.pytorch.score.reading import Record

_PLANS: list[Plan] = []  # compiled code names them by number


@torch.compiler.assume_constant_result
def numbered_plan(record: Record, sizes: tuple[int, int, int, int, bool, bool]) -> tuple[int, tuple[int, ...]]:
    plan = plan_of(record, sizes)
    if plan not in _PLANS:
        _PLANS.append(plan)
    return _PLANS.index(plan), plan.steps


@torch.compiler.allow_in_graph
def tables_of(number: int, q: Tensor, tensors: list[Tensor | None]) -> list[Tensor]:
    return _PLANS[number].tables.compute(q.device, tensors)
