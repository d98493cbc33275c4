"""Plans under torch.compile, which sees a plan's steps as constants and its tables as one call."""

import torch
from torch import Tensor

from exattn._frameworks.pytorch.score.compiler import constant_to_the_compiler
from exattn._frameworks.pytorch.score.plan import PlainSizes, Plan, plan_of
from exattn._frameworks.pytorch.score.reading import Record

_PLANS: list[Plan] = []  # compiled code names them by number


@constant_to_the_compiler
def numbered_plan(record: Record, sizes: PlainSizes) -> tuple[int, tuple[int, ...]]:
    plan = plan_of(record, sizes)
    if plan not in _PLANS:
        _PLANS.append(plan)
    return _PLANS.index(plan), plan.steps


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def tables_of(number: int, q: Tensor, tensors: list[Tensor | None]) -> list[Tensor]:
    return _PLANS[number].tables.compute(q.device, tensors)
