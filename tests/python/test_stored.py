"""What a release stored opens, and gives the results that it gave then, up to the last bits."""

import dataclasses
import pickle
import pkgutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import exattn
import exattn.flash_attn
import exattn.torch_ops

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]

STORED = Path(__file__).with_name("stored") / "0.1.0"
PROGRAMS = sorted(STORED.parent.glob("*/*.pt2"))


def unpickled(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def counted(function, *arguments, **options):
    with FlopCounterMode(display=False):
        return function(*arguments, **options)


def test_a_pickled_mask():
    stored = unpickled("mask")
    mask, inputs = stored["mask"], stored["inputs"]
    assert_close(exattn.attention(*inputs, mask=mask), stored["out"])
    assert_close(exattn.attention(*map(torch.tensor, inputs), mask=mask.to("cpu")).numpy(), stored["out"])


def test_a_pickled_explanation():
    stored = unpickled("explanation")
    assert isinstance(stored["object"], exattn.Explanation)
    assert dataclasses.asdict(stored["object"]).items() >= stored["fields"].items()
    assert str(stored["object"]).startswith(stored["fields"]["kernel"])


def test_every_public_function_and_class_unpickles_as_itself():
    pytest.importorskip("jax")
    stored = unpickled("functions")
    assert "exattn.attention" in stored and stored == {name: pkgutil.resolve_name(name) for name in stored}


def test_none_of_them_has_left_its_module():
    """An alias would do for pickle, but torch.load knows what is allowed by its __module__."""
    pytest.importorskip("jax")
    named = []

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.append((module, super().find_class(module, name)))
            return named[-1][1]

    with open(STORED / "functions.pickle", "rb") as file:
        Noting(file).load()
    assert named and [module for module, _ in named] == [found.__module__ for _, found in named]


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_saved_model_that_holds_functions_and_a_mask(weights_only):
    ours = [exattn.attention, exattn.scaled_dot_product_attention, exattn.flash_attn.flash_attn_func, exattn.BlockMask]
    with torch.serialization.safe_globals([*ours, partial, torch.nn.Linear, set]):
        stored = torch.load(STORED / "model.pt", weights_only=weights_only)
    model, x = stored["model"], stored["x"]
    assert_close([attend(model(x), x, x) for attend in model.attends], stored["outs"])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_an_exported_program(path, compiled):
    run, module = torch.load(path.with_name("runs.pt"))[path.stem], torch.export.load(path).module()
    inputs = [x.clone().requires_grad_(run["gradients"] is not None) for x in run["inputs"]]
    torch.compiler.reset()
    results = (torch.compile(module, backend="aot_eager") if compiled else module)(*inputs)
    assert_close(results, run["results"])
    assert_close(inputs, run["after"])
    if run["gradients"] is not None:
        assert_close(torch.autograd.grad(results, inputs, results), run["gradients"])


@pytest.mark.parametrize("missing", ["k_scale", "v_scale"])
def test_a_new_program_still_needs_the_scales_of_an_int8_cache(missing):
    q, cache = torch.ones(1, 1, 1, 8), torch.ones(1, 4, 1, 8, dtype=torch.int8)
    scales = {"k_scale": 1, "v_scale": 1, missing: None}
    for function, arguments in (
        (exattn.attention, (q, cache, cache)),
        (exattn.append, (q, q, cache, cache.clone(), torch.tensor([[2]]))),
    ):
        torch.compiler.reset()
        messages = set()
        for way in (function, torch.compile(function, backend="aot_eager"), partial(counted, function)):
            with pytest.raises(ValueError, match=f"^{missing} is missing") as refusal:
                way(*arguments, **scales)
            messages.add(str(refusal.value))
        assert len(messages) == 1


def test_one_import_is_enough_for_an_exported_program():
    program = """
import sys, torch, exattn.torch_ops
run = torch.load(sys.argv[1] + "/runs.pt")["training"]
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/training.pt2").module()(*run["inputs"]), run["results"])
"""
    subprocess.run([sys.executable, "-c", program, STORED], check=True, timeout=200)


def test_a_program_exported_from_jax():
    for package in ("jax", "flatbuffers"):
        pytest.importorskip(package)
    program = """
import pickle, sys, jax, numpy as np, exattn.jax
jax.config.update("jax_platforms", "cpu")
stored = pickle.load(open(sys.argv[1], "rb"))
results = jax.export.deserialize(bytearray(stored["program"])).call(*stored["inputs"])
for found, expected in zip(results, stored["results"], strict=True):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", program, STORED / "jax.pickle"], check=True, timeout=200)


def assert_nearly_same_codes(found, stored):
    """The last bit of a float32 may round an element the other way."""
    assert found.dtype == stored.dtype and (found.float() != stored.float()).float().mean() < 0.005


def attend(backend, q, **arguments):
    """A GPU reads 8 bits with queries of 16."""
    if backend.device == "cpu":
        return exattn.attention(q, **arguments, causal=True), {}
    return exattn.attention(q.half(), **arguments, causal=True).float(), {"atol": 1e-2, "rtol": 1e-2}


def test_quantized_caches_meet_queries_that_are_quantized_today(backend):
    stored = torch.load(STORED / "caches.pt", backend.device)
    q, k, v = stored["inputs"]
    for case in stored["quantized"]:
        cache = case["cache"]
        q8, q_scale = exattn.quantize(q, cache["k"].dtype, hadamard=True)
        out, tolerance = attend(backend, q8.float() * q_scale, **cache)
        assert_close(out, case["out"], **tolerance)
        for name, x in (("k", k), ("v", v)):
            codes, scales = exattn.quantize(x, cache[name].dtype, per=case["per"], hadamard=name == "k")
            assert_nearly_same_codes(codes, cache[name])
            assert_close(scales, cache[f"{name}_scale"], rtol=1e-5, atol=0)


def test_pages_that_append_wrote_with_rope_and_scales(backend):
    stored = torch.load(STORED / "caches.pt", backend.device)
    (q, k, v), paged = stored["inputs"], stored["paged"]
    lengths = torch.tensor([k.shape[1]], device=backend.device)
    out, tolerance = attend(backend, q, **paged["pages"], page_table=paged["table"], kv_lengths=lengths)
    assert_close(out, paged["out"], **tolerance)

    scales = {name: torch.zeros_like(x) for name, x in paged["pages"].items()}
    caches = {name: scales.pop(name) for name in "kv"}
    exattn.append(k, v, *caches.values(), paged["slots"], **paged["rope"], **scales, compute_scales=True)
    for name in "kv":
        assert_nearly_same_codes(caches[name], paged["pages"][name])
        assert_close(scales[f"{name}_scale"], paged["pages"][f"{name}_scale"], rtol=1e-5, atol=0)


def test_a_seed_drops_the_same_weights(backend):
    stored = torch.load(STORED / "dropout.pt", backend.device)
    v = torch.eye(40, device=backend.device)[None, :, None].expand(2, -1, 2, -1)
    for seed, kept in zip(stored["seeds"], stored["kept"], strict=True):
        if seed is not None or backend.device == "cpu":  # None draws from the device's own generator
            torch.manual_seed(7)
            assert np.array_equal(exattn.attention(v * 0, v, v, dropout=0.3, seed=seed).cpu() != 0, kept.cpu())
