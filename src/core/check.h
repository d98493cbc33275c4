// From the public structs to what the back ends receive. Only the *_values functions read a tensor.
#ifndef EXA_CORE_CHECK_H
#define EXA_CORE_CHECK_H

#include "core/backend.h"
#include "core/error.h"
#include "core/operand.h"

// How many operands a call can have, its workspace included.
enum {
    PROBLEM_OPERANDS = 36 + 2 * EXA_MAX_SCORE_LOOKUPS,
    MERGE_OPERANDS = 4 * (EXA_MAX_PARTS + 1),
    MASK_JOB_OPERANDS = 3
};
enum { APPEND_OPERANDS = 10, QUANTIZE_OPERANDS = 3 };

// Copies a struct that starts with its size into this version's: missing fields are zero, and unknown ones must be.
exa_status exa_read_struct(const char *name, const void *from, void *to, size_t size);
exa_status exa_check_struct_size(const char *name, const void *from, size_t size);

// These take structs that exa_read_struct has made, which must outlive `call`. NULL gradients mean the forward pass,
// which reads its results if `call` is `backward` already.
exa_status exa_check_problem(Call *call, const exa_problem *problem, const exa_gradients *gradients, Problem *p);
exa_status exa_check_merge(Call *call, const exa_parts *parts, const exa_part_gradients *gradients, Merge *merge);
exa_status exa_check_mask_job(Call *call, const exa_tensor *mask, const exa_block_mask *blocks, MaskJob *job);
exa_status exa_check_append(Call *call, const exa_cache_update *update, Append *job);
exa_status exa_check_quantize(Call *call, const exa_quantization *quantization, Quantize *job);

// These follow exa_check_problem. `d_tables` may be NULL.
exa_status exa_check_score(Call *call, const exa_score *from, const exa_tensor *d_tables, Score *score);
exa_status exa_check_tangents(Call *call, const exa_problem *problem, const exa_tangents *given, Problem *p,
                              Tangents *tangents);

// Parts of exa_check_problem.
exa_status exa_check_numbers(const exa_problem *problem, Problem *p);
void exa_limit_keys(const exa_tensor *tensor, Problem *p);
exa_status exa_check_block_mask(Call *call, const exa_block_mask *blocks, Problem *p);

// `owner` has passed as `owner_role`, whose axes are (batch or pages, rows, heads, columns). `scales` starts at zero.
exa_status exa_check_scales(Call *call, const char *name, uint8_t traits, const exa_tensor *tensor,
                            const Role *owner_role, const exa_tensor *owner, Scales *scales);

exa_status exa_check_overlaps(const Call *call);

// Refuse bad offsets, lengths, pages, slots, indices and tiles: always on the CPU, and on a GPU if EXATTN_CHECK=1.
exa_status exa_check_problem_values(const Backend *backend, const exa_context *context, const Problem *p);
exa_status exa_check_mask_job_values(const Backend *backend, const exa_context *context, const MaskJob *job);
exa_status exa_check_append_values(const Backend *backend, const exa_context *context, const Append *job);

#endif
