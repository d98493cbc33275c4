"""Writes the steps of real servers to tests/python/vllm_steps.json, for test_engine_replay.py.

Run it with the interpreter that `make test-vllm` installs.
"""

import importlib.metadata
import json
import tempfile
from pathlib import Path

import vllm_models
from vllm_server import EXATTN, serve

TARGET = Path(__file__).parents[1] / "python" / "vllm_steps.json"
DRAFTS = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3})
SETTINGS = {
    "plain": ("--block-size", 64, "--speculative-config", DRAFTS),
    "windowed": ("--block-size", 32),
    "latent": (),
}


def runs(numbers):
    """[first, count] for each run of consecutive numbers."""
    found = []
    for number in numbers:
        if found and sum(found[-1]) == number:
            found[-1][1] += 1
        else:
            found.append([number, 1])
    return found


def record(kind):
    with tempfile.TemporaryDirectory() as folder:
        settings = ("--max-model-len", 1024, "--max-num-batched-tokens", 256, *SETTINGS[kind])
        with serve(vllm_models.make(kind, folder), *EXATTN, *settings) as server:
            for prompts in vllm_models.prompts():
                server.complete(prompts, 5)
            steps = [step for step in server.observed("table") if bool(step["window"]) == (kind == "windowed")]
    head = {name: steps[0][name] for name in ("page", "window")}
    rows = [[step["offsets"], step["lengths"], list(map(runs, step["table"])), runs(step["slots"])] for step in steps]
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    return f'"{kind}": {json.dumps(head)[:-1]}, "steps": [\n{lines}\n]}}'


if __name__ == "__main__":
    release = importlib.metadata.version(importlib.metadata.packages_distributions()["vllm"][0])
    TARGET.write_text(f'{{"vllm": "{release}",\n' + ",\n".join(map(record, SETTINGS)) + "}\n")
