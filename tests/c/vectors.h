// Dense rows of the includer's `Number`, which is real in one reference and complex in the other.
#ifndef EXA_TESTS_VECTORS_H
#define EXA_TESTS_VECTORS_H

#include <stdint.h>

static inline Number dot(const Number *a, const Number *b, int64_t count) {
    Number sum = 0;
    for (int64_t c = 0; c < count; c++) sum += a[c] * b[c];
    return sum;
}

static inline void add_scaled(Number *to, Number factor, const Number *from, int64_t count) {
    for (int64_t c = 0; c < count; c++) to[c] += factor * from[c];
}

#endif
