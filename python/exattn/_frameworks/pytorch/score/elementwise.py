"""The operations that the kernels can apply to each score: how torch runs each, and how it becomes steps.

Where a function has a corner, the steps give torch's gradient there.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import functional

from exattn._frameworks.pytorch.score.steps import Step


class Elementwise(NamedTuple):
    operands: int
    # "same" promotes them, "float" also makes floats of integers, "test" gives a boolean, and "logic" takes them too.
    typing: Literal["same", "float", "test", "logic"]
    run: Callable[..., Any]
    write: Callable[..., Step]
    settings: tuple[tuple[str, Any], ...] = ()  # the arguments that follow the operands, with their defaults


def _native(name: str) -> Callable[..., Step]:
    return lambda x, *others: x.apply(name, *others)


exp, log, tanh, sigmoid, sqrt, sin, cos = map(_native, ("exp", "log", "tanh", "sigmoid", "sqrt", "sin", "cos"))
least, greatest = _native("minimum"), _native("maximum")  # in a tie the first has the gradient


def _shared_tie(extreme: Callable[..., Step]) -> Callable[[Step, Step], Step]:
    return lambda a, b: extreme(a, b) * 0.5 + extreme(b, a) * 0.5 if a.is_float else extreme(a, b)


def _relu(x: Step) -> Step:
    return greatest(x.like(0), x)


def _sign(x: Step) -> Step:
    sign = (x > 0) - (x < 0)
    return sign.to_float() if x.is_float else sign


def _floor(x: Step) -> Step:
    return x.apply("floor") if x.is_float else x


def _trunc(x: Step) -> Step:
    return (x < 0).choose(-_floor(-x), _floor(x))


def _is_odd(whole: Step) -> Step:
    return _floor(whole * 0.5) * 2 < whole


def _round(x: Step) -> Step:
    if not x.is_float:
        return x
    below = _floor(x)
    return below + ((x - below > 0.5) | ((x - below).equals(0.5) & _is_odd(below))).to_float()


def _floor_divide(a: Step, b: Step) -> Step:
    if not a.is_float:
        return a.apply("floor_divide", b)
    guess = _floor(a / b)  # the rounded quotient may lie on the wrong side of a whole number
    rest = (b < 0).choose(guess * b - a, a - guess * b)
    return guess + ((rest >= abs(b)) - (rest < 0)).to_float()


def _trunc_divide(a: Step, b: Step) -> Step:
    size = _floor_divide(abs(a), abs(b))
    return ((a < 0) ^ (b < 0)).choose(-size, size)


def _remainder(a: Step, b: Step) -> Step:
    return a - _floor_divide(a, b) * b if a.is_float else a.apply("remainder", b)


def _log1p(x: Step) -> Step:
    rounded = x + 1
    return log(rounded) - (abs(x) < 1).choose((rounded - 1 - x) / rounded, 0)


def _expm1(x: Step) -> Step:
    return (abs(x) < 1).choose(tanh(x * 0.5) * (exp(x) + 1), exp(x) - 1)


def _softplus(x: Step, beta: float = 1, threshold: float = 20) -> Step:
    if beta != 1:
        return _softplus(x * beta, 1, threshold) * (1 / beta)
    return (x > min(threshold, 80)).choose(x, _log1p(exp(x)))


def _logaddexp(a: Step, b: Step) -> Step:
    high, low = (a < b).choose(b, a), (a < b).choose(a, b)
    return (abs(high).equals(math.inf) & low.equals(low)).choose(high, high + _log1p(exp(low - high)))


def _rough_erf(x: Step) -> Step:
    """Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    t = 1 / ((x < 0).choose(-x, x) * 0.3275911 + 1)  # abs has no slope at 0
    total = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        total = (total + coefficient) * t
    size = 1 - total * exp(-(x * x))
    return (x < 0).choose(-size, size)


def _erf(x: Step) -> Step:
    series = x.like(0)
    for n in range(4, -1, -1):
        series = series * (x * x) + (-1) ** n * 2 / math.sqrt(math.pi) / (math.factorial(n) * (2 * n + 1))
    return (abs(x) < 0.4).choose(series * x, _rough_erf(x))


def _gelu(x: Step, approximate: str) -> Step:
    if approximate == "tanh":
        return x * sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi))
    return x * (_rough_erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def _hardtanh(x: Step, low: float, high: float) -> Step:
    return least(x.like(high), greatest(x.like(low), x))


def _power(x: Step, y: Step) -> Step:
    size = exp(y * log(abs(x)))
    signed = _floor(y).equals(y).choose(_is_odd(y).choose(-size, size), math.nan)
    at_zero = y.equals(1).choose(x, (y < 0).choose(math.inf, y.equals(0).to_float()))
    return x.equals(0).choose(at_zero, (x < 0).choose(signed, size))


def power_by_number(x: Step, y: float) -> Step:
    if y in (0, 1):
        return x if y else x.like(1)
    if y < 0:
        return 1 / power_by_number(x, -y)
    if y == 0.5:
        return sqrt(x)
    if y % 1 != 0:
        return x.equals(0).choose(0, exp(log(x) * y))
    half = power_by_number(x, y // 2)
    return half * half * x if y % 2 else half * half


def _unary(run: Callable[..., Any], write: Callable[..., Step], **settings: Any) -> Elementwise:
    return Elementwise(1, "float", run, write, tuple(settings.items()))


ELEMENTWISE = {
    "add": Elementwise(2, "same", operator.add, operator.add),
    "sub": Elementwise(2, "same", operator.sub, operator.sub),
    "mul": Elementwise(2, "same", operator.mul, operator.mul),
    "div": Elementwise(2, "float", torch.div, operator.truediv),
    "floor_divide": Elementwise(2, "same", functools.partial(torch.div, rounding_mode="floor"), _floor_divide),
    "trunc_divide": Elementwise(2, "same", functools.partial(torch.div, rounding_mode="trunc"), _trunc_divide),
    "remainder": Elementwise(2, "same", torch.remainder, _remainder),
    "fmod": Elementwise(2, "same", torch.fmod, lambda a, b: a - _trunc_divide(a, b) * b),
    "pow": Elementwise(2, "same", torch.pow, _power),
    "minimum": Elementwise(2, "same", torch.minimum, _shared_tie(least)),
    "maximum": Elementwise(2, "same", torch.maximum, _shared_tie(greatest)),
    "clamp_min": Elementwise(2, "same", torch.clamp_min, greatest),
    "clamp_max": Elementwise(2, "same", torch.clamp_max, least),
    "logaddexp": Elementwise(2, "float", torch.logaddexp, _logaddexp),
    "where": Elementwise(3, "same", torch.where, Step.choose),
    "bitwise_and": Elementwise(2, "same", operator.and_, operator.and_),
    "bitwise_or": Elementwise(2, "same", operator.or_, operator.or_),
    "bitwise_xor": Elementwise(2, "same", operator.xor, operator.xor),
    "lt": Elementwise(2, "test", operator.lt, operator.lt),
    "le": Elementwise(2, "test", operator.le, operator.le),
    "gt": Elementwise(2, "test", operator.gt, operator.gt),
    "ge": Elementwise(2, "test", operator.ge, operator.ge),
    "eq": Elementwise(2, "test", operator.eq, Step.equals),
    "ne": Elementwise(2, "test", operator.ne, lambda a, b: a.equals(b) ^ 1),
    "isnan": Elementwise(1, "test", torch.isnan, lambda x: x.equals(x) ^ 1),
    "isinf": Elementwise(1, "test", torch.isinf, lambda x: abs(x.to_float()).equals(math.inf)),
    "isfinite": Elementwise(1, "test", torch.isfinite, lambda x: abs(x.to_float()) < math.inf),
    "logical_not": Elementwise(1, "logic", torch.logical_not, lambda x: x ^ 1),
    "logical_and": Elementwise(2, "logic", torch.logical_and, operator.and_),
    "logical_or": Elementwise(2, "logic", torch.logical_or, operator.or_),
    "logical_xor": Elementwise(2, "logic", torch.logical_xor, operator.xor),
    "neg": Elementwise(1, "same", operator.neg, operator.neg),
    "abs": Elementwise(1, "same", torch.abs, abs),
    "sign": Elementwise(1, "same", torch.sign, _sign),
    "relu": Elementwise(1, "same", torch.relu, _relu),
    "floor": Elementwise(1, "same", torch.floor, _floor),
    "ceil": Elementwise(1, "same", torch.ceil, lambda x: -_floor(-x)),
    "trunc": Elementwise(1, "same", torch.trunc, _trunc),
    "round": Elementwise(1, "same", torch.round, _round),
    "frac": _unary(torch.frac, lambda x: x - _trunc(x)),
    "reciprocal": _unary(torch.reciprocal, lambda x: 1 / x),
    "sqrt": _unary(torch.sqrt, sqrt),
    "rsqrt": _unary(torch.rsqrt, lambda x: 1 / sqrt(x)),
    "exp": _unary(torch.exp, exp),
    "exp2": _unary(torch.exp2, lambda x: exp(x * math.log(2))),
    "expm1": _unary(torch.expm1, _expm1),
    "log": _unary(torch.log, log),
    "log2": _unary(torch.log2, lambda x: log(x) / math.log(2)),
    "log10": _unary(torch.log10, lambda x: log(x) / math.log(10)),
    "log1p": _unary(torch.log1p, _log1p),
    "sin": _unary(torch.sin, sin),
    "cos": _unary(torch.cos, cos),
    "tan": _unary(torch.tan, lambda x: sin(x) / cos(x)),
    "sinh": _unary(torch.sinh, lambda x: (_expm1(x) - _expm1(-x)) * 0.5),
    "cosh": _unary(torch.cosh, lambda x: (exp(x) + exp(-x)) * 0.5),
    "tanh": _unary(torch.tanh, tanh),
    "erf": _unary(torch.erf, _erf),
    "sigmoid": _unary(torch.sigmoid, sigmoid),
    "logsigmoid": _unary(functional.logsigmoid, lambda x: -_softplus(-x)),
    "softplus": _unary(functional.softplus, _softplus, beta=1, threshold=20),
    "silu": _unary(functional.silu, lambda x: x * sigmoid(x)),
    "mish": _unary(functional.mish, lambda x: x * tanh(_softplus(x))),
    "gelu": _unary(functional.gelu, _gelu, approximate="none"),
    "elu": _unary(functional.elu, lambda x, alpha: (x > 0).choose(x, _expm1(x) * alpha), alpha=1.0),
    "leaky_relu": _unary(functional.leaky_relu, lambda x, slope: (x > 0).choose(x, x * slope), negative_slope=0.01),
    "hardtanh": _unary(functional.hardtanh, _hardtanh, min_val=-1.0, max_val=1.0),
    "relu6": _unary(functional.relu6, lambda x: _hardtanh(x, 0, 6)),
    "softsign": _unary(functional.softsign, lambda x: x / (abs(x) + 1)),
}
