"""The workload for compute-sanitizer reaches the kernels that it is meant to."""

import re
from pathlib import Path

import pytest
import torch

import exattn
from exattn import _native
from sanitized import JOBS

KERNELS = Path(__file__).parents[2] / "src" / "kernels"

pytestmark = [pytest.mark.unguarded, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.mark.parametrize("job", [job for job in JOBS if job.reaches], ids=lambda job: str(job.case))
def test_an_h100_would_run_the_kernels_that_a_job_names(job, monkeypatch):
    names = set()

    def plan(handle, fields, *_):
        explanation = exattn.Explanation(*_native.explain(handle, fields, "h100"))
        names.add(explanation.kernel + " split" * (explanation.splits > 1))

    monkeypatch.setattr(_native, "attend", plan)
    job.work(job.case, job.dtype, "cpu")
    assert all(any(re.search(pattern, name) for name in names) for pattern in job.reaches.split()), names


@pytest.mark.only_on("cuda")
@pytest.mark.one_per_device
def test_the_jobs_launch_every_source_and_small_kernel(backend, reports):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper runs both families")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for job in JOBS:
            job.work(job.case, job.dtype, backend.device)
    launched = {event.key for event in profile.key_averages()}
    wanted = [f"{family}_{path.stem}_" for family in ("hopper", "portable") for path in KERNELS.glob(f"{family}/*.cu")]
    wanted += ["hopper_.*_jvp_", "hopper_.*_hvp_", "portable_.*_jvp_", "portable_.*_hvp_"]
    for path in KERNELS.glob("*/*.cuh"):
        wanted += [f"{name}$" for name in re.findall(r"KERNEL [^;{]*\b(exa_\w+)\(", path.read_text())]
    assert not [pattern for pattern in wanted if not any(re.match(pattern, name) for name in launched)]
