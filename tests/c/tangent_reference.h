// A scene whose inputs move, and the float64 reference of how its results then do.
#ifndef EXA_TESTS_TANGENT_REFERENCE_H
#define EXA_TESTS_TANGENT_REFERENCE_H

#include "scene.h"

#include <complex.h>

enum { OUT, LSE, DQ, DK, DV, D_BIAS, RESULT_COUNT };

// In float64, shaped like the scene's outputs.
typedef struct {
    exa_tensor real[RESULT_COUNT], imaginary[RESULT_COUNT];
} Results;

// Both passes of plain attention, with each input moved by `step` times its tangent. A row with no key gets an LSE of
// 0.
Results attend_at(const Scene *s, const exa_tangents *tangents, double complex step);
// Their derivatives by the step, in `imaginary`, and their values in `real`.
Results differentiate(const Scene *s, const exa_tangents *tangents);

#endif
