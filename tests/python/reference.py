"""Attention with the whole score matrix in memory.

In float64 it is the meaning of every option. In the inputs' own type it is plain attention, the yardstick of error.
"""

import itertools

import torch

import dropout_model

INF = float("inf")


def product(a, b):
    """Sums in float32 and rounds once, as 16-bit matrix hardware does. Many CPUs would crawl in 16 bits."""
    return a @ b if a.element_size() > 2 else (a.float() @ b.float()).to(a.dtype)


def attention(q, k, v, *, cu_seqlens=None, **options):
    """(out, lse) in the type of q, k and v.

    `probe` is zero and has k's shape. Its gradient is k's, but with |q| and |scale|, so that no terms cancel.
    With `largest`, each row's largest score takes the place of its LSE.
    """
    return _batched(q, k, v, **options) if cu_seqlens is None else _packed(q, k, v, cu_seqlens, **options)


def times_named(key_indices, key_block, keys):
    """How often each row names each key: (batch or 1, key heads or 1, queries, keys)."""
    blocks, indices = -(-keys // key_block), key_indices.transpose(1, 2).long()
    indices = indices.where((indices >= 0) & (indices < blocks), blocks)
    counts = indices.new_zeros(*indices.shape[:3], blocks + 1).scatter_add_(-1, indices, torch.ones_like(indices))
    return counts[..., torch.arange(keys, device=indices.device) // key_block]


def _batched(
    q,
    k,
    v,
    *,
    causal=False,
    window=(None, None),
    offset=None,
    scale=None,
    softcap=None,
    alibi=None,
    sinks=None,
    bias=None,
    mask=None,
    key_range=None,
    key_indices=None,
    key_block=1,
    q_lengths=None,
    kv_lengths=None,
    dropout=0.0,
    seed=None,
    score=None,
    probe=None,
    largest=False,
    first_sequence=0,
):
    (batch, queries, heads, size), keys, dtype, device = q.shape, k.shape[1], q.dtype, q.device

    def per_sequence(x):
        return x.long().view(len(x), 1, 1, 1) if torch.is_tensor(x) else torch.full((1, 1, 1, 1), x, device=device)

    q_end = per_sequence(queries if q_lengths is None else q_lengths)
    kv_end = per_sequence(keys if kv_lengths is None else kv_lengths)
    i, j = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    behind = i + (kv_end - q_end if offset is None else per_sequence(offset)) - j
    visible = (i < q_end) & (j < kv_end) & (True if mask is None else mask)
    for keeps, bound in zip((torch.ge, torch.lt), key_range or (None, None), strict=True):
        if bound is not None:
            visible = visible & keeps(j, bound.expand(batch, queries)[:, None, :, None])
    left, right = window[0], 0 if causal else window[1]
    if left not in (None, -1):
        visible = visible & (behind <= left)
    if right not in (None, -1):
        visible = visible & (-behind <= right)

    def for_each_head(t):
        return t.transpose(1, 2).repeat_interleave(heads // t.shape[2], 1).where(j[:, None] < kv_end, 0)

    def times(rows, t, turn=lambda t: t):
        if t.requires_grad:
            return product(rows, turn(for_each_head(t)))
        # The same numbers without a copy of a long cache for each head.
        grouped = rows.unflatten(1, (t.shape[2], -1)).flatten(2, 3)
        result = product(grouped, turn(t.transpose(1, 2).where(j[:, None] < kv_end, 0)))
        return result.reshape(batch, heads, queries, result.shape[-1])

    q, scale = q.transpose(1, 2).where(i < q_end, 0), size**-0.5 if scale is None else scale
    scores = times(q, k, lambda t: t.mT) * scale
    if probe is not None:
        scores = scores + (q.detach().abs() * abs(scale)) @ for_each_head(probe).mT
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi is not None:
        scores = scores - (alibi.to(torch.promote_types(dtype, torch.float32))[..., None, None] * behind.abs()).to(
            dtype
        )
    if bias is not None:
        scores = scores + bias
    if score is not None:
        sequence = first_sequence + torch.arange(batch, device=device).view(-1, 1, 1, 1)
        scores = score(scores, sequence, torch.arange(heads, device=device).view(-1, 1, 1), i, j).to(dtype)
    unweighted = scores
    if key_indices is not None:
        named = times_named(key_indices, key_block, keys).repeat_interleave(heads // key_indices.shape[2], 1)
        scores, visible = scores + named.clamp(min=1).double().log().to(scores.dtype), visible & (named > 0)
    sink = scores.new_full((heads,), -INF) if sinks is None else sinks
    sink = sink.view(heads, 1, 1).where(i < q_end, -INF).expand(batch, heads, queries, 1)
    scores = torch.cat([scores.where(visible, -INF), sink], -1)
    empty = (scores == -INF).all(-1, keepdim=True)
    scores = scores.where(~empty, 0)
    weights = scores.softmax(-1).where(~empty, 0)[..., :-1]
    if dropout:
        sequences = range(first_sequence, first_sequence + batch)
        weights = weights.where(dropout_model.kept(dropout, seed, sequences, range(heads), i, j), 0)
        weights = weights / (1 - dropout_model.rate(dropout))
    out = times(weights, v).transpose(1, 2)
    if largest:
        return out, torch.nn.functional.pad(unweighted.where(visible, -INF), (0, 1), value=-INF).amax(-1)
    return out, scores.logsumexp(-1).where(~empty[..., 0], -INF)


def _cut(tensor, *parts):
    """Cuts the last axes, except those that broadcast."""
    if tensor is None:
        return None
    tensor = tensor[(None,) * max(len(parts) - tensor.ndim, 0)]
    lengths = tensor.shape[-len(parts) :]
    return tensor[(..., *(part if length != 1 else slice(None) for part, length in zip(parts, lengths, strict=True)))]


def _packed(q, k, v, cu_seqlens, *, cu_seqlens_k=None, q_lengths=None, kv_lengths=None, **options):
    def rows_in_use(bounds, lengths):
        spans = list(itertools.pairwise(bounds.tolist()))
        lengths = [end - start for start, end in spans] if lengths is None else lengths.tolist()
        return [slice(start, start + length) for (start, _), length in zip(spans, lengths, strict=True)]

    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_full((q.shape[1], len(q)), -INF)
    key_rows = rows_in_use(cu_seqlens if cu_seqlens_k is None else cu_seqlens_k, kv_lengths)
    for n, (rows, keys) in enumerate(zip(rows_in_use(cu_seqlens, q_lengths), key_rows, strict=True)):
        own = {name: _cut(options.get(name), rows, slice(keys.stop - keys.start)) for name in ("mask", "bias")}
        own["key_range"] = [_cut(bound, rows) for bound in options.get("key_range") or (None, None)]
        if torch.is_tensor(options.get("offset")):
            own["offset"] = options["offset"][n : n + 1]
        if "alibi" in options:
            own["alibi"] = _cut(options["alibi"], slice(n, n + 1), slice(None))
        if "key_indices" in options:
            own["key_indices"] = options["key_indices"][None, rows]
        if "probe" in options:
            own["probe"] = options["probe"][None, keys]
        part, part_lse = _batched(q[None, rows], k[None, keys], v[None, keys], first_sequence=n, **options | own)
        out[rows], lse[:, rows] = part[0], part_lse[0]
    return out, lse
