"""Turns a mapped call (vmap) into one call on a larger batch, where that copies no mask or bias."""

from collections.abc import Callable, Collection

from exattn._frameworks.base import Array, Problem
from exattn._options import OBSTACLE, OPTIONS, TANGENT_OF, UNCOPIED, WHOLE

# The rule and the rank of each field whose first axis is the batch.
_BATCHED = dict.fromkeys(("q", "k", "v", "out", "d_out"), (WHOLE, 4)) | dict.fromkeys(("lse", "d_lse"), (WHOLE, 3))
_BATCHED |= {name: (option.mapped, option.rank) for name, option in OPTIONS.items() if option.rank}
_BATCHED |= {f"tangents.{name}": _BATCHED[name] for name in (*TANGENT_OF, "out", "lse")}
_OBSTACLES = ("score.steps", *(name for name, option in OPTIONS.items() if option.mapped is OBSTACLE))


def fold(broadcast: Callable[..., Array], problem: Problem, mapped: Collection[str], size: int) -> Problem | None:
    """The `mapped` fields have one more axis in front, of `size`. None means that it takes a call for each index."""
    if any(name in problem for name in _OBSTACLES) or any(name not in _BATCHED for name in mapped):
        return None
    shapes = {name: problem[name].shape[name in mapped :] for name in problem if name in _BATCHED}
    if len(shapes["q"]) != 4 or size == 0:
        return None
    batch, folded = shapes["q"][0], dict(problem)
    for name, given in shapes.items():
        rule, rank = _BATCHED[name]
        shape = tuple(given) if rule is WHOLE else (1,) * (rank - len(given)) + tuple(given)
        if len(shape) != rank or shape[0] not in (batch, batch if rule is WHOLE else 1):
            return None  # and the call refuses it
        if rule is not WHOLE and name not in mapped and shape[0] == 1:
            continue
        if rule is UNCOPIED and (name not in mapped or shape[0] != batch):
            return None
        array = problem[name].reshape(size if name in mapped else 1, *shape)
        folded[name] = broadcast(array, (size, batch, *shape[1:])).reshape(size * batch, *shape[1:])
    return folded


def unfold(result: Array, size: int) -> Array:
    return result.reshape(size, result.shape[0] // size, *result.shape[1:])
