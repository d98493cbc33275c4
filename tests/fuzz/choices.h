// The fuzzer's bytes, read as a series of choices.
//
// The first four bytes seed every choice, and each later byte draws one choice anew. So any input, however short, is a
// whole call, and a mutation can change one thing about it.
#ifndef EXA_FUZZ_CHOICES_H
#define EXA_FUZZ_CHOICES_H

#include "core/view.h"

#include <stddef.h>

#define COUNT(array) ((int64_t)(sizeof(array) / sizeof *(array)))

void start_choices(const uint8_t *input, size_t size);
int64_t between(int64_t least, int64_t most);
static inline bool one_in(int64_t n) { return between(1, n) == 1; }
#define PICK(type, ...) ((const type[]){__VA_ARGS__}[between(0, COUNT(((const type[]){__VA_ARGS__})) - 1)])
#define ONE_OF(...) PICK(int64_t, __VA_ARGS__)
// For the contents of tensors, which would use up the input.
uint64_t noise(void);

// Most inputs make only calls that must succeed. The rest may make a mistake wherever they ask for one.
bool may_err(void);
bool errs(void);
void note_mistake(void);
bool has_erred(void);

// A few inputs have sizes at and around the limits. In all others this returns `usual`.
int64_t or_vast(int64_t usual);
bool is_vast(void);
// Lies where 32 or 64 bits overflow, or at a limit.
int64_t extreme_integer(void);

#endif
