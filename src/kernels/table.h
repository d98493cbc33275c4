// The kernels that the library carries. The build makes the table from variants.cmake.
#ifndef EXA_KERNELS_TABLE_H
#define EXA_KERNELS_TABLE_H

#include "kernels/params.h"

// Kernels that are built for the same chips, and launched alike.
typedef struct {
    const unsigned char *support_image; // all of support/ and scheduler/, or NULL if the build left the family out
    bool takes_maps;                    // its kernels' argument is Arguments, and not Params alone
    bool is_persistent;                 // its CTAs stay and claim tiles, where others take one each
    bool overlaps;                      // programmatic dependent launch
} Family;

enum { HOPPER_FAMILY, PORTABLE_FAMILY, FAMILIES };

typedef struct {
    const char *name;
    const unsigned char *image; // a fatbin, or NULL if the build left the family out
    int32_t family;
    Pass pass;
    int32_t type, head_size, tile_queries, tile_keys, threads;
    int32_t residents; // CTAs on an SM
    Kind kind;
    Addressing addressing;
    Conversion conversion;
    int32_t narrower_values; // their size, or 0 if that is the head size
    int32_t shared_bytes;    // that a launch asks for
} Variant;

static inline int32_t value_size_of(const Variant *variant) {
    return variant->narrower_values ? variant->narrower_values : variant->head_size;
}

// Of the float32 sums of dQ, which are kept in whole boxes.
static inline int32_t columns_of_sums(const Variant *variant) { return (variant->head_size + 63) / 64 * 64; }

enum { MOST_VARIANTS = 384 };

extern const char exa_built_chips[]; // those that have machine code, as nvcc names them
extern const Family exa_families[FAMILIES];
extern const Variant exa_variants[];
extern const int32_t exa_variant_count;

static inline const Family *family_of(const Variant *variant) { return &exa_families[variant->family]; }

static inline bool is_thin(const Variant *variant) {
    return variant->pass == DECODE_THIN_PASS || variant->pass == DECODE_LATENT_THIN_PASS;
}

static inline bool takes_maps(const Variant *variant) { return family_of(variant)->takes_maps && !is_thin(variant); }

#endif
