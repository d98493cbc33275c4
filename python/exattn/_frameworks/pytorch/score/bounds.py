"""The least and the greatest value that an integer can have."""

from typing import TypeAlias

import torch

Bounds: TypeAlias = tuple[int, int]

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def of_type(dtype: torch.dtype) -> Bounds:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def lies_within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _size(x: Bounds) -> int:
    return max(-x[0], x[1])


def _hull(*values: int) -> Bounds:
    return min(values), max(values)


def of_result(operation: str, *operands: Bounds) -> Bounds | None:
    """Before the result wraps around. None if nothing is known."""
    a, b = operands[0], operands[-1]
    match operation:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "neg":
            return -a[1], -a[0]
        case "mul":
            return _hull(*(x * y for x in a for y in b))
        case "minimum" | "clamp_max":
            return min(a[0], b[0]), min(a[1], b[1])
        case "maximum" | "clamp_min":
            return max(a[0], b[0]), max(a[1], b[1])
        case "abs":
            return max(a[0], -a[1], 0), _size(a)
        case "sign":
            return -1, 1
        case "where":
            return _hull(*operands[1], *b)
        case "floor_divide":
            return _hull(*(x // y for x in a for y in b)) if b[0] > 0 or b[1] < 0 else (-_size(a), _size(a))
        case "remainder":
            return min(b[0] + 1, 0), max(b[1] - 1, 0)
        case "pow" if b[0] == b[1] and 0 <= b[0] < 64:
            return _hull(*(x ** b[0] for x in (*a, min(max(0, a[0]), a[1]))))
        case "pow" if a[0] > 0 and lies_within(b, (0, 63)):
            return a[0] ** b[0], a[1] ** b[1]
        case "bitwise_and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(x[1] for x in (a, b) if x[0] >= 0)
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            power = 1 << max(max(x, ~x).bit_length() for x in (*a, *b))
            return -power if min(a[0], b[0]) < 0 else 0, power - 1
    return (0, 1) if operation in COMPARISONS else None
