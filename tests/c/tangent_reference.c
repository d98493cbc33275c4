// The reference knows no formula for a tangent. It runs both passes on complex numbers, and a tiny imaginary step
// leaves the derivative in each result's imaginary part, with no difference to take.
#include "tangent_reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef double complex Number;
#include "vectors.h"

// One head of one sequence, with its keys, values and their gradients as dense rows.
typedef struct {
    const Scene *scene;
    const exa_tangents *tangents;
    const Results *results;
    Number step;
    int64_t batch, head, offset;
    Rows queries, keys;
    Number *k, *v, *dk, *dv, *weights;
    bool *visible;
} Head;

static void *new_zeros(int64_t count, size_t bytes) {
    void *zeros = calloc((size_t)count + 1, bytes);
    EXPECT(zeros);
    return zeros;
}

static Number moved(const Head *h, const exa_tensor *t, const exa_tensor *tangent, Index at) {
    return (t->type ? get(t, at) : 0) + (tangent && tangent->type ? h->step * get(tangent, at) : 0);
}

static Number *gather(const Head *h, const exa_tensor *t, const exa_tensor *tangent, int64_t head, Rows rows) {
    int64_t columns = t->shape[t->rank - 1];
    Number *numbers = new_zeros(rows.count * columns, sizeof(Number));
    for (int64_t n = 0; n < rows.count * columns; n++)
        numbers[n] = moved(h, t, tangent,
                           laid_out(h->scene->problem.layout, h->batch, rows.start + n / columns, head, n % columns));
    return numbers;
}

static void add_result(const Head *h, int32_t result, Index at, Number x) {
    add(&h->results->real[result], at, creal(x));
    add(&h->results->imaginary[result], at, cimag(x));
}

// Adds the numbers to a result, and frees them.
static void scatter(const Head *h, int32_t result, int64_t head, Rows rows, Number *numbers) {
    const exa_tensor *t = &h->results->real[result];
    int64_t columns = t->shape[t->rank - 1];
    for (int64_t n = 0; n < rows.count * columns; n++)
        add_result(h, result, laid_out(h->scene->problem.layout, h->batch, rows.start + n / columns, head, n % columns),
                   numbers[n]);
    free(numbers);
}

static double scale_of(const Scene *s) {
    return s->problem.has_scale ? s->problem.scale : 1 / sqrt((double)s->recipe.head_size);
}

// A huge bias absorbs the score, as it does in float32, but not the score's tangent.
static Number score_of(const Head *h, const Number *q, int64_t i, int64_t j) {
    const exa_problem *p = &h->scene->problem;
    int64_t size = h->scene->recipe.head_size;
    Number score = scale_of(h->scene) * dot(q, h->k + j * size, size);
    if (p->alibi.type) score -= get(&p->alibi, AT(0, 0, h->batch, h->head)) * (double)llabs(i + h->offset - j);
    Number bias = moved(h, &p->bias, &h->tangents->bias, AT(h->batch, h->head, h->queries.start + i, j));
    return fabs(creal(bias)) > 1e6 ? (float)creal(score + bias) + I * cimag(score + bias) : score + bias;
}

// Returns the LSE.
static Number find_weights(const Head *h, const Number *q, int64_t i) {
    const exa_problem *p = &h->scene->problem;
    double sink = p->sinks.type ? get(&p->sinks, AT(0, 0, 0, h->head)) : -INFINITY, largest = sink;
    find_visible_keys(h->scene, h->batch, h->head, i, h->visible);
    for (int64_t j = 0; j < h->keys.count; j++) {
        h->visible[j] &= !p->bias.type || get(&p->bias, AT(h->batch, h->head, h->queries.start + i, j)) != -INFINITY;
        if (h->visible[j]) h->weights[j] = score_of(h, q, i, j), largest = fmax(largest, creal(h->weights[j]));
    }
    if (sink == -INFINITY && !memchr(h->visible, true, (size_t)h->keys.count)) return 0;
    Number sum = exp(sink - largest);
    for (int64_t j = 0; j < h->keys.count; j++)
        if (h->visible[j]) h->weights[j] = cexp(h->weights[j] - largest), sum += h->weights[j];
    for (int64_t j = 0; j < h->keys.count; j++)
        if (h->visible[j]) h->weights[j] /= sum;
    return largest + clog(sum);
}

static void attend_row(const Head *h, int64_t i) {
    const Scene *s = h->scene;
    const int64_t size = s->recipe.head_size, value_size = s->recipe.value_size;
    Rows row = {h->queries.start + i, 1};
    Number *q = gather(h, &s->problem.q, &h->tangents->q, h->head, row);
    Number *d_out = gather(h, &s->gradients.d_out, NULL, h->head, row);
    Number *out = new_zeros(value_size, sizeof(Number)), *dq = new_zeros(size, sizeof(Number));
    add_result(h, LSE, AT(0, h->batch, h->head, row.start), find_weights(h, q, i));
    for (int64_t j = 0; j < h->keys.count; j++)
        if (h->visible[j]) add_scaled(out, h->weights[j], h->v + j * value_size, value_size);
    Number delta =
        dot(d_out, out, value_size) - moved(h, &s->gradients.d_lse, NULL, AT(0, h->batch, h->head, row.start));
    for (int64_t j = 0; j < h->keys.count; j++) {
        if (!h->visible[j]) continue;
        Number d_score = h->weights[j] * (dot(d_out, h->v + j * value_size, value_size) - delta);
        add_scaled(dq, d_score * scale_of(s), h->k + j * size, size);
        add_scaled(h->dk + j * size, d_score * scale_of(s), q, size);
        add_scaled(h->dv + j * value_size, h->weights[j], d_out, value_size);
        if (s->gradients.d_bias.type) add_result(h, D_BIAS, AT(h->batch, h->head, row.start, j), d_score);
    }
    scatter(h, OUT, h->head, row, out), scatter(h, DQ, h->head, row, dq);
    free(q), free(d_out);
}

static void attend_head(Head h) {
    const Scene *s = h.scene;
    int64_t kv_head = h.head / (s->recipe.heads / s->recipe.kv_heads);
    h.queries = query_rows(s, h.batch), h.keys = key_rows(s, h.batch), h.offset = offset_of(s, h.batch);
    h.k = gather(&h, &s->problem.k, &h.tangents->k, kv_head, h.keys);
    h.v = gather(&h, &s->problem.v, &h.tangents->v, kv_head, h.keys);
    h.dk = new_zeros(h.keys.count * s->recipe.head_size, sizeof(Number));
    h.dv = new_zeros(h.keys.count * s->recipe.value_size, sizeof(Number));
    h.weights = new_zeros(h.keys.count, sizeof(Number)), h.visible = new_zeros(h.keys.count, sizeof(bool));
    for (int64_t i = 0; i < h.queries.count; i++) attend_row(&h, i);
    scatter(&h, DK, kv_head, h.keys, h.dk), scatter(&h, DV, kv_head, h.keys, h.dv);
    free(h.k), free(h.v), free(h.weights), free(h.visible);
}

Results attend_at(const Scene *s, const exa_tangents *tangents, double complex step) {
    Results results;
    for (int32_t n = 0; n < RESULT_COUNT; n++)
        results.real[n] = zeros_like(output_of(s, n)), results.imaginary[n] = zeros_like(output_of(s, n));
    for (int64_t n = 0, heads = s->recipe.heads; n < s->recipe.batch * heads; n++)
        attend_head((Head){s, tangents, &results, step, .batch = n / heads, .head = n % heads});
    return results;
}

Results differentiate(const Scene *s, const exa_tangents *tangents) {
    const double step = 0x1p-200;
    Results results = attend_at(s, tangents, step * I);
    for (const exa_tensor *t = results.imaginary; t < results.imaginary + RESULT_COUNT; t++)
        for (int64_t n = 0; n < count_elements(t); n++) ((double *)t->data)[n] /= step;
    return results;
}
