"""A second plugin. It logs each step that exattn is given, and how far each layer's result lies from float64."""

import json
import os

import torch


def note(**event):
    with open(os.environ["EXATTN_TEST_EVENTS"], "a") as events:
        print(json.dumps(event), file=events)


def slots_of(backend, batch):
    table = backend.req_to_token_pool.req_to_token
    return [table[row, :length].long() for row, length in zip(batch.req_pool_indices, batch.seq_lens, strict=True)]


def note_step(backend, batch):
    tokens, has_windowed = slots_of(backend, batch), backend.kv_layers.routes_to("swa")
    note(
        rows=batch.req_pool_indices.tolist(),
        new=None if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist(),
        slots=batch.out_cache_loc.tolist(),
        tokens=[slots.tolist() for slots in tokens],
        windowed=[backend.runner_ids.ids_in("swa", slots).tolist() for slots in tokens] if has_windowed else None,
    )


def rows_at(buffer, slots):
    return (buffer.transpose(1, 2).flatten(0, 1) if buffer.ndim == 4 else buffer).double()[slots]


def exact_output(layer, q, k, v, sinks):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * layer.scaling
    if layer.logit_cap:
        scores = layer.logit_cap * torch.tanh(scores / layer.logit_cap)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) & (layer.attn_type.value == "decoder")
    if layer.sliding_window_size >= 0:
        hidden |= behind.abs() > layer.sliding_window_size
    sink = torch.full((q.shape[1],), -torch.inf) if sinks is None else sinks
    scores = torch.cat([scores.masked_fill(hidden, -torch.inf), sink.double().view(-1, 1, 1).expand(-1, len(q), 1)], -1)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1)[..., :-1], v)


def note_layer(backend, out, q, k, v, layer, batch, sinks):
    """Reads the cache token by token, as SGLang's plainest back end does. The new rows are taken from the call."""
    stored = backend.kv_layers.read(layer.layer_id)
    dtype, is_expanded = stored.key().dtype, stored.key().shape[-1] != layer.qk_head_dim
    counts = [1] * len(q) if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
    q, parts = q.double().reshape(len(q), layer.tp_q_head_num, -1), []
    first = 0
    for slots, count in zip(slots_of(backend, batch), counts, strict=True):
        if backend.kv_layers.plays(layer.layer_id, "swa"):
            slots = backend.runner_ids.ids_in("swa", slots)
        own, first = slice(first, first + count), first + count
        if is_expanded:
            whole = k[own].double(), v[own].double()
        else:
            whole = [rows_at(buffer, slots) for buffer in stored.kv()]
            whole[0][-count:], whole[1][-count:] = k[own], v[own]
        parts.append(exact_output(layer, q[own], *whole, sinks))
    exact = torch.cat(parts).flatten(1)
    note(
        error=((out - exact).abs().max() / exact.abs().max()).item(),
        cache=str(dtype),
        axes=stored.key().ndim,
        expanded=is_expanded,
    )


def register():
    import exattn
    from exattn.sglang._backend import Backend

    begin, forward, attention = Backend.init_forward_metadata, Backend.forward, exattn.attention

    def begin_and_note(self, batch):
        note_step(self, batch)
        if os.environ.get("EXATTN_TEST_AS_IN_GRAPH") and batch.forward_mode.is_decode():
            self.init_forward_metadata_out_graph(batch)
            return self.init_forward_metadata_in_graph(batch)
        return begin(self, batch)

    def forward_and_note(self, q, k, v, layer, batch, *more, **options):
        out = forward(self, q, k, v, layer, batch, *more, **options)
        note_layer(self, out, q, k, v, layer, batch, options.get("sinks"))
        return out

    def attend_and_note(q, k, v, **options):
        note(call=[name for name, value in options.items() if value is not None and value is not False])
        return attention(q, k, v, **options)

    Backend.init_forward_metadata, Backend.forward, exattn.attention = begin_and_note, forward_and_note, attend_and_note
