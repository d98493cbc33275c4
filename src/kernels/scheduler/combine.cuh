// Joins the pieces of tiles whose keys were split, in a fixed order. One block for each room; the rooms that hold a
// tile's pieces share its lines.
//
// A short call waits for this, so the work is spread thinly: a lane has four columns of a few pieces, and the more
// pieces there are, the fewer columns a warp has.
#pragma once

#include "kernels/fragment/epilogue.cuh"
#include "kernels/support/audit.cuh"
#include "schedule/stream_k.h"

enum { PIECES_IN_FLIGHT = 4 };

typedef struct {
    float top, total, sums[4];
} Joined;

// Takes every `stride`-th piece, from `first`.
INLINE Joined sum_pieces(const Work *work, const Piece *piece, int line, int column, int first, int stride) {
    const Runs *runs = &work->runs;
    Joined joined = {-INFINITY};
    int count = column < work->problem.value_size ? piece->count : 0;
    ROLLED_FOR (int base = first; base == first || base < count; base += PIECES_IN_FLIGHT * stride) {
        float2 statistics[PIECES_IN_FLIGHT];
        float4 x[PIECES_IN_FLIGHT];
        float top = joined.top;
        UNROLLED_FOR (int i = 0; i < PIECES_IN_FLIGHT; i++) {
            int n = base + i * stride, kept = room_of_rank(&runs->order, piece->first_room, n) * runs->rows + line;
            statistics[i] = n < count ? ((const float2 *)runs->statistics)[kept] : make_float2(-INFINITY, 0);
            x[i] = n < count ? *(const float4 *)(runs->sums + (kept * work->problem.value_size + column)) : float4{};
            top = fmaxf(top, statistics[i].x);
        }
        float shrink = weight_below(work, joined.top, top);
        joined.top = top, joined.total *= shrink;
        UNROLLED_FOR (int j = 0; j < 4; j++) joined.sums[j] *= shrink;
        UNROLLED_FOR (int i = 0; i < PIECES_IN_FLIGHT; i++) {
            float weight = weight_below(work, statistics[i].x, top), values[4] = {x[i].x, x[i].y, x[i].z, x[i].w};
            joined.total += weight * statistics[i].y;
            UNROLLED_FOR (int j = 0; j < 4; j++) joined.sums[j] += weight * values[j];
        }
    }
    return joined;
}

// Lanes that are `width` apart have the same columns.
INLINE void join_lanes(const Work *work, int width, Joined *joined) {
    ROLLED_FOR (; width < 32; width *= 2) {
        float top = fmaxf(joined->top, __shfl_xor_sync(ALL_LANES, joined->top, width));
        float weight = weight_below(work, joined->top, top);
        joined->top = top, joined->total *= weight, joined->total += __shfl_xor_sync(ALL_LANES, joined->total, width);
        UNROLLED_FOR (int j = 0; j < 4; j++)
            joined->sums[j] *= weight, joined->sums[j] += __shfl_xor_sync(ALL_LANES, joined->sums[j], width);
    }
}

// Powers of two, as their logarithms: the lanes that share four columns, those side by side, and a line's tasks.
typedef struct {
    int depth, across, parts;
} Spread;

INLINE Spread spread_of(const Work *work, const Piece *piece) {
    int depth = min(32 - __clz(max(piece->count - 1, 0) / PIECES_IN_FLIGHT), 4), across = 5 - depth;
    return {depth, across, max(32 - __clz(work->problem.value_size / 4 - 1) - across, 0)};
}

// A warp's task is some columns of one line.
typedef struct {
    int line, head, row, column;
} Task;

INLINE Task task_at(const Work *work, const Piece *piece, Spread spread, int n) {
    uint32_t line = n >> spread.parts, place = piece->first + line, group = work->group;
    return {(int)line, (int)(piece->kv_head * group + place % group), (int)(place / group),
            (int)(4 * (n & low_bits(spread.parts)) << spread.across)};
}

#define FOR_OWN_TASKS(n, piece, spread)                                                                                \
    ROLLED_FOR (int apart = max((piece)->count, 1), n = uniform((piece)->rank + threadIdx.x / 32 * apart);             \
                n < (piece)->lines << (spread).parts; n += JOIN_THREADS / 32 * apart)

// Returns whether something needs a rescue.
INLINE bool join_piece(const Work *work, const Piece *piece) {
    const Problem *p = &work->problem;
    Spread spread = spread_of(work, piece);
    bool lost = false;
    FOR_OWN_TASKS (n, piece, spread) {
        Task task = task_at(work, piece, spread, n);
        int head = task.head, token = piece->q_start + task.row;
        int column = task.column + 4 * (lane() & low_bits(spread.across)), first_piece = lane() >> spread.across;
        Joined joined = sum_pieces(work, piece, task.line, column, first_piece, 1 << spread.depth);
        __syncwarp();
        join_lanes(work, 1 << spread.across, &joined);
        bool writes = piece->count && first_piece == 0 && column < p->value_size, wide = p->out.type == EXA_FLOAT32;
        float lse, factor = writes ? finish_row(work, head, joined.top, joined.total, &lse) : 0;
        if (writes && column == 0) store_lse(p, piece->batch, head, token, lse);
        char *first = p->out.data + index_of(&p->out, piece->batch, head, token, column) * (wide ? 4 : 2);
        UNROLLED_FOR (int j = 0; j < 4; j += 2)
            store_pair(first, j, writes, wide, p->type, joined.sums[j] * factor, joined.sums[j + 1] * factor);
        if (RARELY(present(&p->out_rest)) && writes)
            UNROLLED_FOR (int j = 0; j < 4; j += 2)
                store_rest_of_pair(p, piece->batch, head, token, column + j, joined.sums + j, factor);
        lost |= writes && may_be_lost(joined.sums, 4) && may_be_rescued(work, joined.total);
    }
    return __any_sync(ALL_LANES, lost);
}

SELDOM_CALLED void rescue_piece(const Work *work) {
    const Piece *piece = &work->runs.pieces[blockIdx.x];
    Spread spread = spread_of(work, piece);
    Sequence s = sequence_at(&work->problem, piece->batch);
    FOR_OWN_TASKS (n, piece, spread) {
        Task task = task_at(work, piece, spread, n);
        rescue_row(work, &s, piece->batch, task.head, task.row, Range{task.column, task.column + (4 << spread.across)});
    }
}

KERNEL __launch_bounds__(JOIN_THREADS, 8) exa_join_pieces(const __grid_constant__ Work work) {
    uint32_t auditors = sequence_auditors(&work.problem), rooms = gridDim.x - auditors;
    // A first round with nothing to join fetches the instructions while the decoding kernel still runs.
    Piece piece = {0, 0, 0, 0, 1};
    ROLLED_FOR (int round = 0; blockIdx.x < rooms; round++) {
        if (RARELY(join_piece(&work, &piece))) return rescue_piece(&work);
        if (round) return;
        await_previous_kernel();
        const int4 *record = (const int4 *)&work.runs.pieces[blockIdx.x];
        int4 halves[2] = {record[0], record[1]};
        memcpy(&piece, halves, sizeof piece);
        if (!piece.count) return;
    }
    await_previous_kernel();
    audit_sequences(&work.problem, blockIdx.x - rooms, auditors);
}
