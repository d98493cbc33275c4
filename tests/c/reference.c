// Attention by its definition, row by row in float64. It shares only the dropout generator with the library.
#include "scene.h"

#include "core/dropout.h"

#include <stdlib.h>

typedef double Number;
#include "vectors.h"

enum { OUT, LSE, DQ, DK, DV, D_BIAS, D_SINKS };

// One head of one sequence, with its keys, values and their gradients as dense rows.
typedef struct {
    const Scene *scene;
    const exa_tensor *exact;
    int64_t batch, head, offset;
    bool paired;
    Rows queries, keys;
    double *k, *v, *dk, *dv;
} Head;

// What the backward pass needs of one score.
typedef struct {
    double score, slope, gain; // slope: of the old score, by q . k; gain: of the weight, from dropout
    double old_score;          // before the score function
} Pair;

static double *new_doubles(int64_t count) {
    double *numbers = calloc((size_t)count + 1, sizeof *numbers);
    EXPECT(numbers);
    return numbers;
}

static double *gather(const Head *h, const exa_tensor *t, int64_t head, Rows rows) {
    int64_t columns = t->shape[t->rank - 1];
    double *numbers = new_doubles(rows.count * columns);
    for (int64_t n = 0; n < rows.count * columns; n++)
        numbers[n] = get(t, laid_out(h->scene->problem.layout, h->batch, rows.start + n / columns, head, n % columns));
    return numbers;
}

// The key's page, or -1 if that is outside the pool.
static int64_t page_of(const Head *h, int64_t key, int64_t *slot) {
    const exa_problem *p = &h->scene->problem;
    int64_t size = p->k.shape[p->layout == EXA_BHSD ? 2 : 1];
    int64_t page = (int64_t)get(&p->page_table, AT(0, 0, h->batch, key / size));
    *slot = key % size;
    return page >= 0 && page < p->k.shape[0] ? page : -1;
}

// Rows of q, k or v, from their pages and times their scales.
static double *gather_input(const Head *h, const exa_tensor *t, const exa_tensor *scales, int64_t head, Rows rows) {
    const exa_problem *p = &h->scene->problem;
    int64_t columns = t->shape[t->rank - 1];
    double *numbers = new_doubles(rows.count * columns);
    for (int64_t n = 0; n < rows.count; n++) {
        int64_t row = rows.start + n, batch = p->page_table.type && t != &p->q ? page_of(h, n, &row) : h->batch;
        if (batch < 0) continue;
        Index at = laid_out(p->layout, batch, row, head, 0);
        double scale = scales->type ? get(scales, scale_index(h->scene, t, scales, at)) : 1;
        for (; at.i[3] < columns; at.i[3]++) numbers[n * columns + at.i[3]] = scale * get(t, at);
    }
    return numbers;
}

// Adds the numbers to the tensor, and frees them.
static void scatter(const Head *h, const exa_tensor *t, int64_t head, Rows rows, double *numbers) {
    int64_t columns = t->shape[t->rank - 1];
    for (int64_t n = 0; n < rows.count * columns; n++)
        add(t, laid_out(h->scene->problem.layout, h->batch, rows.start + n / columns, head, n % columns), numbers[n]);
    free(numbers);
}

static bool is_visible(const Head *h, int64_t i, int64_t j) {
    const exa_problem *p = &h->scene->problem;
    int64_t token = h->queries.start + i, behind = i + h->offset - j, slot = 0;
    if (p->page_table.type && page_of(h, j, &slot) < 0) return false;
    if (p->causal && behind < 0) return false;
    if (p->has_window && p->window[0] != -1 && behind > p->window[0]) return false;
    if (p->has_window && p->window[1] != -1 && -behind > p->window[1]) return false;
    if (p->key_start.type && (double)j < get(&p->key_start, AT(0, 0, h->batch, token))) return false;
    if (p->key_end.type && (double)j >= get(&p->key_end, AT(0, 0, h->batch, token))) return false;
    return !h->scene->mask.type || get(&h->scene->mask, AT(h->batch, h->head, token, j)) != 0;
}

void find_visible_keys(const Scene *s, int64_t batch, int64_t head, int64_t i, bool *visible) {
    Head h = {s, NULL, batch, head, offset_of(s, batch), .queries = query_rows(s, batch), .keys = key_rows(s, batch)};
    for (int64_t j = 0; j < h.keys.count; j++) visible[j] = is_visible(&h, i, j);
}

static double dropout_gain(const Head *h, int64_t i, int64_t j) {
    const exa_problem *p = &h->scene->problem;
    if (p->dropout == 0) return 1;
    static Problem seeded;
    seeded.seed = p->seed + (p->device_seed.type ? *(const uint64_t *)p->device_seed.data : 0);
    RandomPair origin = dropout_origin(&seeded, (int32_t)h->batch, (int32_t)h->head);
    uint32_t threshold = (uint32_t)lround(p->dropout * 65536);
    return dropout_keeps(origin, (uint32_t)i, (uint32_t)j, threshold) / (1 - threshold / 65536.0);
}

static void apply_function(const Head *h, int64_t i, int64_t j, double score, Outcome *outcome) {
    Spot spot = {h->batch, h->head, i, j, h->queries.start + i, h->keys.start + j};
    evaluate(&h->scene->function, spot, score, 0, outcome);
}

// Adds to the tables' gradients, and returns that of the old score.
static double through_function(const Head *h, int64_t i, int64_t j, double old_score, double d_score) {
    Outcome outcome;
    apply_function(h, i, j, old_score, &outcome);
    for (int32_t n = 0; n < outcome.reads; n++) {
        const exa_tensor *gradient = &h->exact[FIRST_TABLE_OUTPUT + outcome.read[n].table];
        if (gradient->type)
            add(gradient, AT(0, h->batch, h->head, outcome.read[n].entry), d_score * outcome.read[n].derivative);
    }
    return d_score * outcome.slope;
}

static Pair pair_at(const Head *h, const double *q, int64_t i, int64_t j) {
    if (!is_visible(h, i, j)) return (Pair){.score = -INFINITY};
    const exa_problem *p = &h->scene->problem;
    int64_t size = h->scene->recipe.head_size;
    double scale = p->has_scale ? p->scale : 1 / sqrt((double)size);
    Pair pair = {scale * dot(q, h->k + j * size, size), scale, dropout_gain(h, i, j), 0};
    if (p->softcap > 0) {
        double capped = tanh(pair.score / p->softcap);
        pair.score = p->softcap * capped, pair.slope *= 1 - capped * capped;
    }
    if (p->alibi.type) pair.score -= get(&p->alibi, AT(0, 0, h->batch, h->head)) * (double)llabs(i + h->offset - j);
    if (p->bias.type) pair.score += get(&p->bias, AT(h->batch, h->head, h->queries.start + i, j));
    if (!p->score) return pair;
    Outcome outcome;
    apply_function(h, i, j, pair.score, &outcome);
    pair.old_score = pair.score, pair.score = outcome.value;
    return pair;
}

// A key weighs as often as it is named. Returns the largest score of those that are.
static double count_names(const Head *h, int64_t token, Pair *pairs) {
    const exa_problem *p = &h->scene->problem;
    const Recipe *r = &h->scene->recipe;
    double *times = new_doubles(h->keys.count);
    for (int64_t n = 0; n < p->key_indices.shape[p->key_indices.rank - 1]; n++) {
        double index = get(&p->key_indices, AT(h->batch, token, h->head / (r->heads / r->kv_heads), n));
        if (index >= 0 && index < (double)h->keys.count) times[(int64_t)index]++;
    }
    double largest = -INFINITY;
    for (int64_t j = 0; j < h->keys.count; j++) {
        if (times[j / p->key_block] > 0) largest = fmax(largest, pairs[j].score);
        pairs[j].score += log(times[j / p->key_block]);
    }
    free(times);
    return largest;
}

static double nearest_bfloat16(double x) {
    int exponent = 0;
    double fraction = frexp(x, &exponent);
    return ldexp(nearbyint(ldexp(fraction, 8)), exponent - 8);
}

static void differentiate_row(const Head *h, Rows row, const double *q, const Pair *pairs, double sink, double lse) {
    const Scene *s = h->scene;
    int64_t size = s->recipe.head_size, value_size = s->recipe.value_size;
    // The backward pass trusts the rounded output that it is given, and so does this.
    double *d_out = gather(h, &s->gradients.d_out, h->head, row), *out = gather(h, &s->problem.out, h->head, row);
    for (int64_t c = 0; h->paired && c < value_size; c++) d_out[c] = nearest_bfloat16(d_out[c]);
    double delta = dot(d_out, out, value_size), *dq = new_doubles(size);
    if (s->gradients.d_lse.type) delta -= get(&s->gradients.d_lse, AT(0, h->batch, h->head, row.start));
    for (int64_t j = 0; j < h->keys.count; j++) {
        if (pairs[j].score == -INFINITY) continue;
        double weight = exp(pairs[j].score - lse);
        double d_score = weight * (pairs[j].gain * dot(d_out, h->v + j * value_size, value_size) - delta);
        if (s->problem.score)
            d_score = through_function(h, row.start - h->queries.start, j, pairs[j].old_score, d_score);
        add_scaled(dq, d_score * pairs[j].slope, h->k + j * size, size);
        add_scaled(h->dk + j * size, d_score * pairs[j].slope, q, size);
        add_scaled(h->dv + j * value_size, weight * pairs[j].gain, d_out, value_size);
        if (h->exact[D_BIAS].type) add(&h->exact[D_BIAS], AT(h->batch, h->head, row.start, j), d_score);
    }
    if (h->exact[D_SINKS].type) add(&h->exact[D_SINKS], AT(0, 0, 0, h->head), -exp(sink - lse) * delta);
    scatter(h, &h->exact[DQ], h->head, row, dq);
    free(d_out), free(out);
}

static void attend_row(const Head *h, int64_t i, Pair *pairs) {
    const exa_problem *p = &h->scene->problem;
    Rows row = {h->queries.start + i, 1};
    double *q = gather_input(h, &p->q, &p->q_scale, h->head, row);
    double sink = p->sinks.type ? get(&p->sinks, AT(0, 0, 0, h->head)) : -INFINITY, largest = sink;
    double row_max = -INFINITY;
    for (int64_t j = 0; j < h->keys.count; j++) pairs[j] = pair_at(h, q, i, j), row_max = fmax(row_max, pairs[j].score);
    if (p->key_indices.type) row_max = count_names(h, row.start, pairs);
    if (h->exact[ROW_MAX_OUTPUT].type) set(&h->exact[ROW_MAX_OUTPUT], AT(0, h->batch, h->head, row.start), row_max);
    for (int64_t j = 0; j < h->keys.count; j++) largest = fmax(largest, pairs[j].score);
    if (largest > -INFINITY) {
        double sum = exp(sink - largest);
        for (int64_t j = 0; j < h->keys.count; j++) sum += exp(pairs[j].score - largest);
        int64_t size = h->scene->recipe.value_size;
        double lse = largest + log(sum), *out = new_doubles(size);
        for (int64_t j = 0; j < h->keys.count; j++)
            if (pairs[j].score != -INFINITY)
                add_scaled(out, exp(pairs[j].score - lse) * pairs[j].gain, h->v + j * size, size);
        scatter(h, &h->exact[OUT], h->head, row, out);
        set(&h->exact[LSE], AT(0, h->batch, h->head, row.start), lse);
        if (h->exact[DQ].type) differentiate_row(h, row, q, pairs, sink, lse);
    }
    free(q);
}

static void attend_head(const Scene *s, const exa_tensor *exact, int64_t batch, int64_t head) {
    const exa_problem *p = &s->problem;
    Head h = {s, exact, batch, head, .queries = query_rows(s, batch), .keys = key_rows(s, batch)};
    h.offset = offset_of(s, batch), h.paired = multiplies_pairs(p);
    int64_t kv_head = head / (s->recipe.heads / s->recipe.kv_heads);
    h.k = gather_input(&h, &p->k, &p->k_scale, kv_head, h.keys), h.dk = new_doubles(h.keys.count * s->recipe.head_size);
    h.v = gather_input(&h, &p->v, &p->v_scale, kv_head, h.keys),
    h.dv = new_doubles(h.keys.count * s->recipe.value_size);
    Pair *pairs = calloc((size_t)h.keys.count + 1, sizeof *pairs);
    EXPECT(pairs);
    for (int64_t i = 0; i < h.queries.count; i++) attend_row(&h, i, pairs);
    if (exact[DK].type) scatter(&h, &exact[DK], kv_head, h.keys, h.dk), scatter(&h, &exact[DV], kv_head, h.keys, h.dv);
    else free(h.dk), free(h.dv);
    free(h.k), free(h.v), free(pairs);
}

static void expect_outputs(const Scene *s, bool with_gradients) {
    static const char *const names[] = {"out", "lse", "dq", "dk", "dv", "d_bias", "d_sinks", "row_max", "d_tables"};
    const Recipe *r = &s->recipe;
    exa_tensor exact[OUTPUT_COUNT] = {{0}};
    for (int32_t n = 0; n < OUTPUT_COUNT; n++) {
        bool is_by_row = n == LSE || n == ROW_MAX_OUTPUT;
        if (with_gradients || is_by_row || n == OUT) exact[n] = zeros_like(output_of(s, n));
        for (int64_t i = 0; is_by_row && i < count_elements(&exact[n]); i++) ((double *)exact[n].data)[i] = -INFINITY;
    }
    for (int64_t n = 0; n < r->batch * r->heads; n++) attend_head(s, exact, n / r->heads, n % r->heads);

    for (int32_t n = 0; n < OUTPUT_COUNT; n++) {
        const exa_tensor *t = output_of(s, n);
        if (!exact[n].type) continue;
        // The later gradients sum rows whose terms cancel, so their errors add up while their values need not.
        double rows =
            n >= D_BIAS ? (double)(r->batch * r->heads * r->queries) / (double)max64(count_elements(t), 1) : 1;
        bool sums_rounded_weights = n != LSE && n < D_BIAS && multiplies_pairs(&s->problem);
        double weights = sums_rounded_weights ? rounding_step(EXA_BFLOAT16) / 2 : 0;
        expect_close(names[min32(n, FIRST_TABLE_OUTPUT)], t, &exact[n],
                     2e-5 * sqrt(fmax(rows, 1)) + rounding_step(t->type) + weights);
    }
}

void expect_reference(const Scene *s) { expect_outputs(s, true); }
void expect_forward_reference(const Scene *s) { expect_outputs(s, false); }
