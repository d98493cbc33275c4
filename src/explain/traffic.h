// The model of what a call computes and moves. A back end opens an account with the least that any kernel could move,
// adds what its own kernels move beyond that, and closes it with its device's rates.
#ifndef EXA_EXPLAIN_TRAFFIC_H
#define EXA_EXPLAIN_TRAFFIC_H

#include "core/visible.h"

typedef struct {
    const Problem *problem;
    Sequence sequence;             // stands for all of them
    double key_bytes, query_bytes; // of one row of k and v, and of q and d_out
    double bias_bytes;             // of the bias in use, if it has an element for each pair
    double tile_operations;        // of the streams so far, with what their tiles waste
    exa_explanation *explanation;
} Account;

// A kernel that holds a tile of queries and streams the keys past it, or the reverse. Its unit is one key head of one
// sequence, and bytes count one streamed token of a unit.
typedef struct {
    bool tiles_keys;
    int32_t tile_tokens, step_tokens;
    double readers;     // tiles of a unit at the same tokens
    double operations;  // of each tile; 0 if tiles waste none
    double tile_bytes;  // of a held token that an earlier kernel has read already
    double load_bytes;  // read by each tile
    bool loads_again;   // an earlier kernel has read those too
    double sum_bytes;   // float32, added to by each tile
    bool sums_in_place; // they are the output
    bool sums_in_l2;    // L2 does the adding, in a fixed order of tiles, and they travel one way
    double workers;     // tiles at work at once
    double units;       // among which those are spread
    double cache_bytes; // that the workers share
} Traversal;

// In a second.
typedef struct {
    double operations, memory_bytes, l2_bytes;
} Rates;

Account exa_open_account(const Problem *problem, exa_explanation *explanation);
void exa_count_traversal(Account *account, const Traversal *traversal);
// What passes both levels once.
void exa_count_bytes(const Account *account, double bytes);
void exa_close_account(const Account *account, Rates rates);

#endif
