// What every C test uses: assertions, and random numbers that repeat.
#ifndef EXA_TESTS_HARNESS_H
#define EXA_TESTS_HARNESS_H

#include "exattn.h"

#include <stdbool.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof *(array)) // NOLINT(bugprone-sizeof-expression): arrays of pointers

_Noreturn void fail(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));
// Names the case at hand, for the report if it fails.
void describe(const char *format, ...) __attribute__((format(printf, 1, 2)));
void expect_status(const char *file, int line, exa_status status, exa_status expected, const char *start);

#define EXPECT_THAT(condition, ...) ((condition) ? (void)0 : fail(__FILE__, __LINE__, __VA_ARGS__))
#define EXPECT(condition) EXPECT_THAT(condition, "expected %s", #condition)
#define EXPECT_OK(call) expect_status(__FILE__, __LINE__, call, EXA_OK, "")
// The message must start with the words in `start`.
#define EXPECT_FAILURE(call, status, start) expect_status(__FILE__, __LINE__, call, status, start)

void seed_random(uint64_t seed);
int64_t between(int64_t least, int64_t most);
double uniform(double least, double most);
static inline bool one_in(int64_t n) { return between(1, n) == 1; }
#define ONE_OF(...) ((const int64_t[]){__VA_ARGS__}[between(0, (int64_t)COUNT(((const int64_t[]){__VA_ARGS__})) - 1)])

// So many random cases, or a tenth of them if EXATTN_TEST_QUICK is set, as it is under an emulator or a sanitizer.
int count_cases(int full);

// Ends the test as skipped if EXATTN_CPU names an instruction set that this CPU lacks. Returns whether the
// set multiplies bfloat16 in pairs.
bool require_instruction_set(void);
// Whether the problem's kernels round weights and d_out to bfloat16, as a GPU does.
bool multiplies_pairs(const exa_problem *problem);

#endif
