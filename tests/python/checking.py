"""Runs both passes and holds every result to the error bound.

The largest error may be twice that of plain attention in the same type (three times for gradients), plus a rounding
step of the result. Gradients other than dv may also carry the effect of a rounding step in sum(d_out * out): that of
float32, unless `backward` is given a 16-bit output.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import exattn
import reference

GRADIENTS = {"q": "dq", "k": "dk", "v": "dv", "bias": "d_bias", "sinks": "d_sinks"}
AXES = {
    "out": ("batch", "row", "head", "column"),
    "dq": ("batch", "row", "head", "column"),
    "dk": ("batch", "key", "head", "column"),
    "dv": ("batch", "key", "head", "column"),
    "lse": ("batch", "head", "row"),
    "row_max": ("batch", "head", "row"),
    "t_out": ("batch", "row", "head", "column"),
    "t_lse": ("batch", "head", "row"),
    "d_bias": ("batch", "head", "row", "key"),
    "d_sinks": ("head",),
    "mask": ("batch", "head", "row", "key"),
}


@dataclass
class Call:
    """Its tensors have the default order of axes, whatever the layout."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    d_lse: Tensor | None = None
    options: dict = field(default_factory=dict)  # those that change the meaning
    layout: str = "bshd"
    deterministic: bool = True
    tiled: bool = False  # the mask is passed as a BlockMask
    buffers: dict = field(default_factory=dict)  # for out, dq, dk and dv; if given, autograd is not used

    @property
    def differentiable(self):
        names = [n for n in GRADIENTS if n in self.options and not (n == "bias" and "key_indices" in self.options)]
        return {"q": self.q, "k": self.k, "v": self.v} | {n: self.options[n] for n in names}


def as_block_mask(call):
    mask, keys = call.options["mask"], -1 if call.q.ndim == 3 else call.k.shape[1]
    mask = mask[(None,) * (4 - mask.ndim)]
    return exattn.BlockMask.from_dense(mask.expand(-1, -1, call.q.shape[-3], keys))


def run(call):
    def turned(tensor):
        return tensor.transpose(-3, -2) if call.layout == "bhsd" else tensor

    options = call.options | {"layout": call.layout, "deterministic": call.deterministic}
    if call.tiled:
        options["mask"] = as_block_mask(call)
    inputs = {name: turned(t) if name in "qkv" else t for name, t in call.differentiable.items()}
    if call.buffers:
        buffers = {name: turned(t.fill_(torch.nan)) for name, t in call.buffers.items()}
        buffers |= {GRADIENTS[n]: torch.full_like(t, torch.nan) for n, t in inputs.items() if n not in "qkv"}
        out, lse = exattn.attention(**options | inputs, return_lse=True, out=buffers.pop("out"))
        exattn.backward(turned(call.d_out), out=out, lse=lse, d_lse=call.d_lse, **options | inputs | buffers)
        results = {"out": out, "lse": lse} | buffers
    else:
        leaves = {name: t.detach().requires_grad_() for name, t in inputs.items()}
        out, lse = exattn.attention(**options | leaves, return_lse=True)
        results = {"out": out.detach(), "lse": lse.detach()} | _gradients(
            leaves, out, lse, turned(call.d_out), call.d_lse
        )
    return {name: turned(t) if name in ("out", "dq", "dk", "dv") else t for name, t in results.items()}


def _gradients(leaves, out, lse, d_out, d_lse):
    pairs = [(t, d.to(t.dtype)) for t, d in ((out, d_out), (lse, d_lse)) if d is not None and t.requires_grad]
    if not pairs:
        return {GRADIENTS[name]: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    results, incoming = zip(*pairs, strict=True)
    found = torch.autograd.grad(results, list(leaves.values()), incoming, retain_graph=True, materialize_grads=True)
    return {GRADIENTS[name]: gradient.detach() for name, gradient in zip(leaves, found, strict=True)}


class Expected(NamedTuple):
    exact: Tensor
    plain_error: Tensor
    delta_effect: Tensor | float  # of an error of sum(|d_out * out|) in each row's sum(d_out * out)
    output_type: torch.dtype  # as the backward pass reads it
    allowance: Tensor | float = 0.0  # for the short sums of FP8 tensor cores


def rounding_step(dtype):
    return 2e-5 if dtype == torch.float32 else torch.finfo(dtype).eps


def _largest(tensor):
    return tensor.abs().amax() if tensor.numel() else tensor.new_zeros(())


def difference(a, b):
    """0 where both are the same infinity."""
    return (a.double() - b).abs().where(a != b, 0)


def largest_error(result, exact):
    return _largest(difference(result, exact).nan_to_num(torch.inf, torch.inf))


def expect(call, rounded_out=False):
    rounded_out |= "out" in call.buffers and call.buffers["out"].dtype != torch.float32
    d_out = call.d_out.nan_to_num(0)  # it holds NaN in the rows that no sequence uses

    def textbook(dtype, **probe):
        leaves = {name: t.detach().to(dtype).requires_grad_() for name, t in call.differentiable.items()}
        bias = {"bias": call.options["bias"].to(dtype)} if "bias" in call.options else {}
        out, lse = reference.attention(**call.options | bias | leaves | probe)
        d_lse = None if call.d_lse is None else call.d_lse.nan_to_num(0)
        return {"out": out.detach(), "lse": lse.detach()} | _gradients(leaves, out, lse, d_out, d_lse), leaves, lse

    plain = textbook(call.q.dtype)[0]
    probe = torch.zeros(call.k.shape, dtype=torch.float64, device=call.k.device, requires_grad=True)
    exact, leaves, lse = textbook(torch.float64, probe=probe)
    # An error in sum(d_out * out) acts exactly as a gradient of the LSE does.
    delta_error = (d_out.double() * exact["out"]).abs().sum(-1).mT
    effects = _gradients(leaves | {"k": probe}, None, lse, None, delta_error)
    return {
        name: Expected(
            value,
            largest_error(plain[name], value),
            effects[name].abs() if name in effects else 0.0,
            call.q.dtype if rounded_out else torch.float32,
        )
        for name, value in exact.items()
    }


def _runs(indices, most=6):
    runs = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    text = [f"{first}-{last}" if first != last else f"{first}" for first, last in runs]
    return ",".join(text if len(text) <= most else [*text[: most - 1], f"..({len(indices)} in all)..", text[-1]])


def where_wrong(name, wrong):
    """How many elements are wrong, and along each axis, where."""
    text = f"{int(wrong.sum())} of {wrong.numel()} wrong"
    axes = AXES.get(name, ("axis",) * wrong.ndim)
    for axis, label in enumerate(axes[len(axes) - wrong.ndim :]):
        hit = wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1).nonzero().flatten().tolist()
        text += f"; {label} {_runs(hit)} of {wrong.shape[axis]}"
    return text


def _complaint(name, result, expected):
    exact = expected.exact
    if result.shape != exact.shape:
        return f"{name} has shape {tuple(result.shape)}, not {tuple(exact.shape)}"
    step = rounding_step(result.dtype) * _largest(exact.nan_to_num(0, 0, 0))
    times = 2 if name in ("out", "lse", "row_max") else 3
    bound = times * expected.plain_error + step + rounding_step(expected.output_type) * expected.delta_effect
    bound = bound + expected.allowance
    error = difference(result, exact)
    wrong = ~(error <= bound) | ~error.isfinite()
    if not wrong.any():
        return None
    excess = (error - bound).nan_to_num(torch.inf, torch.inf).where(wrong, -torch.inf)
    worst = tuple(int(i) for i in torch.unravel_index(excess.argmax().cpu(), excess.shape))
    return (
        f"{name} {tuple(result.shape)}: {where_wrong(name, wrong)}\n"
        f"    of those, {int((wrong & result.isnan()).sum())} NaN, {int((wrong & result.isinf()).sum())} infinite, "
        f"{int((wrong & (result == 0)).sum())} zero; worst at {worst}: {result[worst]:.6g} for {exact[worst]:.6g}, "
        f"error {error[worst]:.3g} > bound {bound.expand(error.shape)[worst]:.3g} "
        f"(plain attention's error {expected.plain_error:.3g}, largest value {_largest(exact.nan_to_num(0, 0, 0)):.3g})"
    )


def compare(results, expectations, label=""):
    complaints = {name: _complaint(name, result, expectations[name]) for name, result in results.items()}
    if any(complaints.values()):
        right = ", ".join(name for name, complaint in complaints.items() if not complaint) or "nothing"
        pytest.fail("\n".join([f"{label} right: {right}", *filter(None, complaints.values())]), pytrace=False)


def call_of(q, k, v, d_out=None, d_lse=None, **options):
    if d_out is None:
        d_out = torch.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype, device=q.device)
    return Call(q, k, v, d_out, d_lse, options)


def check(q, k, v, **options):
    """Returns exattn's results."""
    call = call_of(q, k, v, **options)
    results = run(call)
    compare(results, expect(call))
    return results


def assert_same_bits(first, second):
    for name in first:
        bits = torch.int16 if first[name].element_size() == 2 else torch.int32
        differ = first[name].view(bits) != second[name].view(bits)
        if differ.any():
            gap = difference(first[name], second[name].double()).max()
            pytest.fail(f"{name} has other bits, up to {gap:.3g} apart: {where_wrong(name, differ)}")


def assert_near(name, result, value, tolerance=0.0):
    error = difference(result, torch.as_tensor(value, dtype=torch.float64, device=result.device))
    wrong = ~(error <= tolerance)
    if wrong.any():
        pytest.fail(
            f"{name} is off by up to {error.max():.3g}, first {result[wrong][0]:.6g}: {where_wrong(name, wrong)}"
        )


def normal(backend, dtype, *shapes):
    """The same values on every device."""
    return [torch.randn(shape).to(backend.device, dtype) for shape in shapes]


def integers(backend, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=backend.device)
