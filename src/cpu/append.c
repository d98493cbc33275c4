// Writing new keys and values into a cache. One head is one item, so of tokens that share a slot, the last one stays.
#include "core/error.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

typedef struct {
    const Append *append;
    const Kernels *kernels;
} AppendJob;

typedef struct {
    const Encoding *encoding;
    int32_t batch, head, token, position;
    int32_t pairs; // 0 for values
} NewRow;

static void load_columns(const AppendJob *job, const NewRow *row, int32_t column, int32_t count, float *to) {
    Matrix from = matrix_at(&row->encoding->from, row->batch, row->head, row->token, column);
    job->kernels->load_rows(from, 1, count, to, 0);
}

static void load_rotated(const AppendJob *job, const NewRow *row, int32_t column, int32_t count, float *to) {
    const Append *append = job->append;
    float own[CONVERTED_PIECE], partners[CONVERTED_PIECE], cosines[CONVERTED_PIECE], sines[CONVERTED_PIECE];
    Pairing first = pairing_of(append, column);
    int32_t pairs = append->interleaved ? count / 2 : count, start = append->interleaved ? column : first.partner;
    load_columns(job, row, column, count, own);
    load_columns(job, row, start, count, partners);
    job->kernels->load_rows(matrix_at(&append->cos, 0, 0, row->position, first.pair), 1, pairs, cosines, 0);
    job->kernels->load_rows(matrix_at(&append->sin, 0, 0, row->position, first.pair), 1, pairs, sines, 0);
    for (int32_t c = 0; c < count; c++) {
        Pairing pairing = pairing_of(append, column + c);
        int32_t pair = pairing.pair - first.pair;
        bool is_first = column + c < pairing.partner;
        to[c] = rotate_with(own[c], partners[pairing.partner - start], is_first, cosines[pair], sines[pair]);
    }
}

// Returns the piece's length. It ends where the columns' partners stop being consecutive.
static int32_t load_piece(const AppendJob *job, const NewRow *row, int32_t column, float *to) {
    bool turns = column < 2 * row->pairs, is_low_half = column < row->pairs && !job->append->interleaved;
    int32_t end = is_low_half ? row->pairs : turns ? 2 * row->pairs : row->encoding->columns;
    int32_t count = min32(end - column, CONVERTED_PIECE);
    (turns ? load_rotated : load_columns)(job, row, column, count, to);
    return count;
}

static void append_row(const AppendJob *job, const NewRow *row, Place place) {
    const Encoding *encoding = row->encoding;
    float piece[CONVERTED_PIECE];
    if (job->append->computes_scales && present(&encoding->scales.view)) {
        float peak = 0;
        for (int32_t column = 0, count = 0; column < encoding->columns; column += count) {
            count = load_piece(job, row, column, piece);
            peak = exa_peak_of_piece(peak, count, piece);
        }
        *scale_address(&encoding->scales, place.batch, row->head, place.row) = scale_for_peak(encoding->to.type, peak);
    }
    float scale = scale_at(&encoding->scales, place.batch, row->head, place.row);
    for (int32_t column = 0, count = 0; column < encoding->columns; column += count) {
        count = load_piece(job, row, column, piece);
        Matrix to = matrix_at(&encoding->to, place.batch, row->head, place.row, column);
        exa_convert_piece(job->kernels, to, count, piece, scale);
    }
}

static void append_head(const void *argument, int64_t item, int32_t worker) {
    (void)worker;
    const AppendJob *job = argument;
    const Append *append = job->append;
    bool is_value = item >= append->heads;
    NewRow row = {&append->encodings[is_value], .head = (int32_t)(item % append->heads),
                  .pairs = is_value ? 0 : append->pairs};
    for (row.batch = 0; row.batch < append->batch; row.batch++)
        for (row.token = 0; row.token < append->tokens; row.token++) {
            Place place = place_of_token(append, row.batch, row.token, &row.position);
            if (place.batch >= 0) append_row(job, &row, place);
        }
}

exa_status exa_cpu_append(const Append *job, const exa_context *context) {
    AppendJob own = {.append = job};
    int32_t threads = 0;
    TRY(exa_choose_kernels(&own.kernels));
    TRY(exa_thread_limit(context, &threads));
    int64_t items = (int64_t)job->tensors * job->heads;
    double bytes = (double)items * job->batch * job->tokens * job->encodings[0].columns * sizeof(float);
    exa_for_each(context, exa_workers_for_traffic(threads, bytes), items, append_head, &own);
    return EXA_OK;
}
