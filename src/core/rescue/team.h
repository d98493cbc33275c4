// Who rescues a row: a GPU's warp, or one thread of the CPU. Members take different keys or rows, and share the
// columns.
#ifndef EXA_CORE_RESCUE_TEAM_H
#define EXA_CORE_RESCUE_TEAM_H

#include "core/numbers.h"

#ifdef __CUDACC__
enum { TEAM = 32, OWN_COLUMNS = 4 };
SHARED int32_t member(void) {
    int32_t lane; // volatile, or a kernel's loops would hold what follows from it in registers
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}
SHARED uint32_t votes(bool x) { return __ballot_sync(~0U, x); }
#define OF_MEMBER(x, n) __shfl_sync(~0U, x, n)
// This code is part of every kernel, and seldom runs. So it is kept short.
#define SLOW_FOR _Pragma("unroll 1") for
#else
enum { TEAM = 1, OWN_COLUMNS = 128 };
SHARED int32_t member(void) { return 0; }
SHARED uint32_t votes(bool x) { return x; }
#define OF_MEMBER(x, n) ((void)(n), (x))
#define SLOW_FOR for
#endif

// Every condition around a team's exchanges goes through this. A compiler that doubts whether a warp stays together
// here doubts it in the whole kernel, and gives up its uniform registers.
SHARED bool agreed(bool x) { return votes(x); }

enum { SLICE_COLUMNS = TEAM * OWN_COLUMNS };

SHARED int32_t first_voter(uint32_t voters) { return highest_bit(voters & -voters); }

SHARED double team_sum(double x) {
    SLOW_FOR (int32_t distance = 1; distance < TEAM; distance *= 2) x += OF_MEMBER(x, member() ^ distance);
    return x;
}

SHARED float team_maximum(float x) {
    SLOW_FOR (int32_t distance = 1; distance < TEAM; distance *= 2) x = fmaxf(x, OF_MEMBER(x, member() ^ distance));
    return x;
}

typedef struct {
    const View *view;
    int64_t start;
} TensorRow;

SHARED TensorRow tensor_row(const View *view, int32_t batch, int32_t head, int32_t row) {
    TensorRow found = {view, index_of(view, batch, head, row, 0)};
    return found;
}

SHARED int64_t index_in(TensorRow row, int32_t column) { return row.start + column * row.view->stride[COLUMN]; }
SHARED float number_in(TensorRow row, int32_t column) { return number_at(row.view, index_in(row, column)); }

// Each member that wants it gets the product of its own two rows.
SHARED double dot_own_rows(TensorRow a, TensorRow b, int32_t columns, bool wanted) {
    double mine = 0;
    SLOW_FOR (uint32_t left = votes(wanted); left; left &= left - 1) {
        int32_t asker = first_voter(left);
        TensorRow x = {a.view, OF_MEMBER(a.start, asker)}, y = {b.view, OF_MEMBER(b.start, asker)};
        double sum = 0;
        SLOW_FOR (int32_t column = member(); column < columns; column += TEAM)
            sum += (double)number_in(x, column) * number_in(y, column);
        sum = team_sum(sum);
        if (member() == asker) mine = sum;
    }
    return mine;
}

// Up to SLICE_COLUMNS of a result's row, of which those that are not finite are summed again.
typedef struct {
    int32_t first, count; // this member's columns, which lie TEAM apart
    bool lost[OWN_COLUMNS];
    double sums[OWN_COLUMNS];
} Slice;

SHARED int32_t column_in(const Slice *slice, int32_t i) { return slice->first + i * TEAM; }

SHARED bool is_lost(TensorRow result, int32_t column) {
    int64_t index = index_in(result, column);
    if (result.view->type == EXA_FLOAT32) return !isfinite(((const float *)result.view->data)[index]);
    uint32_t exponent = result.view->type == EXA_FLOAT16 ? 0x7C00 : 0x7F80;
    return (((const uint16_t *)result.view->data)[index] & exponent) == exponent;
}

// Returns whether anything is lost.
SHARED bool open_slice(Slice *slice, TensorRow result, int32_t first, int32_t end) {
    bool any = false;
    slice->first = first + member(), slice->count = min32((end - slice->first + TEAM - 1) / TEAM, OWN_COLUMNS);
    SLOW_FOR (int32_t i = 0; i < slice->count; i++)
        slice->sums[i] = 0, slice->lost[i] = is_lost(result, column_in(slice, i)), any |= slice->lost[i];
    return votes(any);
}

// Adds the own row of each member that wants it, times that member's weight.
SHARED void add_own_rows(Slice *slice, TensorRow row, double weight, bool wanted) {
    SLOW_FOR (uint32_t left = votes(wanted); left; left &= left - 1) {
        TensorRow from = {row.view, OF_MEMBER(row.start, first_voter(left))};
        double times = OF_MEMBER(weight, first_voter(left));
        SLOW_FOR (int32_t i = 0; i < slice->count; i++) slice->sums[i] += times * number_in(from, column_in(slice, i));
    }
}

// The team's first lost column whose sum is still finite, or -1. Without one, the kernel's result was right.
SHARED int32_t open_question(const Slice *slice) {
    int32_t column = -1;
    SLOW_FOR (int32_t i = 0; i < slice->count; i++)
        if (slice->lost[i] && isfinite(slice->sums[i])) column = column_in(slice, i);
    uint32_t askers = votes(column >= 0);
    return askers ? OF_MEMBER(column, first_voter(askers)) : -1;
}

// `rest` is the result's, and may be absent.
SHARED void close_slice(const Slice *slice, TensorRow result, const TensorRow *rest, double factor) {
    SLOW_FOR (int32_t i = 0; i < slice->count; i++) {
        if (!slice->lost[i]) continue;
        float x = (float)(slice->sums[i] * factor);
        store_number(result.view, index_in(result, column_in(slice, i)), x);
        if (rest && present(rest->view))
            ((uint8_t *)rest->view->data)[index_in(*rest, column_in(slice, i))] =
                rest_on_top(result.view->type, x) >> 24;
    }
}

#endif
