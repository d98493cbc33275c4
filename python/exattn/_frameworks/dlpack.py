"""Arrays of any other library that has DLPack and the array API's `empty` and `asarray`, such as CuPy."""

import secrets
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from exattn import _native
from exattn._frameworks.base import Array
from exattn._frameworks.untraced import Untraced

_CUDA_DEVICES = (2, 13)  # DLPack's numbers for device memory and managed memory
_DEFAULT_STREAM = 1  # CUDA's legacy one, as DLPack and the driver both write it


def _on_device_of(array: Array) -> AbstractContextManager[object]:
    """CuPy speaks of the current device's stream, wherever the array lies."""
    return array.device if hasattr(array.device, "__enter__") else nullcontext()


def _export(stream: int | None, capsules: list[object], array: Array) -> object:
    """A capsule may own the memory that it describes, so `capsules` keeps it until the call has ended."""
    with _on_device_of(array):
        try:
            capsules.append(array.__dlpack__(stream=stream, max_version=(1, 1), copy=False))
        except TypeError:  # the protocol's first version, which never copies
            capsules.append(array.__dlpack__(stream=stream))
    return capsules[-1]


class _Listener:
    """Takes an array's place in from_dlpack, where a library must name the stream that it is using."""

    stream: int | None = None

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **keywords: Any) -> Any:
        self.stream = keywords.get("stream")
        return self._array.__dlpack__(**keywords)


def _current_stream(array: Array, library: Any) -> int:
    """Only on this one is a call ordered before whatever the library does with its results."""
    with _on_device_of(array):
        stream = getattr(array, "__cuda_array_interface__", {}).get("stream")
        if stream is None and hasattr(library, "from_dlpack"):
            library.from_dlpack(listener := _Listener(array))
            stream = listener.stream
    return stream if stream is not None and stream > 0 else _DEFAULT_STREAM


class DLPack(Untraced):
    """Made for each call, because it holds the stream that the library is using, and the call's capsules."""

    def __init__(self, array: Array, name: str) -> None:
        super().__init__()
        self.array_type = type(array)
        package = self.array_type.__module__.partition(".")[0]
        library: Any = (
            array.__array_namespace__() if hasattr(array, "__array_namespace__") else sys.modules.get(package)
        )
        if not hasattr(library, "empty"):
            raise TypeError(
                f"{name} is of {package}, which has no `empty` for the results; pass numpy.from_dlpack({name})"
            )
        self._library, self.float32, self.int32 = library, library.float32, library.int32
        self._stream = _current_stream(array, library) if array.__dlpack_device__()[0] in _CUDA_DEVICES else None
        self.handle = _native.dlpack_framework(self.array_type, partial(_export, self._stream, []), self._stream or 0)

    def _make(self, function: str, device: Any, *arguments: Any, **keywords: Any) -> Array:
        """CuPy chooses a device by a context, where the standard has a keyword."""
        if hasattr(device, "__enter__"):
            with device:
                return getattr(self._library, function)(*arguments, **keywords)
        return getattr(self._library, function)(*arguments, **keywords, **{} if device is None else {"device": device})

    def empty(self, like: Array, shape: Sequence[int], dtype: object) -> Array:
        return self._make("empty", like.device, tuple(shape), dtype=dtype)

    def empty_like(self, like: Array) -> Array:
        return self.empty(like, like.shape, like.dtype)

    def is_on_cpu(self, array: Array) -> bool:
        return self._stream is None

    def draw_seed(self, like: Array) -> Array:
        if hasattr(self._library, "random"):
            seed = self._library.random.randint(0, 2**31 - 1, (1,))
        else:
            seed = [secrets.randbits(63)]
        return self._make("asarray", like.device, seed, dtype=self._library.int64)

    def device(self, array: Array) -> object:
        return array.device

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        return self._library.broadcast_to(array, tuple(shape))

    def to_numpy(self, array: Array) -> Array:
        import numpy as np

        return np.from_dlpack(array, device="cpu")

    def move(self, array: Array, device: object) -> Array:
        return self._make("asarray", device, array)
