// A sum of floats in fixed point, wide enough for all of them. No term is rounded, so their order does not matter, and
// threads may add to one sum at any time and still give the same bits.
#ifndef EXA_CORE_EXACT_SUM_H
#define EXA_CORE_EXACT_SUM_H

#include "core/view.h"

// Digits carry only at the end, and have room for 2^39 terms. The lowest counts in units of 2^-150.
enum { DIGIT_BITS = 24, DIGITS = 12 };

// Neighbouring sums lie side by side, so that a warp's additions to them share cache lines.
enum { SUMS_TOGETHER = 16 };
typedef struct {
    unsigned long long digits[DIGITS][SUMS_TOGETHER]; // in two's complement
    unsigned long long infinities[SUMS_TOGETHER];     // 1 for a term of +inf, 2 for -inf, and both for a NaN
} ExactSums;

SHARED int64_t groups_of_sums(int64_t count) { return ceil_div(count, SUMS_TOGETHER); }

#ifdef __CUDACC__
#define ADD_ATOMICALLY(to, x) atomicAdd(to, x)
#define SET_ATOMICALLY(to, x) atomicOr(to, x)
#else
#define ADD_ATOMICALLY(to, x) __atomic_fetch_add(to, x, __ATOMIC_RELAXED)
#define SET_ATOMICALLY(to, x) __atomic_fetch_or(to, x, __ATOMIC_RELAXED)
#endif

SHARED void add_exactly(ExactSums *all, uint64_t n, float x) {
    ExactSums *group = &all[n / SUMS_TOGETHER];
    n %= SUMS_TOGETHER;
    uint32_t exponent = bits_of(x) >> 23 & 0xFF, fraction = bits_of(x) & 0x7FFFFF, place = exponent ? exponent : 1;
    if (exponent == 0xFF) {
        SET_ATOMICALLY(&group->infinities[n], (x < 0 ? 0 : 1ULL) | (x > 0 ? 0 : 2ULL));
        return;
    }
    unsigned long long size = (unsigned long long)(fraction | (exponent ? 1U << 23 : 0)) << place % DIGIT_BITS;
    unsigned long long low = size % (1U << DIGIT_BITS), high = size >> DIGIT_BITS;
    if (low) ADD_ATOMICALLY(&group->digits[place / DIGIT_BITS][n], x < 0 ? -low : low);
    if (high) ADD_ATOMICALLY(&group->digits[place / DIGIT_BITS + 1][n], x < 0 ? -high : high);
}

SHARED float round_exact_sum(const ExactSums *all, uint64_t n) {
    const ExactSums *group = &all[n / SUMS_TOGETHER];
    n %= SUMS_TOGETHER;
    if (group->infinities[n]) return group->infinities[n] == 1 ? INFINITY : group->infinities[n] & 1 ? NAN : -INFINITY;
    double total = 0; // from the top, so that digits which cancel do so exactly
    for (int32_t i = DIGITS - 1; i >= 0; i--)
        total = total * (1 << DIGIT_BITS) + (double)(long long)group->digits[i][n];
    return (float)(total * 0x1p-150);
}

#endif
