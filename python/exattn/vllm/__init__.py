"""The plugin behind `vllm serve MODEL --attention-backend EXATTN`. Importing it imports neither vLLM nor PyTorch."""

__all__ = ["register"]


def register() -> None:
    """Makes the name EXATTN known to vLLM, which calls this through an entry point in each of its processes."""
    from exattn.vllm import _name

    _name.add()
