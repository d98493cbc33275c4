"""A mask that is cut into tiles once and then reused."""

from collections.abc import Callable
from typing import Any, Self

from exattn import _native
from exattn._frameworks.base import Array, Framework, Problem
from exattn._frameworks.registry import framework_of, named_framework


def _readable(array: Array, name: str) -> tuple[Framework, Array]:
    """Only XLA can hand a JAX array to C, and a DLPack library may lack NumPy's methods. So NumPy stands in."""
    framework = framework_of(array, name)
    package = framework.array_type.__module__
    if package == "jax" or (package != "torch" and framework.is_on_cpu(array)):
        return named_framework("numpy"), framework.to_numpy(array)
    return framework, array


class BlockMask:
    """A boolean mask as tiles of 128 by 128, each empty, full or mixed. Only mixed tiles keep their bits.

    Build it with one of the `from_` methods, and pass it as `mask=` to any number of calls of its shape.
    """

    __slots__ = ("_bits", "_bound", "_keys", "_queries", "_tiles")

    def __init__(self, queries: int, keys: int, tiles: Array, bits: Array) -> None:
        """The fields of the C interface's exa_block_mask."""
        self._queries, self._keys, self._tiles, self._bits = queries, keys, tiles, bits
        self._bound: tuple[int, ...] = ()  # axes of size 1 that must not broadcast, since the mask depends on them

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in ({"_bound": ()} | state[1]).items():  # a mask saved by release 0.1.0 lacks it
            setattr(self, name, value)

    @classmethod
    def _of(cls, fields: tuple[int, int, Array, Array], bound: tuple[int, ...]) -> Self:
        mask = cls(*fields)
        mask._bound = bound
        return mask

    @classmethod
    def from_dense(cls, mask: Array) -> Self:
        """From a boolean ([[batch,] heads,] queries, keys) array, on its device. True keeps."""
        from exattn._masks import tiling

        framework, mask = _readable(mask, "mask")
        tiles, bits = tiling.cut(framework, tiling.four_axes(mask, "mask"))
        return cls(mask.shape[-2], mask.shape[-1], tiles, bits)

    @classmethod
    def from_blocks(
        cls, blocks: Array, block_size: int | tuple[int, int], queries: int | None = None, keys: int | None = None
    ) -> Self:
        """From a boolean ([[batch,] heads,] query blocks, key blocks) table, on its device. True keeps a block.

        `block_size` is any size, or (queries, keys). Give `queries` and `keys` if the last blocks are cut short.
        """
        from exattn._masks import tiling

        return cls(*tiling.from_blocks(*_readable(blocks, "blocks"), block_size, queries, keys))

    @classmethod
    def from_function(
        cls,
        keeps: Callable[[Array, Array, Array, Array], Array],
        queries: int,
        keys: int,
        *,
        batch: int = 1,
        heads: int = 1,
        device: Any = None,
    ) -> Self:
        """From `keeps(batch, head, query, key)`, which gets int64 arrays that broadcast and returns booleans.

        It is called on a few tiles at a time, so no dense mask is made. It gets NumPy arrays or, if a `device` is
        named, PyTorch tensors on that device. A `batch` or `heads` of 1 broadcasts, unless `keeps` reads that index.
        """
        from exattn._masks import tiling

        framework = named_framework("numpy" if device is None else "torch")
        return cls._of(*tiling.from_function(framework, device, keeps, (batch, heads, queries, keys)))

    @classmethod
    def from_flex(cls, block_mask: Any, *, batch: int | None = None, heads: int | None = None) -> Self:
        """From FlexAttention's BlockMask, on its device. Its `mask_mod` is evaluated on the partial blocks.

        Give `batch` or `heads` if its tables broadcast along that axis while `mask_mod` reads its index.
        """
        from exattn._masks import flex

        return cls._of(*flex.from_flex(block_mask, batch, heads))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch or 1, heads or 1, queries, keys) of the mask that it stands for."""
        return self._tiles.shape[0], self._tiles.shape[1], self._queries, self._keys

    @property
    def nbytes(self) -> int:
        return int(self._tiles.nbytes + self._bits.nbytes)

    @property
    def density(self) -> float:
        """The share of the tiles that are not empty. A call's time follows it."""
        visible = self._tiles != _native.TILE_EMPTY
        return int(visible.sum()) / max(len(visible.reshape(-1)), 1)

    def to(self, device: Any) -> Self:
        """The same mask, for PyTorch tensors on `device`."""
        move = named_framework("torch").move
        return self._of((self._queries, self._keys, move(self._tiles, device), move(self._bits, device)), self._bound)

    def numpy(self) -> Self:
        """The same mask, for NumPy arrays."""
        to_numpy = framework_of(self._tiles, "tiles").to_numpy
        return self._of((self._queries, self._keys, to_numpy(self._tiles), to_numpy(self._bits)), self._bound)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, density={self.density:.3f}, nbytes={self.nbytes})"


def _refuse_broadcast(mask: BlockMask, q: Array, layout: str) -> None:
    shape = tuple(q.shape)
    if len(shape) < 3:
        return  # C refuses it
    sizes = shape[0] if len(shape) == 4 else 1, shape[-3 if layout == "bhsd" else -2]  # packed calls have no batch
    for axis in mask._bound:
        if sizes[axis] > 1:
            keyword = f"{('batch', 'heads')[axis]}={sizes[axis]}"
            raise ValueError(
                f"mask has shape {mask.shape}, but its function reads the index of the {('batch', 'head')[axis]}, so "
                f"it cannot broadcast to q of shape {shape}; build it with {keyword}"
            )


def block_mask_fields(mask: BlockMask, framework: Framework, q: Array, layout: str) -> Problem:
    if mask._bound:
        _refuse_broadcast(mask, q, layout)
    if not isinstance(mask._tiles, framework.array_type):  # on the CPU, a framework can view another's memory
        mask, device = mask.numpy(), "cpu" if framework.array_type.__module__ == "torch" else None
        mask = BlockMask(mask._queries, mask._keys, *(framework.move(x, device) for x in (mask._tiles, mask._bits)))
    return {
        "block_mask.queries": mask._queries,
        "block_mask.keys": mask._keys,
        "block_mask.tiles": mask._tiles,
        "block_mask.bits": mask._bits,
    }
