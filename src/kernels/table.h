// The kernels that the library carries. The build makes the table from variants.cmake.
#ifndef EXA_KERNELS_TABLE_H
#define EXA_KERNELS_TABLE_H

#include "kernels/params.h"

typedef struct {
    const char *name;
    const unsigned char *image; // a fatbin, or NULL in a build without nvcc
    Pass pass;
    int32_t type, head_size, tile_queries, tile_keys, threads;
    int32_t residents; // CTAs on an SM
    Kind kind;
    Loader loader;
    int32_t narrower_values; // their size, or 0 if that is the head size
    bool portable;
    int32_t shared_bytes; // of a portable variant's tiles
} Variant;

static inline int32_t value_size_of(const Variant *variant) {
    return variant->narrower_values ? variant->narrower_values : variant->head_size;
}

// Of the float32 sums of dQ, which are kept in whole boxes.
static inline int32_t columns_of_sums(const Variant *variant) { return (variant->head_size + 63) / 64 * 64; }

enum { MOST_VARIANTS = 256 };

extern const Variant exa_variants[];
extern const int32_t exa_variant_count;
// All of support/, in one fatbin for Hopper and one for any chip.
extern const unsigned char exa_support_image[], exa_portable_support_image[];

#endif
