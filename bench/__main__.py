"""exattn beside the attention kernels that run in the same process, on the GPU or the CPU.

In the groups that race, a cell's ratio is the best peer's time over exattn's. A cell in which exattn does not run, or
agrees with no peer, has no ratio, and the exit status is then 1.
"""

import argparse
import sys
from pathlib import Path

import torch

import exattn
from bench import (
    cells,
    decoding,
    derivatives,
    eight_bits,
    engine,
    latent,
    lengths,
    models,
    packed_llama,
    races,
    reports,
    scores,
    serving,
    sparse,
    swin,
    traffic,
    transformers_steps,
)
from bench.machine import Cpu, Gpu

BOTH = [races.forward, races.backward]
RACES = {
    "models": (models.cells, BOTH),
    "serving": (serving.cells, [races.forward]),
    "latent": (latent.cells, [races.forward]),
    "sparse": (sparse.cells, [races.forward]),
    "scores": (scores.common, BOTH),
    "interpreted": (scores.interpreted, BOTH),
    "forward": (cells.plain_and_sharp, [races.forward]),
    "backward": (cells.plain, [races.backward]),
    "masks": (cells.masks, BOTH),
    "dense-mask": (cells.dense_mask, BOTH),
    "shapes": (cells.shapes, BOTH),
    "lopsided": (cells.lopsided, BOTH),
    "decode": (decoding.cells, [races.forward]),
    "fp8": (eight_bits.cells, [races.forward]),
}
REPORTS = {
    "sparsity": reports.sparsity,
    "train": reports.train,
    "accuracy": reports.accuracy,
    "host": reports.host,
    "decode": decoding.report,
    "latent": latent.report,
    "sparse": sparse.report,
    "engine": engine.report,
    "quantize": eight_bits.report,
    "jvp": derivatives.jvp,
    "hvp": derivatives.hvp,
    "transformers": transformers_steps.llama,
    "length": lengths.report,
    "traffic": traffic.report,
    "blocks": reports.blocks,
    "gpt2": transformers_steps.gpt2,
    "swin": swin.report,
    "packed-llama": packed_llama.report,
}
GROUPS = list(dict.fromkeys([*RACES, *REPORTS]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"from {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="default: float32 on the CPU, bfloat16 on the GPU"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="race only the cells whose name contains this")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures, for python -m bench.charts")
    arguments = parser.parse_args()
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json is {arguments.json}, but must name a file in a folder that exists")
    if unknown := [group for group in arguments.groups if group not in GROUPS]:
        parser.error(f"no group is called {unknown[0]}; choose from {', '.join(GROUPS)}")
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    kind, usual_type = (Cpu, "float32") if arguments.device == "cpu" else (Gpu, "bfloat16")
    machine = kind(arguments.device, getattr(torch, arguments.dtype or usual_type))
    versions = f"PyTorch {torch.__version__}, exattn {exattn.__version__}"
    machine.record.setting = f"{machine}, {str(machine.dtype).removeprefix('torch.')}, {versions}"
    print(machine.record.setting)
    ratios = {}
    for number, group in enumerate(arguments.groups, 1):
        print(f"== {group} ({number} of {len(arguments.groups)})", flush=True)
        torch.manual_seed(0)
        if group in RACES:
            cells_of, ways = RACES[group]
            chosen = (cell for cell in cells_of(machine) if arguments.only in cell.name)
            ratios[group] = {
                f"{way.__name__} {cell.name}": races.score(machine, group, cell, way, arguments.rounds)
                for cell in chosen
                for way in ways
                if way.__name__ != cell.without
            }
        if group in REPORTS and not (group in RACES and arguments.only):
            REPORTS[group](machine, arguments.rounds)
        if arguments.json:
            machine.record.save(arguments.json)
    for group, found in ratios.items():
        if found:
            print(races.summary(group, found))
    if ratios and not any(ratios.values()):
        sys.exit(f"--only is {arguments.only!r}, but no cell's name contains that")
    return int(any(None in cell.values() for found in ratios.values() for cell in found.values()))


if __name__ == "__main__":
    sys.exit(main())
