"""Writes tests/python/sglang_steps.json: the steps of a real SGLang, for test_sglang_replay.py."""

import importlib.metadata
import json
import tempfile
from pathlib import Path

import sglang_models
from sglang_server import serve

RECORD = Path(__file__).parents[1] / "python" / "sglang_steps.json"
RUNS = {1: ("llama", "--enable-mixed-chunk"), 16: ("gemma2", "")}  # by page size


def runs_of(slots):
    """[first, count] for each run of consecutive slots."""
    runs = []
    for slot in slots:
        if runs and sum(runs[-1]) == slot:
            runs[-1][1] += 1
        else:
            runs.append([slot, 1])
    return runs


def record(page_size, kind, arguments):
    with tempfile.TemporaryDirectory() as folder:
        sglang_models.save(kind, folder)
        with serve(folder, f"--dtype float32 --chunked-prefill-size 48 --page-size {page_size} {arguments}") as server:
            for prompts in sglang_models.rounds_of_prompts():
                server.generate(prompts, 3)
            steps = server.observed("new")
    for step in steps:
        step["slots"] = runs_of(step["slots"])
        for name in ("tokens", "windowed"):
            step[name] = step[name] and list(map(runs_of, step[name]))
    return steps


if __name__ == "__main__":
    parts = [f'"release": "{importlib.metadata.version("sglang")}"']
    for page_size, run in RUNS.items():
        lines = ",\n".join(json.dumps(step, separators=(",", ":")) for step in record(page_size, *run))
        parts.append(f'"{page_size}": [\n{lines}\n]')
    RECORD.write_text("{\n" + ",\n".join(parts) + "\n}\n")
