"""examples/long_sequence.py, started by torchrun."""

import os
import subprocess
import sys

import pytest
import torch

from test_docs import ROOT


def test_two_ranks_get_the_gradients_of_one_device():
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *on_loopback, "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, ROOT / "examples" / "long_sequence.py", "--tokens=301"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("1,048,576 tokens") == 2
    loss, whole_loss, gap = (float(line.split()[-1]) for line in done.stdout.splitlines()[-3:])
    tolerance = 2e-2 if torch.cuda.is_available() else 1e-5  # bfloat16 or float32
    assert loss == pytest.approx(whole_loss, rel=tolerance)
    assert gap < tolerance
