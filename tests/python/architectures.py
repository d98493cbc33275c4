"""Compares exattn with eager attention in each architecture. As a program, it prints the verdicts on some, or all."""

import collections
import contextlib
import copy
import re
import sys
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import exattn.transformers  # noqa: F401
import small_models
from exattn import _native
from small_configs import small_config

TOLERANCE = 1e-3  # of a result's largest element; a wrong mask costs 1e-1
# Eager attention itself is wrong in these, so they are compared with their default attention.
EAGER_FAULTS = [
    "(MM)?GroundingDinoModel|SeamlessM4Tv2ForSpeechToText",  # it adds a boolean mask to the scores
    "Nemotron(3_5Asr|AsrStreaming).*",  # it takes rows that see every key for rows that see none
    "MoshiDepthDecoder|BltGlobalTransformer",  # without a mask, it is not causal
    "Gemma4AudioModel",  # older releases take its floating mask for a boolean one
]
# Here real tokens owe something to rows without a key, so eager attention is made to give 0 for those too.
EMPTY_ROWS_COUNT = "BltForCausalLM|MiniMaxM3.*"
GENERATION = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
GENERATION |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
SENTENCE = "cannot be switched"


class Verdict(NamedTuple):
    kind: str  # "compared", "refused", "kept with a warning", "without attention", "not built", "not run" or "FAILED"
    detail: str = ""


class _EmptyRows(TorchFunctionMode):
    """A padding token that sees no real one gets 0 from exattn and sdpa, and a mean of the values from eager."""

    empty = torch.tensor(False)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name == "add" and result.ndim == 4:  # of the mask
            self.empty = (result < -1e30).all(-1, keepdim=True)
        if name == "softmax" and self.empty.shape[:-1] == result.shape[:-1]:
            return result.masked_fill(self.empty, 0)
        return result


class _OtherAttention(TorchFunctionMode):
    found = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        self.found |= "attention" in name or (name == "softmax" and args[0].ndim > 3)
        return func(*args, **kwargs or {})


def _floating(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    if isinstance(output, dict):
        output = [part for name, part in output.items() if not name.endswith("attentions")]
    return [tensor for part in output for tensor in _floating(part)] if isinstance(output, list | tuple) else []


def _outputs(model, inputs):
    torch.manual_seed(1)
    return _floating(model(**copy.deepcopy(inputs)))


def forward_and_backward(model, inputs, counted=None):
    """Also returns the rows that count: by default, those that owe nothing to a row without a key."""
    outputs = _outputs(model, inputs)
    if counted is None:
        with _EmptyRows():
            pairs = zip(outputs, _outputs(model, inputs), strict=True)
        counted = [x.isclose(y, 1e-4, 1e-4).all(-1, keepdim=True) for x, y in pairs]
    outputs = [x.where(rows, 0).flatten() for x, rows in zip(outputs, counted, strict=True)]
    results = {f"output {number}": x.detach() for number, x in enumerate(outputs)}
    if terms := [x.clamp(-1e4, 1e4) for x in outputs if x.requires_grad]:
        loss = sum(x @ torch.arange(len(x), device=x.device).sin().to(x.dtype) for x in terms)
        gradients = torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad], allow_unused=True)
        results["gradients"] = torch.cat([x.flatten() for x in gradients if x is not None])
    return results, counted


def generate(model, inputs, cache=None):
    prompt = {name: x for name, x in copy.deepcopy(inputs).items() if name != "decoder_input_ids"}
    torch.manual_seed(1)
    return torch.stack(model.generate(**prompt, **GENERATION, cache_implementation=cache).logits)


@torch.no_grad()
def _documents(model, inputs):
    """exattn gets them packed. Eager attention gets each alone, and counts if it could keep them apart itself."""
    tokens = inputs["input_ids"][:1]
    positions = torch.cat([torch.arange(5), torch.arange(7)])[None].to(tokens.device)
    if model.config._attn_implementation == "exattn":
        return model(input_ids=tokens, position_ids=positions).logits
    parts = zip(tokens.split([5, 7], 1), positions.split([5, 7], 1), strict=True)
    alone = torch.cat([model(input_ids=ids, position_ids=places).logits for ids, places in parts], 1)
    packed = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)
    return alone


USES = {
    "generate": generate,
    "generate with a static cache": lambda model, inputs: generate(model, inputs, "static"),
    "packed documents": _documents,
}


def differences(found, expected):
    for name, right in expected.items():
        finite = right.abs() < 1e30
        error = (found[name] - right).where(finite, 0).abs().max() / right.where(finite, 0).abs().max().clamp(min=1e-9)
        if not error <= TOLERANCE:
            yield f"{name} off by {error:.2g}"


def _moved(inputs, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)


def first_that_runs(eager, device):
    error = None
    for inputs in small_models.candidate_inputs(eager, "left" if eager.can_generate() else "right"):
        try:
            inputs = _moved(inputs, device)
            results, counted = forward_and_backward(eager, inputs)
        except Exception as raised:
            error = error or raised
            continue
        if results and not any(x.isnan().any() for x in results.values()):
            return inputs, results, counted
    raise error or ArithmeticError("eager attention gives NaN")


def _compare(ours, eager, device, calls, is_warned):
    try:
        inputs, expected, counted = first_that_runs(eager, device)
    except Exception as error:
        return Verdict("not run", repr(error))
    found, _ = forward_and_backward(ours, inputs, counted)
    faults = [] if min(rows.float().mean() for rows in counted) >= 0.5 else ["most rows do not count"]
    if not calls:
        with _OtherAttention() as other:
            _outputs(ours, inputs)
        faults += ["exattn was not called"] if other.found and not is_warned else []
    has_windows = eager._supports_flash_attn and inputs.keys() & {"grid_thw", "target_sizes", "feature_lens"}
    faults += ["the windows were not packed"] if has_windows and "cu_seqlens" not in calls else []
    done = ["forward", *(["backward"] if "backward" in calls else [])] if calls else []
    done += ["packed windows"] if "cu_seqlens" in calls else []
    for name, use in USES.items() if done and eager.can_generate() else ():
        try:
            with _EmptyRows() if re.fullmatch(EMPTY_ROWS_COUNT, type(eager).__name__) else contextlib.nullcontext():
                expected[name] = use(eager, inputs)
        except Exception:
            continue
        calls.clear()
        found[name] = use(ours, inputs)
        faults += [] if calls else [f"exattn was not called for {name}"]
        done.append(name)
    if faults := faults + list(differences(found, expected)):
        return Verdict("FAILED", ", ".join(faults))
    return Verdict("compared" if done else "kept with a warning" if is_warned else "without attention", ", ".join(done))


def _judge(kind, device, calls):
    try:
        config = small_config(kind.config_class)
        eager = small_models.build(
            kind, config, None if re.fullmatch("|".join(EAGER_FAULTS), kind.__name__) else "eager"
        )
    except Exception as error:
        return Verdict("not built", repr(error))
    try:
        with warnings.catch_warnings(record=True, action="always") as heard:
            ours = small_models.build(kind, config, "exattn")
    except NotImplementedError as error:
        is_due = SENTENCE in str(error) and not (kind._supports_sdpa and kind._can_set_attn_implementation())
        return Verdict("refused" if is_due else "FAILED", str(error))
    small_models.share_weights(ours, eager)
    return _compare(ours.to(device), eager.to(device), device, calls, any(SENTENCE in str(x.message) for x in heard))


def sweep(families, device="cpu"):
    """The verdict on each class."""
    verdicts, calls, attend = {}, set(), _native.attend

    def spy(handle, problem, *rest):
        calls.add("backward" if "d_out" in problem else "forward")
        calls.update(problem.keys() & {"cu_seqlens"})
        attend(handle, problem, *rest)

    offline = mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # some defaults name a checkpoint
    with offline, mock.patch.object(_native, "attend", spy), warnings.catch_warnings(action="ignore"):
        for kind in (kind for family in families for kind in small_models.model_classes(family)):
            calls.clear()
            try:
                verdicts[kind.__name__] = _judge(kind, device, calls)
            except Exception:
                verdicts[kind.__name__] = Verdict("FAILED", traceback.format_exc(limit=-3))
    return verdicts


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = sweep(sys.argv[1:] or small_models.families())
    for name, verdict in verdicts.items():
        print(f"{verdict.kind}: {name}:", *verdict.detail.split())
    print(dict(collections.Counter(verdict.kind for verdict in verdicts.values())))
    compared = (verdict.detail.split(", ") for verdict in verdicts.values() if verdict.kind == "compared")
    print(dict(collections.Counter(use for uses in compared for use in uses)))
