"""The mask that exattn gives a model behaves as the one that Transformers would have built."""

import copy
import io
import itertools
import pickle

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils

import exattn.transformers  # noqa: F401
from exattn._transformers.lazy_mask import mask_options

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]

KEYS, LEAF = 9, torch.ones((), requires_grad=True)
FUNCTIONS = {
    "causal": (masking_utils.causal_mask_function, None),
    "full": (masking_utils.bidirectional_mask_function, None),
    "window": (masking_utils.sliding_window_causal_mask_function(3), 3),
    "both sides": (masking_utils.sliding_window_bidirectional_mask_function(2), 2),
    "chunks": (masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 2])), 4),
    "window of an untold size": (masking_utils.sliding_window_causal_mask_function(3), None),
    "a model's own": (lambda batch, head, query, key: (query + key) % 2 == 0, None),
}
PADDINGS = [None, "111111111", "001111111", "111111000", "110011011", "000000000", "11111"]
CONFIGS = {"sdpa": transformers.LlamaModel.config_class(), "eager": transformers.GptOssModel.config_class()}
MAKE, ATTEND = transformers.AttentionMaskInterface(), transformers.AttentionInterface()["exattn"]


def flags(row):
    return None if row is None else torch.tensor([[True] * len(row), [flag == "1" for flag in row]])


def attended(mask):
    """The weights of keys with equal scores."""
    q, k = torch.zeros(2, 1, mask.shape[2], 8), torch.zeros(2, 1, mask.shape[3], 8)
    return ATTEND(None, q, k, torch.eye(mask.shape[3]).expand(2, 1, -1, -1), mask)[0].transpose(1, 2)


def is_pattern(mask):
    options = mask_options(mask, mask.shape[0], *mask.shape[2:])
    return "bias" not in options and ("mask" not in options or options["mask"].shape[2] == 1)


def both(way="sdpa", device="cpu"):
    arguments = {"attention_mask": flags("001111111").to(device), "config": CONFIGS[way], "device": device}
    return [MAKE[name](2, KEYS, KEYS, **arguments).contiguous() for name in ("exattn", way)]


@pytest.mark.parametrize("way", CONFIGS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_elements_and_attention_are_those_of_transformers(function, way):
    places = [(KEYS, 0), (4, 5), (4, 0), (1, 8), (1, 4), (4, 7)]
    for (queries, offset), padding, static, shift in itertools.product(places, PADDINGS, (False, True), (0, 2)):
        if static and offset + queries > KEYS:
            continue
        arguments = dict(zip(("mask_function", "local_size"), FUNCTIONS[function], strict=True))
        arguments |= {"q_offset": torch.tensor(offset + shift) if static else offset + shift, "kv_offset": shift}
        arguments |= {"attention_mask": flags(padding and "1" * shift + padding), "config": CONFIGS[way]}
        ours = MAKE["exattn"](2, queries, KEYS, **arguments)
        keeps, theirs = (
            MAKE[name](2, queries, KEYS, allow_is_causal_skip=False, **arguments) for name in ("sdpa", way)
        )
        if function in list(FUNCTIONS)[:5] and offset + queries <= KEYS:
            assert torch.equal(attended(ours) > 0, keeps)
            assert torch.equal(attended(ours[:, :, -2:]) > 0, keeps[:, :, -2:])
            assert is_pattern(ours)
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


KEEPING = {
    "questions": lambda m: m if (m.ndim, len(m), m.size(-1), m.is_floating_point()) == (4, 2, KEYS, False) else None,
    "contiguous": lambda m: m.contiguous(),
    "detach": lambda m: m.detach(),
    "clone": lambda m: m.clone(),
    "deepcopy": copy.deepcopy,
    "to": lambda m: m.to(m.device, m.dtype, non_blocking=True),
    "to the host": lambda m: m.cpu(),
    "all columns": lambda m: m[:, :, :, :KEYS],
    "rows": lambda m: m[..., 2:-1, :][:, :, -4:],
}


def saved(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


BUILDING = {
    "invert": lambda m: ~m,
    "second operand": lambda m: torch.ones(KEYS, device=m.device) + m,
    "in a list": lambda m: torch.cat([m, m], -1),
    "as a keyword": lambda m: torch.ones(m.shape, device=m.device).masked_fill(mask=m, value=2),
    "as an index": lambda m: torch.ones(m.shape, device=m.device).cumsum(-1)[m],
    "columns": lambda m: m[..., 1:],
    "every other row": lambda m: m[:, :, ::2],
    "one sequence": lambda m: m[1:],
    "float": lambda m: m.to(torch.float16),
    "transposed": lambda m: m.mT,
    "list": lambda m: torch.tensor(m.tolist()),
    "numpy": lambda m: torch.from_numpy(m.cpu().numpy()),
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "save": saved,
}


@pytest.mark.parametrize("name", KEEPING | BUILDING)
def test_operations(backend, name):
    ours, theirs = both(device=backend.device)
    found, expected = ((KEEPING | BUILDING)[name](mask) for mask in (ours, theirs))
    if name in KEEPING:
        assert is_pattern(ours) and is_pattern(found)
    assert found.dtype == expected.dtype and torch.equal(found, expected)


def set_column(mask):
    mask[..., 2] = False
    return mask


def fill_a_view(mask):
    mask[:, :, -3:].fill_(True)
    return mask


def edit_the_parent(mask):
    rows = mask[:, :, 4:]
    mask.logical_not_()
    return rows


def edit_a_copy(mask):
    mask.clone().zero_()
    return mask


def edit_the_original(mask):
    before = mask.clone()
    mask.zero_()
    return before


def write_out(mask):
    torch.logical_xor(mask, mask.mT, out=(other := mask.clone()))
    return other


def edit_across_a_break(mask):
    mask[..., 3] = False
    torch._dynamo.graph_break()
    mask.detach()[..., 4] = False
    return mask


def read_in_a_checkpoint(mask):
    return checkpoint(lambda x: x * ~mask, LEAF, use_reentrant=False) > 0


EDITS = [set_column, fill_a_view, edit_the_parent, edit_a_copy, edit_the_original, write_out]


@pytest.mark.parametrize("how", ["eager", "made in the graph", "handed to the graph"])
@pytest.mark.parametrize("edit", [*EDITS, edit_across_a_break, read_in_a_checkpoint])
def test_attention_sees_every_edit(edit, how):
    real = flags("001111111")

    def run(mask):
        return attended(
            edit(MAKE["exattn"](2, KEYS, KEYS, attention_mask=real, config=config) if mask is None else mask)
        )

    (ours, theirs), config = both(), CONFIGS["sdpa"]
    torch._dynamo.reset()
    run = run if how == "eager" else torch.compile(run, backend="aot_eager", fullgraph=edit is not edit_across_a_break)
    assert torch.equal(run(None if how == "made in the graph" else ours) > 0, edit(theirs))


def test_a_mask_does_not_follow_later_changes_to_its_sources():
    """A static cache counts its tokens in place."""
    arguments = {"q_offset": torch.tensor(4), "attention_mask": flags("011111111"), "config": CONFIGS["sdpa"]}
    ours, theirs = (MAKE[name](2, 1, KEYS, allow_is_causal_skip=False, **arguments) for name in ("exattn", "sdpa"))
    arguments["q_offset"].add_(2)
    arguments["attention_mask"].zero_()
    assert torch.equal(ours, theirs)


def test_code_that_reads_memory_directly_is_stopped():
    ours, theirs = both()
    with pytest.raises(RuntimeError, match="view_as"):
        torch.as_tensor(ours, dtype=torch.float32)
    assert torch.equal(torch.as_tensor(ours.view_as(ours), dtype=torch.float32), theirs.float())


def test_an_overlay_that_torch_compile_hides_is_honoured():
    """Blocks that see one another, wider than the window, in packed documents."""
    blocks, positions = torch.tensor([[-1, 0, 0, 0, 0, -1, 1, -1, 1]]), torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3]])

    def make(config):
        arguments = config, torch.empty(1, KEYS, 8), None, None, positions
        return masking_utils.create_sliding_window_causal_mask(*arguments, block_sequence_ids=blocks) | False

    config_type = transformers.MistralModel.config_class  # a mask is boolean only if a loaded model takes it so
    ours, theirs = (config_type(sliding_window=2, attn_implementation=x) for x in ("exattn", "sdpa"))
    assert torch.equal(torch.compile(make, backend="eager", fullgraph=True)(ours), make(theirs))
