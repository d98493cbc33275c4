#include "cuda/choice.h"

#include "cuda/sweep.h"

static Kind kind_of(const Params *params) {
    const Problem *p = &params->problem;
    bool caps = p->softcap != 0, drops = p->dropout_threshold;
    bool has_extras = caps || drops || present(&p->alibi) || present(&p->bias) || params->scoring.textbook;
    if (p->tangents) return is_jvp(p) ? JVP_KIND : HVP_KIND;
    if (p->score) return params->function.is_simple && !has_extras ? FORMED_KIND : SCORED_KIND;
    if (params->scoring.bias_in_boxes && !has_unaligned_rows(params)) return BIASED_KIND;
    if (params->scoring.textbook || has_unaligned_rows(params)) return GENERAL_KIND;
    if (present(&p->alibi) || present(&p->bias) || params->scoring.to_unit != 1 || (caps && drops)) return GENERAL_KIND;
    if (caps || drops) return caps ? CAPPED_KIND : DROPPED_KIND;
    if (is_indexed(p)) return present(&p->tile_mask.tiles) ? GENERAL_KIND : PLAIN_KIND; // loaders heed key ranges
    return has_row_lists(p) ? MASKED_KIND : PLAIN_KIND;
}

// Whether each tile of keys has one scale. A packed sequence's tiles may start anywhere.
static bool follows_tiles(const Problem *p, const Scales *scales) {
    const int64_t *stride = scales->view.stride;
    if (present(&p->page_table)) return !stride[BATCH] && !stride[ROW];
    return !stride[ROW] || (!p->packed && 1 << scales->shift >= EXA_MASK_TILE);
}

static bool can_convert(const Variant *variant, const Params *params) {
    const Problem *p = &params->problem;
    if (variant->conversion >= FP8_SCORES)
        return p->q.type == EXA_FLOAT8_E4M3 && p->k.type == EXA_FLOAT8_E4M3 &&
               p->v.type == (variant->conversion == FP8_SCORES ? variant->type : EXA_FLOAT8_E4M3) &&
               follows_tiles(p, &p->k_scale) && follows_tiles(p, &p->v_scale);
    if (variant->type != p->type) return false;
    if (variant->conversion == ANY_CONVERSION) return true;
    if (variant->conversion == NO_CONVERSION)
        return p->q.type == p->type && p->k.type == p->type && p->v.type == p->type;
    return (p->q.type == p->type || p->q.type == EXA_FLOAT8_E4M3) && is_eight_bit(p->k.type) &&
           is_eight_bit(p->v.type) && p->head_size % 16 == 0;
}

static bool can_address(const Variant *variant, const Problem *p) {
    if (variant->addressing >= BY_GATHER || !present(&p->page_table)) return true;
    return variant->addressing == BY_TMA && variant->head_size % 64 == 0 && p->pages > 0 &&
           rows_in_page_box(p, variant->tile_keys);
}

// Each of its warps has a quarter of the values' columns, and one scale for them.
static bool suits_thin_latent(const Problem *p) {
    const View *scales = &p->k_scale.view;
    bool has_tail = present(&p->k_tail), fit_warps = has_tail && 1 << p->k_scale.column_shift >= WIDEST_VALUES / 4;
    if (present(scales) && (scales->type != EXA_FLOAT32 || (scales->stride[COLUMN] && !fit_warps))) return false;
    return p->head_size == MLA_KEYS && (!has_tail || p->k_columns == WIDEST_VALUES);
}

static bool can_load(const Variant *variant, const Params *params) {
    const Problem *p = &params->problem;
    if (is_indexed(p) != (variant->addressing == BY_INDEX)) return false;
    if (variant->pass == DECODE_LATENT_THIN_PASS)
        return suits_thin_latent(p) && !has_unaligned_rows(params) && can_convert(variant, params);
    if (variant->pass == DECODE_LATENT_PASS)
        return variant->type == p->type && !has_unaligned_rows(params) &&
               (!is_eight_bit(p->k.type) || present(&p->k_tail) || p->head_size % 16 == 0);
    if (has_blockwise_rows(p) && variant->family != PORTABLE_FAMILY) return false;
    if (has_unaligned_rows(params) || has_blockwise_rows(p))
        return variant->conversion == ANY_CONVERSION && can_convert(variant, params);
    return can_address(variant, p) && can_convert(variant, params);
}

static bool serves(const Variant *variant, Kind needed) {
    Kind offered = variant->kind;
    if (offered == needed || variant->pass == RECOUNT_PASS) return true;
    if (offered == SCORED_KIND) return needed < SCORED_KIND;
    if (offered == GENERAL_KIND) return needed < GENERAL_KIND && needed != FORMED_KIND;
    return offered == MASKED_KIND && needed == PLAIN_KIND;
}

// In arbitrary units. A taller tile of queries does more in a step's time.
static float estimate_time(const Params *params, const Variant *variant, const Gpu *gpu) {
    return exa_estimate_steps(params, variant, gpu) * sqrtf((float)variant->tile_queries);
}

// Whether shared memory holds as many CTAs as registers do. Each has up to 1 KB of static memory, and the driver takes
// 1 KB more, which the GPU's limit counts once.
static bool fills_sm(const Variant *variant, const Gpu *gpu) {
    return variant->residents * (variant->shared_bytes + 2048) <= gpu->shared_bytes + 1024;
}

static bool is_better(const Params *params, const Variant *a, const Variant *b, const Gpu *gpu) {
    if (a->head_size != b->head_size) return a->head_size < b->head_size;
    if (a->addressing != b->addressing) return a->addressing < b->addressing;
    if (a->kind != b->kind) return a->kind < b->kind;
    if (fills_sm(a, gpu) != fills_sm(b, gpu)) return fills_sm(a, gpu);
    if (a->shared_bytes != b->shared_bytes) return a->shared_bytes > b->shared_bytes;
    return estimate_time(params, a, gpu) < estimate_time(params, b, gpu);
}

int32_t exa_choose_family(const Problem *p, const Gpu *gpu) {
    bool mla = !p->backward && values_lie_in_keys(p) && p->head_size <= MLA_KEYS && p->value_size <= WIDEST_VALUES;
    int32_t largest = p->tangents ? LARGEST_TANGENT_HEAD : LARGEST_HEAD;
    bool is_tuned = p->type != EXA_FLOAT32 && (mla || max32(p->head_size, p->value_size) <= largest);
    return is_tuned ? gpu->family : PORTABLE_FAMILY;
}

const Variant *exa_choose_variant(const Params *params, Pass pass, int32_t family, const Gpu *gpu) {
    const Problem *p = &params->problem;
    Kind kind = kind_of(params);
    const Variant *best = NULL;
    for (const Variant *v = exa_variants; v < exa_variants + exa_variant_count; v++) {
        if (v->pass != pass || v->family != family || v->shared_bytes > gpu->shared_bytes) continue;
        if (v->head_size < p->head_size || value_size_of(v) < p->value_size) continue;
        if (!serves(v, kind) || !can_load(v, params)) continue;
        if (!best || is_better(params, v, best, gpu)) best = v;
    }
    return best;
}
