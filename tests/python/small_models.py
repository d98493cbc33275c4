"""A small model with random weights, and inputs for it, for each configuration class of the installed Transformers."""

import contextlib
import copy
import importlib
import inspect
import itertools
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import PreTrainedModel

from small_configs import IMAGE_TOKEN, WIDTH, small_config

TOKENS, MOST_WEIGHTS = 12, 2_000_000


def _rank(kind):
    """The lower, the more of the architecture a class runs."""
    heads = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForSeq2SeqLM", "ForSpeechToText")
    whole_seq2seq = "decoder_input_ids" in inspect.signature(kind.forward).parameters
    generates = kind.__name__.endswith(heads) and kind.can_generate()
    is_base = kind.__name__ == kind.config_class.__name__.replace("Config", "Model")
    return not whole_seq2seq, not generates, not is_base, "For" in kind.__name__, len(kind.__name__), kind.__name__


def families():
    return sorted({file.parent.name for file in Path(transformers.models.__file__).parent.glob("*/modeling_*.py")})


def model_classes(family):
    """One for each configuration class that the family's models take."""
    by_config = {}
    for file in sorted((Path(transformers.models.__file__).parent / family).glob("modeling_*.py")):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(f"transformers.models.{family}.{file.stem}")
            for kind in vars(module).values():
                is_model = isinstance(kind, type) and issubclass(kind, PreTrainedModel)
                is_own = is_model and kind.__module__ == module.__name__ and inspect.isclass(kind.config_class)
                if is_own and kind.forward is not torch.nn.Module.forward:
                    by_config.setdefault(kind.config_class, []).append(kind)
    return [min(kinds, key=_rank) for kinds in by_config.values()]


def build(kind, config, way):
    def refuse_large(module, name, weight):
        if weight is not None and weight.numel() > MOST_WEIGHTS:
            raise MemoryError(f"{type(module).__name__}.{name} has shape {tuple(weight.shape)}")

    torch.manual_seed(0)  # a few models hide weights from `parameters`
    with torch.nn.modules.module.register_module_parameter_registration_hook(refuse_large):
        return kind._from_config(copy.deepcopy(config), attn_implementation=way, dtype=torch.float32).eval()


@torch.no_grad()
def share_weights(ours, eager):
    """The usual small weights would give every key the same score, and gates that start at 0 would hide attention."""
    for name, weight in eager.named_parameters():
        if weight.ndim > 1 and weight.is_floating_point() and weight.numel():
            weight.normal_(0, weight[0].numel() ** -0.5 if weight.ndim == 2 or len(weight) > 1 else 0.5)
        elif re.search("gate|sinks|lambda|layer_scale|gamma", name) and weight.is_floating_point():
            weight.uniform_(0.5, 1.5)
    for mine, theirs in zip(*([*x.parameters(), *x.buffers()] for x in (ours, eager)), strict=True):
        mine.data = theirs.data


def pair(family, name, device="cpu", **changes):
    """With exattn and with eager attention, and the same weights."""
    if family not in families():
        pytest.skip(f"this Transformers has no {family}")
    kind = next(kind for kind in model_classes(family) if kind.__name__ == name)
    config = small_config(kind.config_class, **changes)
    ours, eager = (build(kind, config, way) for way in ("exattn", "eager"))
    share_weights(ours, eager)
    return ours.to(device), eager.to(device)


def _field(config, *names, default=None):
    """The first of these that the configuration or one of its parts has."""
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    found = (vars(part).get(name) for part in parts if part is not None for name in names)
    value = next((value for value in found if value is not None), default)
    return value[-1] if isinstance(value, list | tuple) else value


def padding(side, tokens=TOKENS):
    real = torch.arange(tokens) < torch.tensor([[tokens], [tokens * 2 // 3]])
    return (real if side == "right" else real.flip(1)).long()


def _ids(*shape):
    return torch.randint(4, 30, shape)


def _states(tokens=TOKENS, width=WIDTH):
    return torch.randn(2, tokens, width)


def _media(model, first, parameters):
    """Sound, pictures and series, in the forms that models take them."""
    config = model.config
    layers = (x.weight for x in model.modules() if isinstance(x, torch.nn.Linear | torch.nn.modules.conv._ConvNd))
    entry = next(layers, torch.empty(1, 1)).shape[1:]  # what the first layer takes
    vision = getattr(config, "vision_config", None) or config
    size, patch = _field(vision, "image_size", "img_size", default=64), _field(vision, "patch_size", default=8)
    mels = _field(config, "num_mel_bins", "input_feat_per_channel", "feature_size", "input_size", default=80)
    grid = torch.tensor([[1, 4, 8], [1, 4, 4]])
    if first != "input_ids" and {"grid_thw", "image_grid_thw"} & parameters.keys():
        grids = {"grid_thw": grid, "image_grid_thw": grid, "merge_sizes": torch.tensor([2, 2])}
        flat = 3 * _field(config, "temporal_patch_size", default=1) * patch**2
        for shape in (48, flat), (48, entry.numel()), (48, *entry), (1, 48, *entry):
            yield grids | {first: torch.randn(shape)}
    if "target_sizes" in parameters:
        yield {first: torch.randn(1, 3, patch, 48 * patch), "target_sizes": grid[:, 1:].int()}
    if "feature_lens" in parameters:
        yield {first: torch.randn(mels, 430), "feature_lens": torch.tensor([310, 120])}
    if "input_features" in parameters or first == "audio_mel":
        name, frames = (
            first.replace("input_ids", "input_features"),
            2 * _field(config, "max_source_positions", default=100),
        )
        masks = dict.fromkeys(("attention_mask", "input_features_mask"), padding("right", frames))
        for shape in (frames, mels), (frames, entry[0]), (mels, frames), (entry[0], frames), (1, frames, mels):
            yield masks | {name: torch.randn(2, *shape), "audio_mel_mask": padding("right", frames) == 0}
        yield {name: torch.randn(2, mels, frames)}
    if first == "input_values":
        yield {first: torch.randn(2, 3840), "attention_mask": padding("right", 3840)}
        for shape in (1, 3840), (3840,), (_field(config, "max_length", default=1), mels):
            yield {first: torch.randn(2, *shape)}
    if {"pixel_values", "pixel_values_videos", "flattened_patches"} & parameters.keys():
        name = next(name for name in parameters if name.startswith(("pixel_values", "flattened")))
        channels, frames = _field(vision, "num_channels", default=3), _field(vision, "num_frames", default=2)
        shapes = [(channels if channels < 9 else 3, size, size), (frames, 3, size, size), (1, 3, size, size)]
        for shape in *shapes, (16, entry[0]), (16, 3 * patch**2), (2, 3, 64, 64):
            yield {name: torch.randn(2, *shape)}
        patches = torch.cat([torch.ones(2, 16, 2), _states(16, 192 if entry[0] < 192 else entry[0])], 2)
        yield {"flattened_patches": patches, "attention_mask": padding("right", 16)}
    if first == "past_values":
        length = _field(config, "context_length", default=32) + max(getattr(config, "lags_sequence", [0]))
        past = {"past_time_features": _states(length, 1), "past_observed_mask": torch.ones(2, length)}
        future = {"future_values": torch.randn(2, 4), "future_time_features": _states(4, 1)}
        yield past | future | {first: torch.randn(2, length), "past_values_padding": 1 - padding("left", length)}
        yield {first: _states(length, 1)}
    if first in ("inputs_embeds", "hidden_states", "query_embeds", "latents", "inputs"):
        yield {first: _states(), "attention_mask": padding("right")}
        for shape in (TOKENS, entry[0]), (entry[0], TOKENS), (WIDTH, TOKENS):
            yield {first: torch.randn(2, *shape)}


def _others():
    """What only a few models need."""
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
    return {
        "decoder_input_ids": _ids(2, 7),
        "qformer_input_ids": _ids(2, 5),
        "bbox": torch.randint(50, (2, TOKENS, 4)).sort().values,
        "lang_ids": torch.zeros(2).long(),
        "freq": torch.zeros(2, 1).long(),
        "spatial_shapes": torch.tensor([[4, 4], [2, 5]]),
        "pixel_position_ids": places,
        "aspect_ratio_ids": torch.ones(2, 1).long(),
        "aspect_ratio_mask": torch.tensor([[[1, 1, 0, 0]]] * 2),
    }


def candidate_inputs(model, side):
    """The first that eager attention takes will do."""
    parameters = inspect.signature(model.forward).parameters
    first, text = next(iter(parameters)), {"input_ids": _ids(2, TOKENS), "attention_mask": padding(side)}
    special = (make(text) for name, make in SPECIAL_INPUTS.items() if re.fullmatch(name, type(model).__name__))
    media = itertools.chain([{}] if first == "input_ids" else [], _media(model, first, parameters), [{}])
    usual = (_others() | given | (text if "input_ids" in parameters else {}) for given in media)
    for given in itertools.chain(special, usual):
        yield {name: x for name, x in given.items() if name in parameters}


def _with_image(text, tokens=4, **others):
    """The first tokens of the longer prompt and the last of the other stand for the picture."""
    text["input_ids"][0, :tokens] = text["input_ids"][1, -tokens:] = IMAGE_TOKEN
    return text | {"pixel_values": torch.randn(2, 3, 32, 32)} | others


def _shared_keys(text):
    states = {kind: torch.randn(2, 2, 2, TOKENS, 16) for kind in ("sliding_attention", "full_attention")}
    drafted = {"inputs_embeds": _states(1, 2 * WIDTH), "position_ids": torch.full((2, 1), TOKENS)}
    return drafted | {"attention_mask": text["attention_mask"], "shared_kv_states": states}


SPECIAL_INPUTS = {
    "Gemma4.*AssistantForCausalLM": _shared_keys,
    "Blip2ForConditionalGeneration": _with_image,
    "Idefics(Model|ForVisionText2Text)": lambda text: (
        text | {"pixel_values": torch.randn(2, 1, 3, 32, 32), "image_attention_mask": torch.ones(2, TOKENS, 1)}
    ),
    "Idefics2PerceiverResampler": lambda text: {"context": _states(), "attention_mask": text["attention_mask"]},
    "Kosmos2ForConditionalGeneration": lambda text: (
        text
        | {
            "pixel_values": torch.randn(2, 3, 32, 32),
            "image_embeds_position_mask": (torch.arange(TOKENS) // 4 == 1).expand(2, -1),
        }
    ),
    "Siglip2.*Model": lambda text: (
        text
        | {"pixel_values": _states(16, 192), "spatial_shapes": torch.tensor([[4, 4], [2, 5]])}
        | {"pixel_attention_mask": padding("right", 16)}
    ),
    "MllamaVisionModel": lambda text: (
        {"pixel_values": torch.randn(2, 1, 4, 3, 32, 32)}
        | {name: x for name, x in _others().items() if "aspect" in name}
    ),
    "Clap(Audio)?Model": lambda text: text | {"input_features": torch.randn(2, 1, 32, 16)},
    "DecisionTransformerModel": lambda text: (
        {"states": _states(width=17), "actions": _states(width=4), "returns_to_go": _states(width=1)}
        | {"timesteps": text["input_ids"], "attention_mask": text["attention_mask"]}
    ),
    "DiaForConditionalGeneration": lambda text: text | {"decoder_input_ids": _ids(2, 7, 9)},
    "Musicgen(Melody)?ForConditionalGeneration": lambda text: text | {"decoder_input_ids": _ids(4, 7)},
    "(Blip2QFormerModel|T5Gemma2Decoder)": lambda text: (
        text | {"query_embeds": _states(), "encoder_hidden_states": _states(5)}
    ),
    "BridgeTowerVisionModel": lambda text: {"image": torch.randn(2, 3, 32, 32)},
    "Florence2VisionBackbone": lambda text: {"hidden_states": torch.randn(2, 3, 64, 64)},
    "KyutaiSpeechToText.*": lambda text: text | {"input_ids": _ids(2, TOKENS, 3)},
    "(Neu|X)[cC]odec2?Model": lambda text: {
        "input_values": torch.randn(2, 1, 3200),
        "input_features": _states(10, 160),
    },
    "InstructBlipVideo.*Generation": lambda text: _with_image(
        text, qformer_input_ids=_ids(2, 5), pixel_values=torch.randn(2, 1, 3, 32, 32)
    ),
    "Musicgen(Melody)?ForCausalLM": lambda text: text | {"input_ids": _ids(4, TOKENS)},
    "(MM)?GroundingDinoModel|Mask2FormerModel": lambda text: text | {"pixel_values": torch.randn(2, 3, 256, 256)},
    "(Csm|Moshi)DepthDecoder.*": lambda text: (
        {"input_ids": _ids(2, 2), "backbone_last_hidden_state": torch.randn(2, WIDTH), "last_hidden_state": _states(2)}
    ),
    "MuseGlimmerAssistantModel": lambda text: {
        "noise_embeds": _states(4),
        "context_hidden_states": _states(width=2 * WIDTH),
        "attention_mask": padding("left", TOKENS + 4),
        "use_cache": False,
    },
    "PI0Model": lambda text: _with_image(
        text,
        action_embeds=_states(4),
        pixel_values=torch.randn(2, 1, 3, 32, 32),
        pixel_attention_mask=torch.ones(2, 1).bool(),
        tokens=8,
    ),
    "DeepseekOcr2VisionEncoder": lambda text: {"inputs_embeds": _states(), "num_patches": 5},
    "DiaDecoder": lambda text: text | {"input_ids": _ids(2, TOKENS, 9), "encoder_hidden_states": _states(5)},
    "Dots3NoteAudioModel": lambda text: {
        "input_features": torch.randn(2, 128, 64),
        "chunk_sample_lengths": torch.tensor([64, 40]) * 160,
    },
    "Qwen3OmniMoeTalker(Model|CodePredictor.*)": lambda text: {"inputs_embeds": _states(2)},
    "SpeechEncoderDecoderModel": lambda text: {"inputs": torch.randn(2, 3840), "decoder_input_ids": _ids(2, 7)},
    "VoxtralRealtimeFor.*": lambda text: text | {"input_features": torch.randn(2, 128, 8 * TOKENS)},
    "Phi4MultimodalAudioModel": lambda text: {"hidden_states": _states(64, 80), "mask": padding("right", 64).bool()},
    "Qwen3OmniMoeCode2Wav": lambda text: {"codes": _ids(2, 2, 6)},
}
