"""The multiprocessors that calls on a GPU leave to other kernels."""

from contextlib import AbstractContextManager
from numbers import Integral

from exattn import _native


class _Restorer(AbstractContextManager[None]):
    def __init__(self, earlier: int) -> None:
        self.earlier = earlier

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _native.swap_spare_multiprocessors(self.earlier)


def set_spare_multiprocessors(count: int) -> AbstractContextManager[None]:
    """From now on, both passes on a GPU leave `count` multiprocessors to other kernels, such as NCCL's.

    It holds for every thread of the process. In a `with` statement, the earlier count returns at the end.
    """
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"count must be an integer, not {type(count).__name__}")
    if not 0 <= count < 2**63:
        raise ValueError(f"count is {count}; it must be at least 0, and less than the GPU's multiprocessors")
    return _Restorer(_native.swap_spare_multiprocessors(int(count)))


def get_spare_multiprocessors() -> int:
    """The count that `set_spare_multiprocessors` set. It starts at 0."""
    return _native.get_spare_multiprocessors()
