"""Score functions, and cases that hold both passes with one to the bound of checking.py.

A function here takes its tensors first. Each is made on first use, with the same values for every type and device.
"""

import functools
import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import cases
import checking
import exattn
import reference
import serving

INF = float("inf")
BATCH, HEADS, LENGTH = 6, 8, 1400  # no case has more


class Tensors:
    def __init__(self, device, dtype=torch.float32, trained=True):
        self.device, self.dtype, self.trained = device, dtype, trained
        self.made = {}

    def _made(self, name, draw):
        if name not in self.made:
            self.made[name] = draw(generator=torch.Generator().manual_seed(zlib.crc32(name.encode())), device="cpu")
            self.made[name] = self.made[name].to(self.device)
            if self.made[name].is_floating_point():
                self.made[name] = self.made[name].to(self.dtype).requires_grad_(self.trained)
        return self.made[name]

    def normal(self, name, *shape):
        return self._made(name, functools.partial(torch.randn, shape))

    def integers(self, name, low, high, *shape):
        return self._made(name, functools.partial(torch.randint, low, high, shape))

    @property
    def leaves(self):
        return {name: tensor for name, tensor in self.made.items() if tensor.requires_grad}


def gain(t, s, b, h, i, j):
    return s * 1.5


def negative_gain(t, s, b, h, i, j):
    return -s / 2


def head_gains(t, s, b, h, i, j):
    return s * t.normal("head_gains", HEADS)[h]


def row_gains(t, s, b, h, i, j):
    """Of either sign, and 0 in every seventh row."""
    return s * (t.normal("gains", BATCH, HEADS, LENGTH)[b, h, i] * (i % 7 != 3))


def row(t, s, b, h, i, j):
    return s - t.normal("row", BATCH, HEADS, LENGTH)[b, h, i]


def key(t, s, b, h, i, j):
    return s + t.normal("key", BATCH, LENGTH)[b, j]


def slopes(t, s, b, h, i, j):
    return s - abs(j - i) * torch.exp2(-(h + 9) / 2)


def distance(t, s, b, h, i, j):
    return s + t.normal("distance", HEADS, 2 * LENGTH)[h, i - j + LENGTH]


def forget_gate(t, s, b, h, i, j):
    decay = F.logsigmoid(t.normal("gates", BATCH, HEADS, LENGTH) + 5).cumsum(-1)
    return s + decay[b, h, i] - decay[b, h, j]


def pair(t, s, b, h, i, j):
    bucket = t.integers("bucket", -13, 13, BATCH, LENGTH)
    return s * 1.5 + t.normal("pair", HEADS, 13, 17)[h, bucket[b, i], bucket[b, j]]


def image(t, s, b, h, i, j):
    """Relative positions in two dimensions."""
    return s - t.normal("image", 2 * LENGTH // 16 + 2, 31)[i // 16 - j // 16 + LENGTH // 16, i % 16 - j % 16 + 15]


def positions(t, s, b, h, i, j):
    """The lookup does the clamping."""
    position = t.integers("position", 0, 60, BATCH, LENGTH)
    return s + t.normal("near", 41)[(position[b, i] - position[b, j]).clamp(-20, 20) + 20]


def every_term(t, s, b, h, i, j):
    for term in (row_gains, pair, row, key, distance):
        s = term(t, s, b, h, i, j)
    return s


def band(t, s, b, h, i, j):
    """It hides whole rows, whole keys, and the first tiles of the later rows."""
    keeps = (i - j < 70) & (j - i <= 30) & (i % 11 != 5) & (j % 13 != 2)
    return torch.where(keeps, distance(t, s, b, h, i, j), -INF)


def blocks(t, s, b, h, i, j):
    return s.masked_fill(i // 48 < j // 48, -INF)


def capped(t, s, b, h, i, j):
    return torch.tanh(s / 3) * 3


def every_lookup(t, s, b, h, i, j):
    """Trained tables along nothing, the row, the key, the distance and a value, and one read twice."""
    shared = t.normal("shared", BATCH, HEADS, LENGTH)
    gate = torch.sigmoid(s * t.normal("head_gains", HEADS)[h] + shared[b, h, i] * shared[b, h, j])
    by_distance = t.normal("distance", HEADS, 2 * LENGTH)[h, i - j + LENGTH]
    return s + gate * by_distance + t.normal("hashed", HEADS, 37)[h, (i ^ j) % 37] * torch.cos(s)


def documents(t, s, b, h, i, j):
    document = t.integers("starts", 0, 50, BATCH, LENGTH).eq(0).cumsum(-1)
    return torch.where((document[b, i] == document[b, j]) & (i >= j), s, -INF)


def float_operations(t, s, b, h, i, j):
    x = t.normal("key", BATCH, LENGTH)[b, j]
    smooth = torch.sqrt(s * s + 1) / (2 + torch.sin(s)) + torch.log(1 + torch.exp(-abs(x + s))) * torch.cos(s - x)
    return torch.minimum(smooth, torch.tanh(x) + 9) + torch.maximum(torch.sigmoid(s), x - 9)


def integer_operations(t, s, b, h, i, j):
    m, n = i * 3 - j * 5 + h + b, j % 7 - 3
    quotient = m // torch.where(n == 0, 9, n) + m % (i % 5 - 6)
    bits = ((m & j) | (i ^ n)) & 15
    real = t.integers("eighths", -40, 40, BATCH, LENGTH)[b, j] / 8 + (i % 9 - 4) / 4
    tests = (m < n).int() + (m <= j).int() + (real < 1).int() + (real <= -1).int() + (real == 0.5).int()
    whole = quotient % 5 + bits + abs(m).clamp(3, 9) + tests + real.int()
    return s * (torch.floor(real) / 8 + 1) + whole / 8


def without_the_score(t, s, b, h, i, j):
    return t.normal("row", BATCH, HEADS, LENGTH)[b, h, i] * t.normal("key", BATCH, LENGTH)[b, j]


FUSED = (gain, negative_gain, head_gains, row_gains, row, key, slopes, distance, forget_gate, pair, image, positions)
FUSED += (every_term, band, blocks)
INTERPRETED = (capped, every_lookup, documents, float_operations, integer_operations, without_the_score)
FUNCTIONS = {function.__name__: function for function in (*FUSED, *INTERPRETED)}


@dataclass(frozen=True)
class Scored(cases.Case):
    function: str = "every_term"
    trained: bool = True

    @property
    def seed(self):
        return zlib.crc32(str(self).encode())


@dataclass(frozen=True)
class ScoredServing(serving.Serving):
    function: str = "every_term"


def bound_to(function, tensors):
    """The function with its tensors, which exist when this returns."""
    score = functools.partial(FUNCTIONS.get(function, function), tensors)
    zero = torch.zeros(1, dtype=torch.int64, device=tensors.device)
    score(zero.float(), zero, zero, zero, zero)
    return score


def _gradients(leaves, *pairs, keeps=True):
    pairs = [(x, d.to(x.dtype)) for x, d in pairs if d is not None and x.requires_grad]
    results, incoming = zip(*pairs, strict=True) if pairs else ((), ())
    found = torch.autograd.grad(results, list(leaves.values()), incoming, retain_graph=keeps, materialize_grads=True)
    return {checking.GRADIENTS.get(name, f"d_{name}"): x for name, x in zip(leaves, found, strict=True)}


def run(call, function, trained=True, attention=exattn.attention, tensors=None):
    """Both passes. The gradient of a function's tensor x is d_x."""
    tensors = tensors or Tensors(call.q.device, trained=trained)
    leaves = {name: x.detach().requires_grad_() for name, x in call.differentiable.items()}
    options = call.options | leaves | {"score": bound_to(function, tensors)}
    if call.tiled:
        options["mask"] = checking.as_block_mask(call)
    out, lse = attention(**options, return_lse=True)
    gradients = _gradients(leaves | tensors.leaves, (out, call.d_out), (lse, call.d_lse), keeps=False)
    return {"out": out.detach(), "lse": lse.detach()} | gradients


def expect(call, function, trained=True):
    d_out, d_lse = (None if x is None else x.nan_to_num(0) for x in (call.d_out, call.d_lse))

    def textbook(dtype, **probe):
        tensors = Tensors(call.q.device, torch.promote_types(dtype, torch.float32), trained)
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in call.differentiable.items()}
        bias = {"bias": call.options["bias"].to(dtype)} if "bias" in call.options else {}
        out, lse = reference.attention(**call.options | bias | leaves | probe, score=bound_to(function, tensors))
        leaves |= tensors.leaves
        return {"out": out.detach(), "lse": lse.detach()} | _gradients(leaves, (out, d_out), (lse, d_lse)), leaves, lse

    plain = textbook(call.q.dtype)[0]
    probe = torch.zeros(call.k.shape, dtype=torch.float64, device=call.k.device, requires_grad=True)
    exact, leaves, lse = textbook(torch.float64, probe=probe)
    effects = _gradients(leaves | {"k": probe}, (lse, (d_out.double() * exact["out"]).abs().sum(-1).mT))
    return {
        name: checking.Expected(
            value, checking.largest_error(plain[name], value), abs(effects.get(name, 0.0)), torch.float32
        )
        for name, value in exact.items()
    }


def check(call, function, label=""):
    results = run(call, function)
    checking.compare(results, expect(call, function), label)
    return results


@functools.lru_cache(maxsize=3)
def _prepared(case, dtype, device):
    call = cases.build(case, dtype, device)
    return call, expect(call, case.function, case.trained)


def type_for(backend, case):
    """The cases of a table take the back end's types in turn."""
    return backend.dtypes[case.seed % len(backend.dtypes)]


def check_case(backend, dtype, case):
    call, expected = _prepared(case, dtype, backend.device)
    checking.compare(run(call, case.function, case.trained), expected, f"{backend.name} {dtype} {case}\n")


@functools.lru_cache(maxsize=3)
def _prepared_request(case, dtype, device):
    request = serving.build(case, dtype, device)
    score = bound_to(case.function, Tensors(device, trained=False))
    request.arguments["score"], request.options = score, request.options | {"score": score}
    return request, request.expect()


def check_serving(backend, case):
    request, expected = _prepared_request(case, type_for(backend, case), backend.device)
    checking.compare(request.run(), expected, f"{backend.name} {request.dtype} {case}\n")
