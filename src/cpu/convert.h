// Writing rows in another type. They pass through the stack in pieces.
#ifndef EXA_CPU_CONVERT_H
#define EXA_CPU_CONVERT_H

#include "core/encoding.h"
#include "cpu/job.h"

enum { CONVERTED_PIECE = MOST_MIXED_COLUMNS };

// Writes one piece of a row. An 8-bit type takes it divided by `scale`, rounded to nearest even, and saturated.
void exa_convert_piece(const Kernels *kernels, Matrix to, int32_t count, const float *from, float scale);
float exa_peak_of_piece(float peak, int32_t count, const float *from);

exa_status exa_cpu_append(const Append *job, const exa_context *context);
exa_status exa_cpu_quantize(const Quantize *job, const exa_context *context);

#endif
