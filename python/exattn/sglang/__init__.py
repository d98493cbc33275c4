"""SGLang's `--attention-backend exattn`. SGLang finds `register` through an entry point, and calls it itself."""

from typing import Any

from exattn.sglang._refusals import NAME, check_release, is_served

__all__ = ["register"]


def _make_backend(runner: Any) -> Any:
    import sglang

    check_release(sglang.__version__)
    from exattn.sglang._backend import Backend

    return Backend(runner)


def register() -> None:
    """Adds exattn to SGLang's choices of attention back end. Nothing changes until it is chosen."""
    import sglang
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS, register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    if NAME in ATTENTION_BACKENDS:
        return
    # Any release learns the name, so that choosing it there gets a reason.
    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_make_backend)
    if is_served(sglang.__version__):
        from exattn.sglang._settings import join_settings

        join_settings()
