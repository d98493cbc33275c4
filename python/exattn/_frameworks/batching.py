"""Turns a mapped call (vmap) into one call on a larger batch, where that copies no mask or bias."""

from collections.abc import Callable, Collection

from exattn._frameworks.base import Array, Problem

# The rank of each field whose first axis is the batch.
_WHOLE = {"q": 4, "k": 4, "v": 4, "out": 4, "out_rest": 4, "d_out": 4, "lse": 3, "d_lse": 3}
_WHOLE |= {"sequence_offsets": 1, "q_lengths": 1, "kv_lengths": 1}
_BROADCAST = {"key_start": 2, "key_end": 2, "alibi": 2, "q_scale": 4, "k_scale": 4, "v_scale": 4, "mask": 4, "bias": 4}
# What dropout keeps follows the place in the batch. The others have a batch that is not q's first axis.
_OBSTACLES = ("dropout", "cu_seqlens", "page_table", "block_mask.tiles")


def fold(broadcast: Callable[..., Array], problem: Problem, mapped: Collection[str], size: int) -> Problem | None:
    """The `mapped` fields have one more axis in front, of `size`. None means that it takes a call for each index."""
    if any(name in problem for name in _OBSTACLES) or any(name not in _WHOLE | _BROADCAST for name in mapped):
        return None
    shapes = {name: problem[name].shape[name in mapped :] for name in problem if name in _WHOLE | _BROADCAST}
    if len(shapes["q"]) != 4 or size == 0:
        return None
    batch, folded = shapes["q"][0], dict(problem)
    for name, given in shapes.items():
        shape = (1,) * (_BROADCAST.get(name, 0) - len(given)) + tuple(given)
        if len(shape) != (_WHOLE | _BROADCAST)[name] or shape[0] not in (batch, 1 if name in _BROADCAST else batch):
            return None  # and the call refuses it
        if name in _BROADCAST and name not in mapped and shape[0] == 1:
            continue
        if name in ("mask", "bias") and (name not in mapped or shape[0] != batch):
            return None
        array = problem[name].reshape(size if name in mapped else 1, *shape)
        folded[name] = broadcast(array, (size, batch, *shape[1:])).reshape(size * batch, *shape[1:])
    return folded


def unfold(result: Array, size: int) -> Array:
    return result.reshape(size, result.shape[0] // size, *result.shape[1:])
