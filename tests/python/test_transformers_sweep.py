"""Every architecture of the installed Transformers, from a small random configuration, beside eager attention."""

import pytest

import architectures
import small_models

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]

SHARES = 8  # for the workers


@pytest.mark.parametrize("share", range(SHARES))
def test_every_architecture(backend, monkeypatch, share):
    """A GPU takes every tenth family."""
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    families = small_models.families()[share :: SHARES * (1 if backend.device == "cpu" else 10)]
    verdicts = architectures.sweep(families, backend.device)
    assert not {name: verdict.detail for name, verdict in verdicts.items() if verdict.kind == "FAILED"}
    compared = [verdict.detail for verdict in verdicts.values() if verdict.kind == "compared"]
    assert compared
    if backend.device == "cpu":  # a release that breaks the small configurations must not pass in silence
        assert len(compared) >= 0.55 * len(verdicts)
        for use in ("backward", *architectures.USES):
            assert sum(use in detail for detail in compared) >= 0.1 * len(verdicts), use
