// exattn as an operation in a ggml graph, on the CPU. Copy this file and attention.c into a program.
#ifndef EXA_EXAMPLE_GGML_ATTENTION_H
#define EXA_EXAMPLE_GGML_ATTENTION_H

#include <ggml.h>

// Takes the tensors of ggml_flash_attn_ext, and gives its result. `q` is F32, `k` and `v` are F32, F16, BF16 or Q8_0,
// and `mask` may be NULL. `threads` is the number that will compute the graph. Like ggml, it aborts on bad arguments.
struct ggml_tensor *exattn_ggml_attention(struct ggml_context *ctx, struct ggml_tensor *q, struct ggml_tensor *k,
                                          struct ggml_tensor *v, struct ggml_tensor *mask, float scale, int threads);

#endif
