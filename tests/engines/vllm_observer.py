"""vLLM's worker imports this module, which then logs each step that exattn is given, and each call of it."""

import json
import os

import exattn
from exattn.vllm import _dense_backend, _latent_backend


class Observer:
    """What --worker-extension-cls names."""


def note(**event):
    with open(os.environ["EXATTN_TEST_EVENTS"], "a") as events:
        print(json.dumps(event), file=events)


def watch_steps(builder):
    build = builder.build

    def build_and_note(self, common_prefix_len, common_attn_metadata, fast_build=False):
        step, page = common_attn_metadata, self.kv_cache_spec.block_size
        lengths = step.seq_lens.tolist()
        note(
            page=page,
            window=getattr(self.kv_cache_spec, "sliding_window", None),
            offsets=step.query_start_loc.tolist(),
            lengths=lengths,
            table=[row[: -(-n // page)] for row, n in zip(step.block_table_tensor.tolist(), lengths, strict=True)],
            slots=step.slot_mapping.tolist(),
        )
        return build(self, common_prefix_len, step, fast_build)

    builder.build = build_and_note


def watch_calls(attention):
    def attend_and_note(q, k, v, **options):
        note(call=sorted(options), k=str(k.dtype))
        return attention(q, k, v, **options)

    exattn.attention = attend_and_note


watch_steps(_dense_backend.DenseBuilder)
watch_steps(_latent_backend.LatentBuilder)
watch_calls(exattn.attention)
