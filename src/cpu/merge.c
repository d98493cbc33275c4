// Joining attention over separate sets of keys, and the gradients of that. Rows pass through the stack in pieces.
#include "core/error.h"
#include "cpu/row_passes.h"

enum { PIECE = 256, ROWS_PER_ITEM = 64 };

typedef struct {
    const Merge *merge;
    const Kernels *kernels;
} MergeJob;

typedef struct {
    const Kernels *kernels;
    int32_t batch, head, row;
    float weights[EXA_MAX_PARTS];
} Row;

static float *row_float(const Row *row, const View *view) { return float_at(view, row->batch, row->head, row->row); }

// FlashAttention-2 gives a row without keys +inf.
static float lse_of(const Row *row, const Part *part) {
    float lse = *row_float(row, &part->lse);
    return lse == INFINITY ? -INFINITY : lse;
}

static void load_piece(const Row *row, const View *view, int32_t column, int32_t count, float *to) {
    row->kernels->load_rows(matrix_at(view, row->batch, row->head, row->row, column), 1, count, to, 0);
}

static void store_piece(const Row *row, const View *view, int32_t column, int32_t count, const float *from) {
    row->kernels->store_rows(matrix_at(view, row->batch, row->head, row->row, column), 1, count, from, 0);
}

// Sets each part's weight and returns the LSE. The backward direction calls this too: the whole's LSE is rounded, and
// weights taken from a large one would not sum to 1.
static float weigh_parts(const Merge *merge, Row *row) {
    float peak = -INFINITY, total = 0;
    for (int32_t i = 0; i < merge->count; i++) peak = fmaxf(peak, lse_of(row, &merge->parts[i]));
    for (int32_t i = 0; i < merge->count; i++) {
        float lse = lse_of(row, &merge->parts[i]);
        row->weights[i] = lse == -INFINITY ? 0 : expf(lse - peak);
        total += row->weights[i];
    }
    for (int32_t i = 0; total != 0 && i < merge->count; i++) row->weights[i] /= total;
    return peak + logf(total);
}

static void merge_row(const Merge *merge, Row *row) {
    float lse = weigh_parts(merge, row), piece[PIECE], sum[PIECE];
    for (int32_t column = 0; column < merge->columns; column += PIECE) {
        int32_t count = min32(merge->columns - column, PIECE);
        for (int32_t c = 0; c < count; c++) sum[c] = 0;
        for (int32_t i = 0; i < merge->count; i++) {
            if (lse_of(row, &merge->parts[i]) == -INFINITY) continue; // its output may hold anything
            load_piece(row, &merge->parts[i].out, column, count, piece);
            for (int32_t c = 0; c < count; c++) sum[c] += row->weights[i] * piece[c];
        }
        store_piece(row, &merge->whole.out, column, count, sum);
    }
    *row_float(row, &merge->whole.lse) = lse;
}

static void merge_row_backward(const Merge *merge, Row *row) {
    float d_out[PIECE], piece[PIECE];
    double d_weights[EXA_MAX_PARTS];
    weigh_parts(merge, row);
    for (int32_t i = 0; i < merge->count; i++) d_weights[i] = 0;
    for (int32_t column = 0; column < merge->columns; column += PIECE) {
        int32_t count = min32(merge->columns - column, PIECE);
        load_piece(row, &merge->whole.d_out, column, count, d_out);
        for (int32_t i = 0; i < merge->count; i++) {
            float weight = row->weights[i];
            for (int32_t c = 0; c < count; c++) piece[c] = weight == 0 ? 0 : weight * d_out[c];
            store_piece(row, &merge->parts[i].d_out, column, count, piece);
            if (weight == 0) continue;
            load_piece(row, &merge->parts[i].out, column, count, piece);
            for (int32_t c = 0; c < count; c++) d_weights[i] += (double)d_out[c] * piece[c];
        }
    }
    double mean = 0, d_lse = present(&merge->whole.d_lse) ? *row_float(row, &merge->whole.d_lse) : 0;
    for (int32_t i = 0; i < merge->count; i++) mean += row->weights[i] * d_weights[i];
    for (int32_t i = 0; i < merge->count; i++) {
        double weight = row->weights[i];
        *row_float(row, &merge->parts[i].d_lse) = weight == 0 ? 0 : (float)(weight * (d_weights[i] - mean + d_lse));
    }
}

static int64_t count_rows(const Merge *merge) { return (int64_t)merge->batch * merge->heads * merge->rows; }

static void merge_rows(const void *argument, int64_t item, int32_t worker) {
    (void)worker;
    const MergeJob *job = argument;
    const Merge *merge = job->merge;
    Row row = {.kernels = job->kernels};
    for (int64_t index = item * ROWS_PER_ITEM; index < min64((item + 1) * ROWS_PER_ITEM, count_rows(merge)); index++) {
        int64_t plane = index / merge->rows;
        row.batch = (int32_t)(plane / merge->heads), row.head = (int32_t)(plane % merge->heads);
        row.row = (int32_t)(index % merge->rows);
        (merge->backward ? merge_row_backward : merge_row)(merge, &row);
    }
}

exa_status exa_cpu_merge(const Merge *merge, const exa_context *context) {
    MergeJob job = {.merge = merge};
    int32_t threads = 0;
    TRY(exa_choose_kernels(&job.kernels));
    TRY(exa_thread_limit(context, &threads));
    double bytes = (double)count_rows(merge) * merge->count * merge->columns * sizeof(float);
    exa_for_each(context, exa_workers_for_traffic(threads, bytes), ceil_div(count_rows(merge), ROWS_PER_ITEM),
                 merge_rows, &job);
    return EXA_OK;
}
