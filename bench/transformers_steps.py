"""Whole training steps and generations through Transformers, beside its own ways of attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench import steps
from bench.machine import Machine

WAYS = ("sdpa", "exattn")
# Four layers of Llama 3.2 1B, with Llama 2's vocabulary. The CPU's model is a toy of the same shape.
GPU_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
GPU_SIZES |= {"num_hidden_layers": 4, "vocab_size": 32000}
CPU_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
CPU_SIZES |= {"num_hidden_layers": 1, "vocab_size": 512}
TOKENS, NEW_TOKENS = 8192, 16
PADDED_LENGTHS = (8192, 3072, 6144, 4096)


def make_batch(machine: Machine, lengths: tuple[int, ...], side: str) -> dict[str, Any]:
    mask = (torch.arange(TOKENS) < torch.tensor(lengths)[:, None]).long().to(machine.device)
    mask = mask if side == "right" else mask.flip(1)
    return {"input_ids": torch.randint_like(mask, 1, CPU_SIZES["vocab_size"]) * mask, "attention_mask": mask}


def training_step(model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> None:
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model(**batch, labels=labels, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def compare(
    machine: Machine, model: Any, title: str, call: Callable[[], object], rounds: int, ways: tuple[str, ...] = WAYS
) -> None:
    def using(way: str) -> Callable[[], object]:
        model.set_attn_implementation(way)
        return call

    steps.compare(machine, model.config.model_type, title, {way: partial(using, way) for way in ways}, rounds)


def make_model(machine: Machine, kind: str, **sizes: Any) -> tuple[Any, torch.optim.Optimizer]:
    import transformers

    import exattn.transformers  # noqa: F401

    with torch.device(machine.device):
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=machine.dtype)
    return model, steps.make_optimizer(model)


def gpt2(machine: Machine, rounds: int) -> None:
    """GPT-2 small as it was trained, with its dropout. `eager` is standard attention."""
    model, optimizer = make_model(machine, "gpt2", n_positions=4096)
    for batch, tokens in [(1, 1024)] if machine.device == "cpu" else [(16, 1024), (2, 4096)]:
        ids = torch.randint(model.config.vocab_size, (batch, tokens), device=machine.device)
        step = partial(
            training_step, model.train(), optimizer, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        )
        compare(machine, model, f"train {batch} x {tokens}", step, rounds, ("eager", *WAYS))


def llama(machine: Machine, rounds: int) -> None:
    on_cpu = machine.device == "cpu"
    sizes = CPU_SIZES if on_cpu else GPU_SIZES
    model, optimizer = make_model(machine, "llama", **sizes, max_position_embeddings=2 * TOKENS, pad_token_id=0)
    padded = PADDED_LENGTHS[:2] if on_cpu else PADDED_LENGTHS
    for name, lengths in (("full", (TOKENS,) * len(padded)), ("padded", padded)):
        step = partial(training_step, model.train(), optimizer, make_batch(machine, lengths, "right"))
        compare(machine, model, f"train {name}", step, rounds)
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
        generate = partial(model.eval().generate, **make_batch(machine, lengths, "left"), **options)
        compare(machine, model, f"generate {name}", generate, 8 * rounds)  # the host bounds it, so it varies more
