"""The steps in vllm_steps.json, layers of exattn.vllm to run them on, and what those should give in float64."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import checking
import reference
from exattn.vllm import _latent_step
from exattn.vllm._dense import DenseLayer
from exattn.vllm._latent import LatentLayer, SparseLayer
from exattn.vllm._step import Step
from serving import E4M3, E5M2, INT8, LARGEST, stored_as

RECORDS = json.loads(Path(__file__).with_name("vllm_steps.json").read_text())
TYPE = torch.bfloat16
CODES = {"fp8": E4M3, "fp8_e5m2": E5M2, "fp8_per_token_head": E4M3, "int8_per_token_head": INT8, "fp8_ds_mla": E4M3}
TOKENS, REQUESTS, CAPACITY = 272, 8, 1024  # of the graph's buffers


@dataclass(frozen=True)
class Case:
    record: str
    cache: str = "auto"
    order: str = "LBHNC"  # of memory: layers, pages, heads, rows and columns
    feature: str = ""

    def __str__(self):
        return "-".join(filter(None, vars(self).values()))

    def runs_on(self, device):
        return True


def unroll(runs):
    return [number for first, count in runs for number in range(first, first + count)]


def steps_of(record, device):
    def integers(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    for offsets, lengths, table, slots in record["steps"]:
        table = [(unroll(row) + [0] * CAPACITY)[: CAPACITY // record["page"]] for row in table]
        yield Step(offsets[-1], *map(integers, (offsets, lengths, table)), integers(unroll(slots), torch.int64))


def stands_for(rows, kind, scale):
    """What a cache of this kind holds of new rows, in float64."""
    if kind == "auto":
        return rows.double()
    values = rows.float().cpu()
    scale = values.abs().amax(-1, keepdim=True) / LARGEST[CODES[kind]] if scale is None else scale.cpu().view(-1, 1)
    return (stored_as(values / scale, CODES[kind]).double() * scale).to(rows.device)


class Scene:
    """A layer's inputs, and in `shadow` the rows that each slot should stand for."""

    def __init__(self, case, device):
        self.case, self.device, self.record = case, device, RECORDS[case.record]
        self.steps, self.page = list(steps_of(self.record, device)), self.record["page"]
        self.pages = max(int(step.block_table.max()) for step in self.steps) + 1

    def normal(self, *shape):
        return torch.randn(shape, device=self.device).to(TYPE)

    def new_cache(self, heads, columns):
        """The second layer's view of a cache full of NaN."""
        sizes = dict(zip("LBHNC", (2, self.pages, heads, self.page, columns), strict=True))
        shape = [sizes[axis] for axis in self.case.order]
        if self.case.cache == "auto":
            memory = torch.full(shape, torch.nan, dtype=TYPE, device=self.device)
        else:
            memory = torch.full(shape, 0xFF, dtype=torch.uint8, device=self.device)
        return memory.permute(*map(self.case.order.index, "LBHNC"))[1]

    def keys_of(self, step):
        """All requests' rows, end to end, and the options that say whose they are."""
        pools = self.shadow.unflatten(0, (-1, self.page))
        rows = [pools[pages].flatten(0, 1)[:n] for pages, n in zip(step.block_table, step.seq_lens, strict=True)]
        bounds = F.pad(step.seq_lens.cumsum(0), (1, 0))
        return torch.cat(rows), {"cu_seqlens": step.query_start_loc, "cu_seqlens_k": bounds}


def positions_of(step):
    counts, lengths = step.query_start_loc.diff().tolist(), step.seq_lens.tolist()
    positions = [p for count, length in zip(counts, lengths, strict=True) for p in range(length - count, length)]
    return torch.tensor(positions, device=step.seq_lens.device)


class Dense(Scene):
    IMAGES = ((2, 4), (20, 60), (290, 390))  # the first and last position; the last is longer than the window

    def __init__(self, case, device):
        super().__init__(case, device)
        self.heads, self.size = (8, 128) if device == "cuda" else (4, 32)
        self.shadow = torch.zeros(self.pages * self.page, 2, 2 * self.size, dtype=torch.float64, device=device)
        scales = torch.tensor([[2**-5, 2**-2], [2**-3, 2**-6]] if case.feature == "head_scales" else [2**-5, 2**-3])
        self.owner = SimpleNamespace(_k_scale=scales[0].to(device), _v_scale=scales[1].to(device))
        self.owner.mm_prefix_clamp_sliding_window = case.feature == "clamped_images"
        self.options = {"scale": 0.2}
        if case.feature == "scores":
            slopes = torch.linspace(0.002, 0.1, self.heads, device=device)
            self.options |= {"softcap": 4.0, "alibi": slopes, "sinks": 2 + self.normal(self.heads)}
        for number, step in enumerate(self.steps):
            if case.feature == "some_causal":
                step.causal = (torch.arange(len(step.seq_lens), device=device) + number).remainder(2).int()
            elif case.feature in ("not_causal", "encoder"):
                step.causal = False
            elif case.feature.endswith("images"):
                ranges = [[(a, b) for a, b in self.IMAGES if a <= p <= b] for p in positions_of(step).tolist()]
                ranges = [found[0] if found else (-1, -1) for found in ranges]
                step.mm_prefix_query_range_tensor = torch.tensor(ranges, dtype=torch.int32, device=device)

    def inputs(self, step):
        return [self.normal(step.num_actual_tokens, self.heads + 4, self.size)]  # q, k and v, as one projection

    def engine(self):
        extra = 16 if "per_token" in self.case.cache else 0
        cache, options = self.new_cache(2, 2 * self.size + extra), self.options
        layer = DenseLayer(
            self.size,
            options["scale"],
            alibi_slopes=options.get("alibi"),
            sliding_window=self.record["window"],
            kv_cache_dtype=self.case.cache,
            logits_soft_cap=options.get("softcap"),
            sinks=options.get("sinks"),
            is_encoder=self.case.feature == "encoder",
            batch_invariant=self.case.feature == "invariant",
        )

        def run(step, qkv):
            q, k, v = qkv.split([self.heads, 2, 2], 1)
            layer.do_kv_cache_update(self.owner, k, v, cache, step.slot_mapping)
            return layer.forward(self.owner, q, k, v, cache, step, q.new_full(q.shape, torch.nan))

        return run

    def mask(self, step):
        if self.case.feature == "encoder":
            step = replace(step, seq_lens=step.query_start_loc.diff())
        keys = torch.arange(CAPACITY, device=self.device)
        behind, window = positions_of(step)[:, None] - keys, self.record["window"] or CAPACITY
        causal = torch.as_tensor(step.causal, device=self.device).expand(len(step.seq_lens))
        causal = causal.repeat_interleave(step.query_start_loc.diff())[:, None]
        mask = ((behind >= 0) | (causal == 0)) & (behind.abs() < window)
        if (images := step.mm_prefix_query_range_tensor) is not None:
            near = behind < (window if self.case.feature == "clamped_images" else CAPACITY)
            mask |= (keys >= images[:, :1]) & (keys <= images[:, 1:]) & near
        return mask

    def expectation(self, step, qkv):
        (q, k, v), kind = qkv.split([self.heads, 2, 2], 1), self.case.cache
        scales = (None, None) if "per_token" in kind else (self.owner._k_scale, self.owner._v_scale)
        self.shadow[step.slot_mapping] = torch.cat(list(map(stands_for, (k, v), [kind] * 2, scales)), -1)
        rows, bounds = self.keys_of(step)
        if self.case.feature == "encoder":
            rows, bounds = torch.cat([k, v], -1), {"cu_seqlens": step.query_start_loc}
        options = self.options | bounds | {"mask": self.mask(step)}

        def attend(dtype):
            sinks = {"sinks": options["sinks"].to(dtype)} if "sinks" in options else {}
            return reference.attention(q.to(dtype), *rows.to(dtype).chunk(2, -1), **options | sinks)[0]

        return attend


class Latent(Scene):
    """Stands in for vLLM's layer too, which absorbs the queries of short requests and expands the keys of others."""

    def __init__(self, case, device):
        super().__init__(case, device)
        self.heads, self.chosen = (16, 192) if device == "cuda" else (2, 48)
        self.shadow = torch.zeros(self.pages * self.page, 1, 576, dtype=torch.float64, device=device)
        self.owner = SimpleNamespace(_k_scale=torch.tensor(2**-5, device=device))
        self.weight = self.normal(self.heads, 256, 512) / 16
        self.is_sparse = case.feature == "sparse"

    def inputs(self, step):
        tokens = step.num_actual_tokens
        future = torch.arange(CAPACITY, device=self.device) > positions_of(step)[:, None]
        best = torch.rand(future.shape, device=self.device).masked_fill(future, -1).topk(self.chosen)
        indices = best.indices.where(best.values >= 0, -1).int()
        return [self.normal(tokens, self.heads, 192), self.normal(tokens, 1, 576), indices]

    def plan(self, step):
        if self.is_sparse or step.num_actual_tokens == TOKENS:
            return _latent_step.absorbed(step)
        most_keys = 150 if self.case.feature == "pieces" else 4096
        host = step.query_start_loc.tolist(), step.seq_lens.tolist()
        return _latent_step.split(step, *host, _latent_step.MOST_ABSORBED_QUERIES, self.page, most_keys)

    def engine(self):
        kind, scale = self.case.cache, self.owner._k_scale
        cache = self.new_cache(1, 656 if kind == "fp8_ds_mla" else 576).squeeze(1)
        make = SparseLayer if self.is_sparse else LatentLayer
        layer = make(0.07, 512, lambda rows: [rows @ self.weight.flatten(0, 1).T], kv_cache_dtype=kind)

        def run(step, q, rows, indices):
            latent, rotary, plan = rows[:, 0, :512], rows[..., 512:], self.plan(step)
            layer.topk_indices_buffer, short = indices, plan.num_decode_tokens
            layer.do_kv_cache_update(latent, rotary, cache, step.slot_mapping, kind, scale)
            out = q.new_full((len(q), self.heads, 128), torch.nan)
            if plan.num_prefills:
                layer.forward_mha(q[short:], latent[short:], rotary[short:], cache, plan, scale, out[short:].flatten(1))
            if short:
                absorbed = torch.einsum("thd,hdr->thr", q[:short, :, :128], self.weight[:, :128])
                mixed, _ = layer.forward_mqa((absorbed, q[:short, :, 128:]), cache, plan, self.owner)
                out[:short] = torch.einsum("thr,hdr->thd", mixed, self.weight[:, 128:])
            return out

        return run

    def expectation(self, step, q, rows, indices):
        if self.case.cache == "fp8_ds_mla":
            latent = stands_for(rows[..., :512].unflatten(-1, (4, 128)), "fp8_ds_mla", None).flatten(-2)
            self.shadow[step.slot_mapping] = torch.cat([latent, rows[..., 512:]], -1)
        else:
            self.shadow[step.slot_mapping] = stands_for(rows, self.case.cache, self.owner._k_scale)
        rows, options = self.keys_of(step)
        options |= {"key_indices": indices[:, None]} if self.is_sparse else {"causal": True}
        options |= {"window": (self.record["window"] - 1, 0)} if self.record["window"] else {}

        def attend(dtype):
            expanded = reference.product(rows[:, 0, :512].to(dtype), self.weight.flatten(0, 1).T.to(dtype))
            k, v = expanded.unflatten(1, (self.heads, 256)).chunk(2, -1)
            k = torch.cat([k, rows[..., 512:].to(dtype).expand(-1, self.heads, -1)], -1)
            return reference.attention(q.to(dtype), k, v, scale=0.07, **options)[0]

        return attend


def replay(scene, **engines):
    for number, step in enumerate(scene.steps):
        inputs = scene.inputs(step)
        attend = scene.expectation(step, *inputs)
        exact = attend(torch.float64)
        expected = {"out": checking.Expected(exact, checking.largest_error(attend(TYPE), exact), 0.0, torch.float32)}
        for name, run in engines.items():
            checking.compare({"out": run(step, *inputs)}, expected, f"step {number}, {name}\n")
