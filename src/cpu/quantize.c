// Finding scales, and writing a tensor in 8 bits under them.
#include "core/error.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

enum { ROWS_PER_ITEM = 256 };

typedef struct {
    const Quantize *quantize;
    const Kernels *kernels;
    QuantizePhase sweep;
} QuantizeJob;

typedef struct {
    int32_t batch, head, row;
} RowIndex;

static void mix_columns(const Quantize *quantize, int32_t column, int32_t count, float *x) {
    for (int32_t c = 0; c < count; c++) x[c] = with_hadamard_sign(x[c], column + c) * quantize->mixing_gain;
    for (int32_t distance = 1; distance < quantize->mixed_columns; distance *= 2)
        for (int32_t start = 0; start < count; start += 2 * distance)
            for (int32_t c = start; c < start + distance; c++) {
                float low = x[c], high = x[c + distance];
                x[c] = low + high, x[c + distance] = low - high;
            }
}

// Returns the piece's length.
static int32_t load_piece(const QuantizeJob *job, RowIndex at, int32_t column, float *to) {
    const Encoding *encoding = &job->quantize->encoding;
    int32_t count = min32(encoding->columns - column, CONVERTED_PIECE);
    job->kernels->load_rows(matrix_at(&encoding->from, at.batch, at.head, at.row, column), 1, count, to, 0);
    if (job->quantize->mixed_columns) mix_columns(job->quantize, column, count, to);
    return count;
}

static float scale_of_row(const QuantizeJob *job, RowIndex at) {
    const Encoding *encoding = &job->quantize->encoding;
    float piece[CONVERTED_PIECE], peak = 0;
    for (int32_t column = 0; column < encoding->columns; column += CONVERTED_PIECE)
        peak = exa_peak_of_piece(peak, load_piece(job, at, column, piece), piece);
    return scale_for_peak(encoding->to.type, peak);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the exchange writes it
static void raise_scale(float *scale, float least) {
    float seen = 0;
    __atomic_load(scale, &seen, __ATOMIC_RELAXED);
    while (seen < least && !__atomic_compare_exchange(scale, &seen, &least, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

static void sweep_row(const QuantizeJob *job, RowIndex at) {
    const Encoding *encoding = &job->quantize->encoding;
    float piece[CONVERTED_PIECE], *scale = scale_address(&encoding->scales, at.batch, at.head, at.row);
    if (job->sweep == RAISE_SCALES) {
        raise_scale(scale, scale_of_row(job, at));
        return;
    }
    if (job->sweep == SCALE_AND_CONVERT_ROWS) *scale = scale_of_row(job, at);
    for (int32_t column = 0; column < encoding->columns; column += CONVERTED_PIECE)
        exa_convert_piece(job->kernels, matrix_at(&encoding->to, at.batch, at.head, at.row, column),
                          load_piece(job, at, column, piece), piece, *scale);
}

static void sweep_rows(const void *argument, int64_t item, int32_t worker) {
    (void)worker;
    const QuantizeJob *job = argument;
    int64_t heads = job->quantize->heads, rows = job->quantize->rows;
    int64_t end = min64((item + 1) * ROWS_PER_ITEM, count_quantized_rows(job->quantize));
    for (int64_t i = item * ROWS_PER_ITEM; i < end; i++)
        sweep_row(job, (RowIndex){(int32_t)(i / heads / rows), (int32_t)(i % heads), (int32_t)(i / heads % rows)});
}

exa_status exa_cpu_quantize(const Quantize *job, const exa_context *context) {
    QuantizeJob own = {.quantize = job, .sweep = SCALE_AND_CONVERT_ROWS};
    int32_t threads = 0;
    TRY(exa_choose_kernels(&own.kernels));
    TRY(exa_thread_limit(context, &threads));
    int64_t rows = count_quantized_rows(job), items = ceil_div(rows, ROWS_PER_ITEM);
    int32_t workers = exa_workers_for_traffic(threads, (double)rows * job->encoding.columns * sizeof(float));
    if (rows_share_scales(job)) {
        for (int64_t n = 0; n < count_scales(job); n++) *nth_scale(job, n) = 0;
        own.sweep = RAISE_SCALES;
        exa_for_each(context, workers, items, sweep_rows, &own);
        own.sweep = CONVERT_ROWS;
    }
    exa_for_each(context, workers, items, sweep_rows, &own);
    return EXA_OK;
}
