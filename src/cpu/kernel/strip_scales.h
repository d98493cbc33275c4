// The scales of a strip of 8-bit rows, as floats: [head][block of columns][key].
#ifndef EXA_CPU_KERNEL_STRIP_SCALES_H
#define EXA_CPU_KERNEL_STRIP_SCALES_H

#include "core/visible.h"
#include "cpu/kernel/strip.h"

INLINE void copy_scales(const Strip *s, const View *view, int64_t bytes, const char *const *list, char *to) {
    const int64_t across = view->stride[HEAD] * bytes, along = view->stride[COLUMN] * bytes;
    for (int64_t head = 0, heads = s->heads, blocks = s->blocks; head < heads; head++)
        for (int64_t block = 0; block < blocks; block++) {
            UNROLLED for (int32_t key = 0; key < STRIP_KEYS; key++, to += bytes) {
                memcpy(to, list[key] + (head * across + block * along), (size_t)bytes);
            }
        }
}

static int32_t count_strip_scales(const Strip *s) { return s->heads * s->blocks * STRIP_KEYS; }

// `list` has each key's first scale. `to` has room for half as many again.
static void gather_scales(const Strip *s, const View *view, const char *const *list, float *to) {
    const int32_t count = count_strip_scales(s);
    char *narrow = (char *)(to + count);
    if (view->type == EXA_FLOAT32) {
        copy_scales(s, view, 4, list, (char *)to);
    } else if (view->type == EXA_FLOAT8_E8M0) {
        copy_scales(s, view, 1, list, narrow);
        for (int32_t i = 0; i < count; i++) to[i] = power_of_e8m0((uint8_t)narrow[i]);
    } else {
        copy_scales(s, view, 2, list, narrow);
        load_rows((Matrix){narrow, view->type, 0, 2}, 1, count, to, 0);
    }
}

// By NaN. Times a sum of products, an infinity could give -inf and hide a key whose own products make NaN.
static void replace_infinite_scales(const Strip *s, float *scales) {
    for (int32_t i = 0, count = count_strip_scales(s); i < count; i++) scales[i] += scales[i] * 0;
}

// Multiplies the strip's scores or weights by one scale for each head and key.
static void fold_scales(const Strip *s, const float *scales) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    float *tile = s->tile;
    for (int32_t head = 0; head < s->heads; head++, scales += STRIP_KEYS) {
        const float *end = tile + s->row_count;
        for (; end - tile >= 4; tile += 4) {
            UNROLLED for (int64_t key = 0; key < STRIP_KEYS; key++) * (Four *)(tile + key * PANEL_ROWS) *= scales[key];
        }
        for (; tile < end; tile++) {
            UNROLLED for (int64_t key = 0; key < STRIP_KEYS; key++) tile[key * PANEL_ROWS] *= scales[key];
        }
    }
}

#endif
