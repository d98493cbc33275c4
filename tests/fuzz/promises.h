// What every call must do, whatever its arguments:
//   A call without a mistake succeeds.
//   A refusal leaves a message, and changes no tensor.
//   A success writes every element of its outputs and nothing else. The bits depend neither on the threads nor on what
//   the outputs and the workspace held.
#ifndef EXA_FUZZ_PROMISES_H
#define EXA_FUZZ_PROMISES_H

#include "tensors.h"

typedef enum {
    FORWARD,
    BACKWARD,
    FORWARD_TANGENT,
    BACKWARD_TANGENT,
    MERGE,
    MERGE_BACKWARD,
    APPEND,
    QUANTIZE,
    BUILD_BLOCK_MASK,
    FUNCTIONS
} Function;

typedef struct {
    exa_context context;
    uint8_t filling; // of the outputs and the workspace
    bool is_repeat;  // of a call that succeeded, so it makes no new mistake
} Attempt;

typedef struct {
    Function function;
    const void *arguments;
    exa_status (*run)(const void *arguments, Attempt attempt);
    // NULL if every element of the outputs is written.
    bool (*is_written)(const void *arguments, const int64_t index[EXA_MAX_RANK]);
    const exa_tensor *outputs[2 * EXA_MAX_PARTS]; // up to the first NULL
} Trial;

// Returns whether the call succeeded.
bool expect_promises(const Trial *trial);
Attempt first_attempt(void);
const exa_context *context_as_passed(Attempt attempt);

// For calls that have no tensor to write: the first goes before the call, and the second takes its status.
void clear_message(void);
void expect_message_or_success(const char *function, exa_status status);

// How many calls of each function wrote something, had nothing to write, and were refused.
void print_outcomes(void);

#endif
