"""XLA's handlers, called in ways that exattn's own Python never calls them."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p

import pytest

from exattn import _native

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.unguarded


def call_on_cpu(name, handlers, **attributes):
    jax.ffi.register_ffi_target(name, handlers, platform="cpu")
    x = jax.numpy.zeros(3, device=jax.devices("cpu")[0])
    jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, **attributes).block_until_ready()


def test_another_stage_is_refused():
    handler = _native.xla_handlers()["cpu"]
    with pytest.raises(jax.errors.JaxRuntimeError, match="only the stage `execute`"):
        call_on_cpu("another_stage", {"instantiate": handler, "execute": handler}, fields="q out ")


@pytest.mark.parametrize("fields", ["", "q ", "q out", "q nothing ", "q out nothing=1 ", "q out scale= "])
def test_a_call_of_another_version_is_refused(fields):
    with pytest.raises(jax.errors.JaxRuntimeError, match="did not make the call"):
        call_on_cpu("another_version", _native.xla_handlers()["cpu"], fields=fields)


def words(*values):
    return (c_size_t * len(values))(*values)


def refusals_of(platform, frame_bytes=512, extension_bytes=512, metadata_bytes=512):
    """Plays XLA's query for a handler's version. Returns the errors that the handler made, and the words it wrote."""
    messages = []
    create_error = CFUNCTYPE(c_void_p, POINTER(c_char_p))(lambda error: messages.append(error[2].decode()))
    api = words(*[0] * 6, ctypes.cast(create_error, c_void_p).value)
    metadata = words(metadata_bytes, *[0] * 5)
    extension = words(extension_bytes, 1, 0, ctypes.addressof(metadata))
    frame = words(frame_bytes, ctypes.addressof(extension), ctypes.addressof(api))
    pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    CFUNCTYPE(c_void_p, c_void_p)(pointer_of(_native.xla_handlers()[platform], None))(frame)
    return messages, any(metadata[1:])


@pytest.mark.parametrize("platform", ["cpu", "CUDA"])
def test_longer_structs_are_answered_and_shorter_ones_refused(platform):
    assert refusals_of(platform) == ([], True)
    for short in ("frame_bytes", "extension_bytes", "metadata_bytes"):
        assert refusals_of(platform, **{short: 24}) == (
            ["this XLA is too old for exattn: install a newer jaxlib"],
            False,
        )
