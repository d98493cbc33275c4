"""Small models with random weights, and requests that make SGLang cut prompts into chunks and reuse prefixes."""

import torch
import transformers

VOCABULARY = 256
# Weights this large make attention sharp, so that a wrong key shows in the log-probabilities.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
WINDOWED = GROUPED | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 48, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
NO_EXPERTS = {"first_k_dense_replace": 2, "moe_layer_freq": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}  # SGLang's only kind on the CPU
STRETCH = {"factor": 2.0, "original_max_position_embeddings": 128}
# Some fields only repeat a default, which SGLang reads and Transformers no longer writes.
CONFIGS = {
    "llama": GROUPED,
    "gemma2": WINDOWED
    | {"attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 48, "hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "exaone4": WINDOWED | {"sliding_window_pattern": "LG", "head_dim": 16, "rope_theta": 1e6},
    "gemma4_text": WINDOWED | {"hidden_size_per_layer_input": 0},
    "deepseek_v3": LATENT | NO_EXPERTS | {"num_key_value_heads": 4, "rope_parameters": YARN | STRETCH},
    "bert": {"position_embedding_type": "absolute"},
}


def save(kind, folder):
    """Returns the same model in float64, with Transformers' plain attention."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | CONFIGS[kind])
    maker = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    model = maker.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):  # SGLang keeps them in bfloat16
            parameter.data = (2 + torch.randn(parameter.shape)).bfloat16().float()
    model.save_pretrained(folder)
    return model.double().eval()


def rounds_of_prompts():
    """The second round starts with parts of the first."""
    draws = torch.Generator().manual_seed(0)
    a, b, c, d = (torch.randint(3, VOCABULARY, (count,), generator=draws).tolist() for count in (70, 1, 23, 9))
    return [[a, b, c], [a[:50] + d, c + d, d]]
