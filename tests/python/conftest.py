"""A test that takes `backend` runs on each back end; with `dtype`, in each of its types; with `case`, on a table.

`-m cuda` selects the GPU's share, `-k sm_80` the portable kernels', and `-k avx2` one instruction set's.
"""

import gc
import os

import pytest
import torch

import exattn
from backends import collect_reports, survey
from guards import Guards

MARKERS = {
    "cuda": "runs on the GPU (set automatically)",
    "only_on(device)": "for 'cpu' or 'cuda' back ends alone",
    "one_per_device": "for the best instruction set and the GPU alone",
    "cases(table)": "the cases that the argument `case` takes",
    "unguarded": "exattn allocates as it does for users, without poison and guard zones",
}


def pytest_configure(config):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch and other workers share the GPU
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or it compiles a trial for each instruction set
    # The frameworks keep millions of objects. Searching them for cycles at the usual rate takes an eighth of the time.
    gc.set_threshold(20_000)
    for marker, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")
    # Workers that each took every core would spend their time waiting for one another.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, min(torch.get_num_threads() // workers, 8)))


@pytest.hookimpl(trylast=True)  # back ends then vary fastest, and share one reference result
def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    table, only_on = (metafunc.definition.get_closest_marker(name) for name in ("cases", "only_on"))
    backends = [backend for backend in survey()[0] if not only_on or backend.device in only_on.args]
    if metafunc.definition.get_closest_marker("one_per_device"):
        backends = [backend for backend in backends if backend.name == "cuda" or backend is backends[0]]
    names = [name for name in ("backend", "dtype", "case") if name in metafunc.fixturenames]
    parameters = []
    for case in table.args[0] if table else [None]:
        for dtype in (torch.float32, torch.bfloat16, torch.float16) if "dtype" in names else [None]:
            for backend in backends:
                if dtype in (None, *backend.dtypes) and (case is None or case.runs_on(backend.device)):
                    values = [value for value in (backend, dtype, case) if value is not None]
                    label = "-".join([backend.name, *(str(value).removeprefix("torch.") for value in values[1:])])
                    marks = [pytest.mark.cuda] if backend.device == "cuda" else []
                    parameters.append(pytest.param(*values, id=label, marks=marks))
    if not parameters:
        parameters = [pytest.param(*[None] * len(names), id="absent", marks=pytest.mark.skip(reason="needs a GPU"))]
    metafunc.parametrize(names, parameters, indirect=["backend"])


def pytest_terminal_summary(terminalreporter):
    present, missing = survey()
    terminalreporter.line(f"back ends on this machine: {', '.join(backend.name for backend in present)}")
    for name, reason in missing.items():
        terminalreporter.line(f"skipped every case of {name}: {reason}", yellow=True)


@pytest.fixture
def backend(request, monkeypatch):
    request.param.activate(monkeypatch)
    yield request.param
    if request.param.device == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as fault:  # no later test could use the GPU in this process
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)  # xdist starts another worker
            request.session.shouldstop = f"the GPU has faulted: {fault}"
            raise
        if torch.cuda.memory_reserved() > 2**30:  # what a large reference left, other workers need
            torch.cuda.empty_cache()
        exattn.check()  # good input is never reported


@pytest.fixture
def reports(backend, monkeypatch):
    """What a GPU reports after each call. The list takes it, so that the next call runs."""
    monkeypatch.delenv("EXATTN_CHECK", raising=False)
    return collect_reports(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def guards(request, monkeypatch):
    torch.manual_seed(0)
    guards = Guards()
    if not request.node.get_closest_marker("unguarded"):
        guards.install(monkeypatch)
    yield guards
    guards.check()
