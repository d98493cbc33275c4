"""attn_implementation="exattn" beside eager attention, on tiny models with random weights."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import exattn.transformers  # noqa: F401
from adapters import assert_within_bound, working_type
from exattn import _native
from exattn._transformers.lazy_mask import _unreadable

pytestmark = [pytest.mark.unguarded, pytest.mark.one_per_device]

TOKENS = 45
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.2}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 1, "num_experts_per_tok": 1, "experts_implementation": "eager"}
DECODERS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 7},
    "gemma2": DECODER | {"sliding_window": 7, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": DECODER | EXPERTS | {"sliding_window": 7},  # sinks
    "llama4_text": DECODER | EXPERTS | {"attention_chunk_size": 8, "intermediate_size_mlp": 32, "moe_layers": []},
}
OTHERS = {
    "bert": SIZES,
    "modernbert": SIZES | {"local_attention": 10, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0},
}


def models(backend, name):
    """With exattn, with eager attention, and with that in float32. In float64 it gives NaN for padding."""
    kind = AutoModelForCausalLM if name in DECODERS else AutoModelForSeq2SeqLM if name == "t5" else AutoModel
    config = transformers.AutoConfig.for_model(name, **(DECODERS | OTHERS)[name])
    ours, eager = (
        kind.from_config(copy.deepcopy(config), attn_implementation=way)
        .to(backend.device, working_type(backend))
        .eval()
        for way in ("exattn", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    return ours, eager, copy.deepcopy(eager).float()


def batch(backend, padding):
    index = torch.arange(TOKENS).expand(2, -1)
    lengths = torch.tensor([[TOKENS], [26]])
    starts = torch.tensor([[0] * 20 + [20] * 1 + [21] * 24, [0] * 30 + [30] * 15])
    inputs = {
        "none": {},
        "right": {"attention_mask": (index < lengths).long()},
        "left": {"attention_mask": (index >= TOKENS - lengths).long()},
        "holes": {"attention_mask": ((index < 15) | (index >= 64 - lengths)).long()},
        "packed": {"position_ids": index - starts},
    }[padding] | {"input_ids": torch.randint(1, 50, (2, TOKENS))}
    return {name: tensor.to(backend.device) for name, tensor in inputs.items()}


def outputs_and_gradients(model, inputs, rows=None):
    out = model(**inputs, use_cache=False)[0]
    rows = inputs.get("attention_mask") if rows is None else rows
    out = out if rows is None else out[rows.bool()]
    weights = torch.arange(out.numel(), device=out.device).view(out.shape).sin()
    gradients = torch.autograd.grad((out * weights).sum(), list(model.parameters()), materialize_grads=True)
    return out.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_like_eager(three, inputs, rows=None):
    results = [outputs_and_gradients(model, inputs, rows) for model in three]
    for name, *found in zip(("output", "gradients"), *results, strict=True):
        assert_within_bound(name, *found, times=3)


@pytest.fixture
def problems(backend, monkeypatch):
    """What each pass handed to C. None may hold a mask with a row for each query."""
    seen, attend = [], _native.attend

    def note(handle, problem, *rest):
        # A CUDA graph's pool allows no tensor to outlive the step.
        seen.append({name: x.to("meta") if torch.is_tensor(x) else x for name, x in problem.items()})
        attend(handle, problem, *rest)

    monkeypatch.setattr(_native, "attend", note)
    yield seen
    assert all(problem["mask"].shape[-2] == 1 for problem in seen if "mask" in problem)


@pytest.mark.parametrize("padding", ["none", "right", "left", "holes", "packed"])
@pytest.mark.parametrize("name", DECODERS)
def test_decoders_train(backend, problems, name, padding):
    assert_like_eager(models(backend, name), batch(backend, padding))
    assert len(problems) == 4
    assert not any("bias" in problem or ("mask" in problem and padding != "holes") for problem in problems)


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("name", OTHERS)
def test_encoders_train(backend, problems, name, padding):
    inputs, rows = batch(backend, padding), None
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :20]
        rows = torch.ones_like(inputs["decoder_input_ids"])
    assert_like_eager(models(backend, name), inputs, rows)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "padding"), [*((name, "left") for name in (*DECODERS, "t5")), ("llama", "none"), ("gemma2", "right")]
)
def test_generation(backend, problems, name, padding, cache):
    """Eager attention is made to take the same tokens, so that a near tie cannot part the two."""
    if (name, cache) == ("llama4_text", "static") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older Transformers raises TypeError for chunks with a static cache, whatever the attention")
    (ours, *others), inputs = models(backend, name), batch(backend, padding)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True, "do_sample": False}
    found = ours.generate(**inputs, **options)

    def same_token(sequence, so_far):
        return [int(found.sequences[sequence, len(so_far)])]

    expected = [model.generate(**inputs, **options, prefix_allowed_tokens_fn=same_token) for model in others]
    assert problems
    first = int(padding == "right")  # whose first token follows a padding token
    assert_within_bound("logits", *(torch.stack(result.logits[first:]) for result in (found, *expected)), times=3)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_explicit_offsets_keep_sequences_apart(backend, problems, name):
    ours, *others = models(backend, name)
    inputs = {name: tensor[:1] for name, tensor in batch(backend, "packed").items()}
    offsets = torch.tensor([0, 20, 21, TOKENS], dtype=torch.int32, device=backend.device)
    found = ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=True).logits
    assert_within_bound("logits", found, *(model(**inputs, use_cache=False).logits for model in others), times=3)


def test_a_mask_of_the_callers_own(backend):
    three, inputs = models(backend, "llama"), batch(backend, "none")
    keeps = (torch.rand(2, 1, TOKENS, TOKENS) < 0.5).to(backend.device) | torch.eye(TOKENS).bool().to(backend.device)
    expected = [model(**inputs, attention_mask=keeps.to(model.dtype).log()).logits for model in three[1:]]
    for mask in (keeps, keeps.to(three[0].dtype).log()):
        assert_within_bound("logits", three[0](**inputs, attention_mask=mask).logits, *expected, times=3)


def test_an_overlay_is_built_in_full():
    config = transformers.LlamaConfig(attn_implementation="exattn")
    mask = transformers.masking_utils.create_causal_mask(
        config, torch.empty(1, 5, 8), None, None, or_mask_function=lambda batch, head, query, key: key == 4
    )
    assert torch.equal(mask[0, 0], torch.ones(5, 5).bool().tril() | (torch.arange(5) == 4))


@pytest.mark.parametrize("padding", ["left", "packed"])
def test_compiled_whole(backend, problems, padding):
    ours, *others = models(backend, "gemma2")
    assert_like_eager([torch.compile(ours, backend="eager", fullgraph=True), *others], batch(backend, padding))
    assert len(problems) == 4


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_reentrant_checkpointing_copies_the_mask(backend, problems):
    (ours, *others), inputs = models(backend, "mistral"), batch(backend, "holes")
    ours.train().gradient_checkpointing_enable({"use_reentrant": True})
    for model in (ours, *others):
        model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()].sum().backward()
    assert_within_bound("gradient", *(m.model.embed_tokens.weight.grad for m in (ours, *others)), times=3)


def test_weights_are_refused():
    model = AutoModel.from_config(transformers.LlamaConfig(**DECODER), attn_implementation="exattn")
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(torch.ones(1, 4, dtype=torch.int64), output_attentions=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["splinter", "pegasus_x"])
def test_layers_that_do_not_know_whether_they_are_causal(name, compiled):
    """Splinter's encoder has no `is_causal`, and that of Pegasus-X's decoder is False."""
    sizes = SIZES | {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "encoder_ffn_dim": 32}
    config = transformers.AutoConfig.for_model(name, **sizes | {"eos_token_id": 1})
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    part, tokens = model.decoder if name == "pegasus_x" else model, torch.randint(1, 50, (2, 12))
    expected = part(tokens)[0]
    part.config._attn_implementation = "exattn"
    torch.testing.assert_close((torch.compile(part, backend="eager") if compiled else part)(tokens)[0], expected)


def hide_a_key(mask):
    mask[..., 3] = False if mask.dtype == torch.bool else -torch.inf


def see_everything(mask):
    mask[:, :, -5:].fill_(True if mask.dtype == torch.bool else 0)


EDITS = {"in place": hide_a_key, "through a view": see_everything, "anew": lambda mask: mask.flip(-1, -2)}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_hook_may_edit_the_mask(backend, name, edit, compiled):
    """Llama gets sdpa's boolean mask, and GPT-OSS, which has no sdpa, the floating one."""
    ours, *others = models(backend, name)

    def hook(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        assert (mask.dtype == torch.bool) == (layer.config._attn_implementation == "exattn" and name == "llama")
        edited = EDITS[edit](mask)
        return args, kwargs | {"attention_mask": mask if edited is None else edited}

    for model in (ours, *others):
        model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    if compiled:
        torch._dynamo.reset()
        ours.model.layers[0].self_attn.compile(backend="eager", fullgraph=True)
    assert_like_eager([ours, *others], batch(backend, "none"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("how", ["reentrant", "plain", "compiled"])
def test_a_mask_that_is_an_argument_of_a_checkpoint_stays_a_pattern(backend, problems, how):
    (ours, *others), inputs = models(backend, "bert"), batch(backend, "right")
    ours.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    for layer in ours.encoder.layer:
        layer.training = True  # but not its dropout
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if how == "compiled" else ours
    for model in (run, *others):
        model(**inputs)[0][inputs["attention_mask"].bool()].sin().sum().backward()
    assert len(problems) == 6
    assert_within_bound("gradient", *(m.embeddings.word_embeddings.weight.grad for m in (ours, *others)), times=3)


def test_a_compiled_step_serves_a_whole_generation(backend, problems):
    """Its masks are made outside the graph. A GPU gets the default compiler, with CUDA graphs."""
    (ours, *others), inputs, graphs = models(backend, "gemma2"), batch(backend, "left"), []
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": "static", "do_sample": False}
    torch._dynamo.reset()
    compiler = {"backend": lambda graph, _: graphs.append(graph) or graph, "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **compiler if backend.device == "cpu" else {})
    config._compile_all_devices = True
    found = ours.generate(**inputs, **options, compile_config=config)
    assert backend.device != "cpu" or 0 < len(graphs) <= 2  # a window's cache counts its tokens in a number

    def same_token(sequence, so_far):
        return [int(found.sequences[sequence, len(so_far)])]

    options |= {"disable_compile": True, "prefix_allowed_tokens_fn": same_token}
    expected = [model.generate(**inputs, **options) for model in others]
    assert_within_bound("logits", *(torch.stack(result.logits) for result in (found, *expected)), times=3)


@pytest.mark.parametrize("strict", [False, True])
def test_export_builds_no_mask(backend, problems, strict):
    (ours, *others), inputs = models(backend, "mistral"), batch(backend, "left") | {"use_cache": False}
    program, rows = torch.export.export(ours, (), inputs, strict=strict).module(), inputs["attention_mask"].bool()
    assert_within_bound("logits", *(model(**inputs).logits[rows] for model in (program, *others)), times=3)
    assert len(problems) == 2


@pytest.mark.parametrize(("name", "compiled"), [("llama", False), ("llama4_text", False), ("gemma2", True)])
def test_the_default_collator_keeps_documents_apart_in_training(backend, problems, name, compiled):
    ours, *others = (model.train() for model in models(backend, name))
    documents = [torch.randint(1, 50, (1, length)) for length in (16, 1, 7, 13)]
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": tokens[0]} for tokens in documents])
    torch._dynamo.reset()
    run = torch.compile(ours, backend="eager", fullgraph=True) if compiled else ours
    logits = [run(**{name: tensor.to(backend.device) for name, tensor in packed.items()}).logits]
    logits += [torch.cat([model(tokens.to(backend.device)).logits for tokens in documents], 1) for model in others]
    assert_within_bound("logits", *logits, times=3)
    pairs = zip(logits, (ours, *others), strict=True)
    gradients = [torch.autograd.grad(x.sin().sum(), model.get_input_embeddings().weight)[0] for x, model in pairs]
    assert_within_bound("gradient", *gradients, times=3)


def test_a_gap_in_the_positions_starts_no_document(backend):
    inputs = batch(backend, "none")
    inputs["position_ids"] = (torch.arange(TOKENS) + 9 * (torch.arange(TOKENS) > 20))[None].to(backend.device)
    assert_within_bound("logits", *(model(**inputs).logits for model in models(backend, "llama")), times=3)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names += [] if operator.is_view else [str(operator)]
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("padding", ["none", "left", "holes", "packed"])
def test_a_layer_launches_nothing_but_attention(padding):
    """So nothing in it waits for a GPU either."""
    config = transformers.MistralConfig(sliding_window=7, attn_implementation="exattn")
    inputs, keywords = {name: x[:1] for name, x in batch(SimpleNamespace(device="cpu"), padding).items()}, {}
    if padding == "packed":
        keywords = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 20, 21, TOKENS]))
    elif padding != "none":
        inputs["attention_mask"] = batch(SimpleNamespace(device="cpu"), padding)["attention_mask"][1:]
    masking = inputs.get("attention_mask"), None, inputs.get("position_ids")
    mask = transformers.masking_utils.create_sliding_window_causal_mask(config, torch.empty(1, TOKENS, 8), *masking)
    attend, x = transformers.AttentionInterface()["exattn"], torch.randn(1, 2, TOKENS, 8)
    attend(None, x, x, x, mask, **keywords)
    with Operators() as operators:
        attend(None, x, x, x, mask, **keywords)
    assert operators.names == ["exattn.attention.default"]


def assert_same_logits(name, sizes, run):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {name}")
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        expected = run(model)
        model.set_attn_implementation("exattn")
        assert model.config._attn_implementation == "exattn"
        torch.testing.assert_close(run(model), expected, atol=1e-4, rtol=0)


def generated(model, tokens, cache):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(tokens, attention_mask=tokens != 0, cache_implementation=cache, **options).logits


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("tokens", [[[5]], [[0, 0, 5, 6, 7, 8], [3, 4, 5, 6, 7, 8]]], ids=["one", "padded"])
def test_a_model_for_eager_attention_alone_may_compute_with_its_mask(tokens, cache):
    """DeepSeek-V4 joins columns of 0 and -inf to it."""
    if cache == "static" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older Transformers has no static cache for it, whatever the attention")
    sizes = {name: size for name, size in SIZES.items() if name != "intermediate_size"}
    sizes |= {"num_attention_heads": 8, "head_dim": 16, "q_lora_rank": 8, "sliding_window": 4}
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    assert_same_logits("deepseek_v4", sizes, lambda model: generated(model, torch.tensor(tokens), cache))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["packed", "static"])
def test_a_model_that_asks_for_a_whole_mask_gets_it(kind):
    """Doge merges a mask of its own into it."""
    tokens, positions = torch.randint(1, 50, (2, 7)), torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2)

    def run(model):
        if kind == "packed":
            return model(tokens, position_ids=positions, use_cache=False).logits
        cache = transformers.StaticCache(model.config, max_cache_len=9)
        return [model(part, past_key_values=cache).logits for part in tokens.split(6, 1)]

    assert_same_logits("doge", DECODER, run)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_gradients_for_each_sample(backend, name):
    three, tokens = models(backend, name), batch(backend, "none")["input_ids"]
    _unreadable.cache_clear()  # the first mask of a process may be made under a transform

    def gradients(model):
        def loss(weights, row):
            return torch.func.functional_call(model, weights, row[None]).logits.sin().sum()

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, tokens)["model.embed_tokens.weight"]

    assert_within_bound("gradients", *map(gradients, three), times=3)
