"""Arrays of libraries that exattn knows nothing of: the array API's reference on the CPU, and CuPy on the GPU."""

import contextlib
import weakref

import numpy as np
import pytest
import torch

import exattn
from checking import integers, normal

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]


@pytest.fixture
def library(backend):
    return pytest.importorskip("array_api_strict" if backend.device == "cpu" else "cupy")


def inputs_of(backend):
    dtype = torch.float32 if backend.device == "cpu" else torch.float16
    q, k, v = normal(backend, dtype, (2, 4, 70, 64), (2, 90, 2, 64), (2, 90, 2, 32))
    return {"q": q.transpose(1, 2), "k": k, "v": v, "kv_lengths": integers(backend, [90, 75])}


def test_results_are_of_the_same_library_and_have_pytorchs_bits(backend, library):
    tensors, options = inputs_of(backend), {"causal": True, "return_lse": True}
    tensors["mask"] = torch.rand(70, 90, device=backend.device) < 0.8
    arrays = {name: library.from_dlpack(tensor) for name, tensor in tensors.items()}
    found = exattn.attention(**arrays, **options)
    assert type(found[0]) is type(found[1]) is type(arrays["q"])
    torch.testing.assert_close([*map(torch.from_dlpack, found)], exattn.attention(**tensors, **options), rtol=0, atol=0)
    arrays["mask"] = exattn.BlockMask.from_dense(tensors["mask"])
    assert torch.equal(torch.from_dlpack(exattn.attention(**arrays, **options)[0]), torch.from_dlpack(found[0]))
    assert not torch.equal(*(torch.from_dlpack(exattn.attention(**arrays, dropout=0.5)) for _ in range(2)))
    with pytest.raises(TypeError, match="k must be an array of the same library"):
        exattn.attention(arrays["q"], tensors["k"], arrays["v"])


@pytest.mark.only_on("cpu")
def test_a_read_only_output_is_refused(backend, library):
    q, out = np.ones((2, 1, 4, 2, 8), np.float32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        exattn.attention(*[library.asarray(q)] * 3, out=library.asarray(out))


@pytest.mark.only_on("cpu")
def test_block_masks_and_quantize_need_only_the_array_api(backend, library):
    (x,) = normal(backend, torch.float32, (1, 200, 2, 16))
    mask, array = torch.rand(200, 200) < 0.5, library.from_dlpack(x)
    expected = exattn.attention(x, x, x, mask=mask)
    for make in (exattn.BlockMask.from_dense, lambda table: exattn.BlockMask.from_blocks(table, 1)):
        found = exattn.attention(array, array, array, mask=make(library.from_dlpack(mask)))
        assert torch.equal(torch.from_dlpack(found), expected)
    found = [*map(torch.from_dlpack, exattn.quantize(array, library.int8))]
    torch.testing.assert_close(found, exattn.quantize(x, torch.int8), rtol=0, atol=0)


class Producer:
    """An array, and its library too, with no more than the protocol asks for."""

    float32, int32, device = np.float32, np.int32, None

    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype

    def __array_namespace__(self):
        return self

    def empty(self, shape, dtype):
        return type(self)(np.empty(shape, dtype))

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()

    def __dlpack__(self, *, stream=None):
        return self.data.__dlpack__()


@pytest.mark.only_on("cpu")
class TestProducers:
    q = np.random.default_rng(0).standard_normal((1, 2, 50, 8), np.float32).swapaxes(1, 2)

    def test_one_of_the_first_version(self, backend):
        assert np.array_equal(exattn.attention(*[Producer(self.q)] * 3).data, exattn.attention(*[self.q] * 3))

    def test_one_that_would_copy_is_refused(self, backend):
        class Copying(Producer):
            def __dlpack__(self, *, stream=None, max_version=None, copy=None):
                if copy is False and not self.data.flags.c_contiguous:
                    raise BufferError("only a copy can be exported")
                return np.ascontiguousarray(self.data).__dlpack__(max_version=max_version)

        with pytest.raises(BufferError, match="only a copy"):
            exattn.attention(*[Copying(self.q.copy())] * 3, out=Copying(np.zeros_like(self.q)))

    def test_capsules_last_as_long_as_the_call(self, backend):
        exported = []

        class Lending(Producer):
            def __dlpack__(self, *, stream=None):
                assert all(view() is not None for view in exported)
                view = self.data[...]
                exported.append(weakref.ref(view))
                return view.__dlpack__()

        exattn.attention(*[Lending(self.q)] * 3)
        assert len(exported) >= 4
        assert all(view() is None for view in exported)

    @pytest.mark.parametrize(("named", "used"), [(77, 77), (None, 1), (-1, 1)])
    def test_a_gpu_library_names_its_stream_in_from_dlpack(self, backend, named, used):
        streams = []

        class Streaming(Producer):
            def from_dlpack(self, array):
                array.__dlpack__(stream=named)

            def __dlpack_device__(self):
                return 2, 0  # a GPU, though the capsules show the memory that there is

            def __dlpack__(self, *, stream=None):
                streams.append(stream)
                return super().__dlpack__()

        assert np.array_equal(exattn.attention(*[Streaming(self.q)] * 3).data, exattn.attention(*[self.q] * 3))
        assert set(streams[1:]) == {used}

    def test_arrays_are_exported_on_their_own_device(self, backend):
        entered = []

        class Device(contextlib.AbstractContextManager):
            def __enter__(self):
                entered.append(self)

            def __exit__(self, *_):
                entered.pop()

        class Placed(Producer):
            device = Device()

            def __dlpack__(self, *, stream=None):
                assert entered == [self.device]
                return super().__dlpack__()

        assert exattn.attention(*[Placed(self.q)] * 3).shape == self.q.shape


@pytest.mark.only_on("cuda")
def test_work_is_ordered_on_cupys_current_stream(backend, library):
    tensors, side = inputs_of(backend), library.cuda.Stream(non_blocking=True)
    expected = exattn.attention(**tensors)
    arrays = {name: library.from_dlpack(tensor.clone()) for name, tensor in tensors.items()}
    torch.cuda.synchronize()
    with side, torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
        exattn.attention(**arrays)  # from here on nothing is allocated anew, which might wait for the device
        v = torch.from_dlpack(arrays["v"]).fill_(torch.nan)
        torch.cuda._sleep(50_000_000)
        v.copy_(tensors["v"])
        found = exattn.attention(**arrays)
    side.synchronize()
    assert torch.equal(torch.from_dlpack(found), expected)
