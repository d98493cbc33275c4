"""Shrinks any configuration class of Transformers: by the names of its fields, and by a table of exceptions."""

import copy
import dataclasses
import functools
import re

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

WIDTH, HEADS, VOCABULARY, IMAGE_TOKEN = 32, 2, 128, 127
LAYERS = r"(.*_)?(num_(hidden_|\w+coder_)?layers|n_layers?|\w+coder_layers|depth|layers|num_blocks)"
# The first expression that matches a field's name gives its value, if the default is larger.
SIZES = {
    r"mamba_n_heads": 4,
    r".*(heads|n_head)": HEADS,
    r"(qk_(rope|nope)_head|rotary)_dim": 8,
    r".*(head_dim|head_size|d_kv|d_head|kv_channels|_rank|d_state|state_size)": 16,
    r".*(vocab_size|vocab_size_per_layer_input|vocab_size_base|_vocab|codebook_size|num_embeddings)": VOCABULARY,
    r".*(sliding_window|sliding_window_size|attention_chunk_size|local_attention|attention_window|index_topk)": 4,
    r"(mamba_)?chunk_size|index_block_size|indexer_budget": 4,
    r".*(experts_per_tok(en)?|top_?k|moe_k|top_k_experts|topk_blocks|num_codebooks|num_quantizers|code_groups)": 2,
    r"index_kpool|hc_sinkhorn_iters|num_frames|num_self_attends_per_block": 2,
    r"(n|num)_groups?|topk_group|.*shared_experts|first_k_dense_replace|num_dense_layers|num_res_blocks": 1,
    r".*experts|zero_expert_num": 4,
    r".*(image|img)_size|resolution|crop_size": 32,
    r".*patch_size": 8,
    r".*(max_position_embeddings|n_positions|max_seq_len|max_target_positions|max_source_positions)": 128,
    r"num_queries|num_query_tokens|.*n_latents|num_latents|latent_query_num|num_denoising|num_filters": 4,
    r".*(hidden_sizes?|intermediate_size|embedding_size|projection_size)": WIDTH,
    r".*(_dims?|d_model|d_ff|n_embd|d_inner|_channels?|_width)": WIDTH,
    r"dim|dim_feedforward|(hidden|intermediate)_size_\w+|.*hidden|upsample_groups|d_latents|adapter_input_size": WIDTH,
}
# What a class leaves open and its model needs.
REQUIRED = {"head_dim": 16, "num_key_value_heads": HEADS, "vocab_size": VOCABULARY, "prediction_length": 4}
REQUIRED |= dict.fromkeys(("num_experts", "n_routed_experts"), 4) | {"moe_intermediate_size": WIDTH}
REQUIRED |= dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 2)
REQUIRED |= dict.fromkeys(("n_group", "topk_group", "n_shared_experts"), 1)

ANEW = ...  # the class derives the field again


def _rope(*section):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}}


def _layers(count, *derived):
    return {"num_hidden_layers": count} | dict.fromkeys(derived, ANEW)


BOTH = ["sliding_attention", "full_attention"]
GEMMA_4 = {"num_hidden_layers": 4, "layer_types": BOTH * 2, "num_kv_shared_layers": 2}
DRAFTER = {"model_type": "gemma4_text", "hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": VOCABULARY}
DRAFTER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 16}
DRAFTER |= {"num_hidden_layers": 2, "layer_types": BOTH, "sliding_window": 4}
DRAFTER |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
WIDE_TOWER = {"model_type": "clip_vision_model", "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 32], "depths": [1, 1], "out_indices": [2]}
CHANGES = {
    r"(Qwen2(_5_)?VL|Qwen2_5Omni|Glm4v|GlmImage|GlmOcr|PaddleOCR|Cosmos3Edge)Text|Qwen2_5OmniTalker": _rope(2, 3, 3),
    r"Glm4vMoeText|HYV4VLText": _rope(2, 1, 1),
    r"Ernie4_5_VL_?MoeText": _rope(3, 3, 2),
    r"Apertus1p5": {"image_token_offset": 0, "audio_token_offset": VOCABULARY},
    r"Bamba": {"attn_layer_indices": [1]},
    r"BridgeTowerVision": {"hidden_size": 64},
    r"Chameleon|Emu3": {"vocabulary_map": {"<image>": IMAGE_TOKEN, "<|extra_200|>": 126}},
    r"ClapAudio": {"spec_size": 32, "num_mel_bins": 16, "window_size": 4, "patch_size": 4, "depths": [2, 1]}
    | {"num_attention_heads": [2, 2], "patch_embeds_hidden_size": 16},
    r"CohereAsrV2AlignmentHead": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    r"CohereCompassText": {"rope_parameters": {"full_attention": _rope(3, 3, 2)["rope_parameters"]}},
    r"Cvt": {"depth": [1, 2, 3]},
    r"Dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    r"DeepseekOcr2Text": {"mlp_layer_types": ["dense", "sparse"]},
    r"(DeepseekOcr2|UnlimitedOcr)SamVision": {"global_attn_indexes": [1], "window_size": 2},
    r"DepthPro": {"patch_size": 32},
    r"Dory": _layers(3, "layer_types")
    | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"n_recurrent_loops": 1},
    r"EfficientLoFTR": {"out_features": [32, 32, 32, 32]},
    r"FalconH1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    r"FunAsrNanoAdaptor": {"intermediate_size": 8},
    r"Gemma(3n|4|4Unified)Text": GEMMA_4 | {"activation_sparsity_pattern": ANEW, "per_layer_config": ANEW},
    r"Gemma3nText": {"intermediate_size": WIDTH},
    r"Gemma4Audio": {"subsampling_conv_channels": [80, 32]},
    r"GPTNeo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    r"GraniteMoeHybrid": {"layer_types": ["linear_attention", "full_attention"]},
    r"HrmText": {"num_layers_per_stack": ANEW},
    r"Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    r"Kolibri1_1": _layers(6, "layer_types", "index_layers", "kv_source_layers")
    | {"index_compression": 2, "index_num_heads": 1},
    r"LayoutLMv3": {"coordinate_size": 6, "shape_size": 4, "input_size": 32},
    r"Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    r"Llama4Vision": {"intermediate_size": 128},
    r"LongcatFlash": {"head_dim": 8, "qk_head_dim": ANEW},
    r"Mamba2": {"num_heads": 4},
    r"MiMoV2Flash": {"num_key_value_heads": 1},
    r"MiniMaxM3VLText": {"layer_types": ["full_attention", "minimax_m3_sparse"]},
    r"MistralLarge4Text": _layers(
        8, "mlp_layer_types", "layer_types", "indexer_types", "no_rope_layers", "kv_source_layers"
    ),
    r"Molmo[23]Adapter": {"vision_feature_layer": [1, 0]},
    r"MoonshineStreaming": {"num_key_value_heads": HEADS},
    r"MuseSparkAudio": {"num_hidden_layers": 4},
    r"Pix2StructText": {"initializer_range": 0.02},
    r"Qwen3OmniMoeTalkerText": {"shared_expert_intermediate_size": WIDTH},
    r"Qwen4ExpText": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4}
    | {"indexer_compress_ratio": 2},
    r"RecurrentGemma": _layers(3, "layer_types"),
    r"Reformer": {"axial_pos_embds_dim": [16, 16]},
    r"Sapiens2": {"num_key_value_heads_per_layer": ANEW},
    r"Step3p7Text": {"sliding_window": 4},
    r"(Donut|MaskFormer)?Swin(v2)?": {"window_size": 2, "depths": [2, 1, 1, 1], "image_size": 64, "patch_size": 4},
    r"T5Gemma2(Text|Decoder)": {"dropout_rate": 0.0},
    r"(Time[sS]eriesTransformer|Informer|Autoformer)": {"num_time_features": 1},
    r"(Long|M|UM)?T5|Pop2Piano|SwitchTransformers|Udop": {"decoder_start_token_id": 0},
    r"Qwen3OmniMoeCode2Wav": {"upsample_rates": [2], "upsampling_ratios": [2]},  # a deeper vocoder is chaotic
    r"FunAsrNanoEncoder": {"num_stacked_frames": 1, "max_position_embeddings": 256},
    r"LwDetrViT": {"image_size": 256, "patch_size": 16, "out_indices": [1, 2]},
    r"LwDetr": {"projector_scale_factors": [1.0]},
    r"Xmod": {"default_language": "en_XX"},
    r"Zamba": _layers(6, "layers_block_type", "attention_hidden_size", "attention_head_dim")
    | {"attn_layer_period": 2, "attn_layer_offset": 1},
    r"Align": {"projection_dim": 64},
    r"Apertus1p5Text": {"vocab_size": 2 * VOCABULARY},
    r"Blt": {"num_hidden_layers": 2},
    r"(Conditional|Deformable|Dab)?Detr|TableTransformer": {"backbone_config": RESNET},
    r"Granite4Vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "vision_config": WIDE_TOWER},
    r"Wav2Vec2Bert": {"feature_projection_input_dim": 160},
    r"Dac": {"encoder_hidden_size": 2},
    r"NeuCodec|Xcodec2": {"encoder_hidden_size": 2, "quantization_dim": 2 * WIDTH},
    r"Dots3NoteText": {"per_layer_config": {}, "sliding_window": 4},
    r"Esm": {"pad_token_id": 1, "mask_token_id": 2},
    r"Gemma3nAudio": {"input_feat_size": 80},
    r"Gemma4Assistant": {"text_config": DRAFTER, "backbone_hidden_size": WIDTH},
    r"Gemma4UnifiedAssistant": {"text_config": DRAFTER | {"model_type": "gemma4_unified_text"}},
    r"HunYuanVLText": _rope(2, 2, 2, 2),
    r"InklingVision": {"patch_size": 4, "num_hidden_layers": 1},
    r"Kimi_K25Vision": {"pos_emb_height": 8, "pos_emb_width": 8},
    r"Mimi(Encoder|Decoder)?": {"vector_quantization_hidden_dimension": WIDTH},
    r"MllamaVision": {"intermediate_layers_indices": [0]},
    r"Molmo[23]Vision": {"num_position_embeddings": 16},
    r"MoshiDepth": {"input_size": WIDTH},
    r"MuseGlimmerAssistant": {"target_layer_ids": [0, 1]},
    r"(Pix2Struct|Kosmos2_5)Vision": {"patch_embed_hidden_size": 192},
    r"Qwen(2_5Omni|3OmniMoe)Thinker": {"vision_start_token_id": 126},
    r"Sam2HieraDet": {"image_size": [128, 128], "blocks_per_stage": [1, 2, 2, 1], "global_attention_blocks": [4]}
    | {"embed_dim_per_stage": [32, 64, 128, 256], "num_attention_heads_per_stage": [2] * 4},
    r"Sam2Vision": {
        "backbone_channel_list": [256, 128, 64, 32],
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
    },
    r"Sam2PromptEncoder": {"image_size": 128, "patch_size": 16},
    r"Sam(HQ)?Vision": {"num_pos_feats": WIDTH // 2, "global_attn_indexes": [1], "window_size": 2},
    r"ShieldGemma2": {"yes_token_index": 5, "no_token_index": 6},
}


@functools.cache
def _size_for(name):
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)


def _smaller(name, value):
    if isinstance(value, PreTrainedConfig):
        return _small_copy(value)
    if isinstance(value, list | tuple):
        return type(value)(_smaller(name, part) for part in value)
    if type(value) is float and re.search("drop|jitter|mask_(time|feature)_prob", name):
        return 0.0
    if name in ("image_token_id", "image_token_index", "video_token_index"):
        return IMAGE_TOKEN
    if type(value) is not int:
        return REQUIRED.get(name) if value is None else value
    if re.search(r"token(_id|_index|_ids)?$|_id$", name):
        return value if value < 4 else 64 + sum(name.encode()) % 60
    if re.fullmatch(LAYERS, name) or name == "depths":
        return min(value, 1 if name == "depths" else 2)
    return min(value, _size_for(name) or value)


def _one_layer_of_each_kind(default, given):
    """The layers to keep, and the fields that have an entry for each layer."""
    count = vars(default).get(default.attribute_map.get("num_hidden_layers", "num_hidden_layers"), 0)
    lists = [name for name, value in given.items() if isinstance(value, list | tuple) and len(value) == count]
    if not lists or "depths" in given or count <= 2 or "decoder_layers" in given:
        return [], []
    kinds = [str([given[name][n] for name in lists if not isinstance(given[name][n], float)]) for n in range(count)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    return kept if len(kept) > 1 else [0, count - 1], lists


def _fields(kind):
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)} - {"is_encoder_decoder"}
    return [field.name for field in dataclasses.fields(kind) if field.name not in common]


def _is_named(kind, pattern):
    return re.fullmatch(pattern, kind.__name__.removesuffix("Config"))


def _changes(kind):
    found = (changes for pattern, changes in CHANGES.items() if _is_named(kind, pattern))
    return {name: copy.deepcopy(value) for changes in found for name, value in changes.items()}


def _small_copy(default, **changes):
    kind = type(default)
    given = {name: vars(default)[name] for name in _fields(kind) if name in vars(default)}
    fields = {name: _smaller(name, value) for name, value in given.items()}
    kept, lists = _one_layer_of_each_kind(default, given)
    if "depths" in given and "_out_indices" in vars(default):  # a backbone keeps its stages
        fields |= {"out_indices": list(default.out_indices), "_out_indices": ANEW, "_out_features": ANEW}
    fields |= {name: type(given[name])(fields[name][n] for n in kept) for name in lists}
    fields |= {kind.attribute_map.get("num_hidden_layers", "num_hidden_layers"): len(kept)} if kept else {}
    return kind(**{name: value for name, value in (fields | _changes(kind) | changes).items() if value is not ANEW})


def small_config(kind, **changes):
    """Some classes reject their own defaults."""
    try:
        return _small_copy(kind(), **changes)
    except StrictDataclassError:
        return kind(**_changes(kind) | changes)
