"""Small models for vLLM. All but the trained ones get random weights, large enough for attention to matter."""

import random

import torch
import transformers

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WINDOW, VOCABULARY = 80, 512

SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"vocab_size": VOCABULARY, "max_position_embeddings": 4096, "initializer_range": 0.12}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 64}
LATENT = SMALL | {"num_key_value_heads": 4, "q_lora_rank": 64, "first_k_dense_replace": 2, "initializer_range": 0.06}
CONFIGS = {
    "plain": lambda: transformers.LlamaConfig(**GROUPED),
    "windowed": lambda: transformers.Gemma2Config(
        **GROUPED, sliding_window=WINDOW, attn_logit_softcapping=5.0, query_pre_attn_scalar=64
    ),
    "alibi": lambda: transformers.BloomConfig(
        vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=4, initializer_range=0.12
    ),
    "latent": lambda: transformers.DeepseekV3Config(**LATENT),
}


def make(kind, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TRAINED).save_pretrained(folder)
    return folder


def prompts():
    """Two rounds. The second shares prefixes with the first, and one prompt repeats itself, which invites drafts."""
    draw = random.Random(0)

    def words(count):
        return [draw.randrange(20, VOCABULARY) for _ in range(count)]

    first = [words(5), words(610), words(70), words(12) * 9, words(333)]
    return first, [first[1][:400] + words(190), first[1][:400] + words(3), first[4], words(1)]
