#include "explain/traffic.h"

#include "core/visible.h"
#include "schedule/tiles.h"

enum {
    MOST_SAMPLES = 512, // of a sequence's tiles; those between two samples are like them
    // Trips of the score matrix. Forward: scores and weights, each written and read. Backward: the weights read twice,
    // their gradient written and read, and the scores' gradient written once and read twice.
    STANDARD_FORWARD_TRIPS = 4,
    STANDARD_BACKWARD_TRIPS = 7,
};

static bool depends_on_values(const Problem *p) {
    return p->packed || present(&p->q_lengths) || present(&p->kv_lengths) || present(&p->sequence_offsets) ||
           present(&p->key_start) || present(&p->key_end) || present(&p->mask) || present(&p->tile_mask.tiles) ||
           is_indexed(p);
}

// The sum of clamp(i, 0, most) over all i below `end`.
static double sum_of_clamped(double end, double most) {
    double rising = fmin(fmax(end, 0), most);
    return rising * (rising - 1) / 2 + (fmax(end, most) - most) * most;
}

// Lists count as full.
static double count_pairs(const Problem *p, const Sequence *s) {
    if (is_indexed(p)) return (double)s->queries * p->index_count * min32(p->key_block, s->keys);
    double below_high = sum_of_clamped((double)s->queries + s->high, s->keys) - sum_of_clamped(s->high, s->keys);
    double below_low = sum_of_clamped((double)s->queries + s->low, s->keys) - sum_of_clamped(s->low, s->keys);
    return below_high - below_low;
}

static int32_t held_tokens(const Sequence *s, const Traversal *traversal) {
    return traversal->tiles_keys ? s->keys : s->queries;
}

// The streamed tokens that some held ones meet, in whole steps.
static double tokens_met(const Sequence *s, const Traversal *traversal, int64_t first, int64_t count) {
    Range held = {(int32_t)max64(first, 0), (int32_t)min64(first + count, held_tokens(s, traversal))};
    if (held.end <= held.begin) return 0;
    Range steps =
        blocks_of(traversal->tiles_keys ? rows_of_any(s, held) : keys_of_any(s, held), traversal->step_tokens);
    double step = traversal->step_tokens;
    return fmin(steps.end * step, traversal->tiles_keys ? s->queries : s->keys) - steps.begin * step;
}

static double tokens_in_use(const Sequence *s, bool tiles_keys) {
    return tokens_met(s, &(Traversal){.tiles_keys = tiles_keys, .step_tokens = 1}, 0, EXA_MAX_LENGTH);
}

static double keys_in_use(const Problem *p, const Sequence *s) {
    return is_indexed(p) ? fmin(tokens_in_use(s, false), count_pairs(p, s)) : tokens_in_use(s, false);
}

// Sums that over the tiles of a sequence, but for those that meet at most `kept` tokens together with the tile before.
static double count_visits(const Sequence *s, const Traversal *traversal, double tile_tokens, double kept) {
    int64_t tile = (int64_t)fmax(fmin(tile_tokens, held_tokens(s, traversal)), 1);
    int64_t tiles = ceil_div(held_tokens(s, traversal), tile), samples = min64(tiles, MOST_SAMPLES);
    double visits = 0;
    for (int64_t sample = 0; sample < samples; sample++) {
        int64_t first = (2 * sample + 1) * tiles / (2 * samples) * tile;
        if (tokens_met(s, traversal, first - tile, 2 * tile) > kept)
            visits += tokens_met(s, traversal, first, tile) * (double)tiles / (double)samples;
    }
    return visits;
}

static double row_bytes(const View *view, int32_t columns) {
    return present(view) ? (double)columns * type_bytes(view->type) : 0;
}

// Scales count only where a row has several.
static double cached_row_bytes(const View *view, int32_t columns, const Scales *scales) {
    int32_t blocks =
        scales->view.stride[ROW] && scales->column_shift ? (int32_t)ceil_div(columns, 1 << scales->column_shift) : 0;
    return row_bytes(view, columns) + ldexp(row_bytes(&scales->view, blocks), -scales->shift);
}

static double index_bytes(const Account *account) {
    const Problem *p = account->problem;
    const int64_t *stride = p->key_indices.stride;
    double lists = (double)(stride[BATCH] || p->packed ? p->batch : 1) * (stride[HEAD] ? p->kv_heads : 1);
    return lists * account->sequence.queries * row_bytes(&p->key_indices, p->index_count);
}

// Of a tensor that broadcasts to the scores.
static double own_bytes(const Account *account, const View *view) {
    const Problem *p = account->problem;
    const int64_t *stride = view->stride;
    double sequences = stride[BATCH] || (p->packed && stride[ROW]) ? p->batch : 1;
    return sequences * (stride[HEAD] ? p->heads : 1) * (stride[ROW] ? account->sequence.queries : 1) *
           row_bytes(view, stride[COLUMN] ? account->sequence.keys : 1);
}

static double least_bytes(const Account *account) {
    const Problem *p = account->problem;
    const Sequence *s = &account->sequence;
    double query = account->query_bytes + row_bytes(&p->out, p->value_size) + row_bytes(&p->lse, 1) +
                   row_bytes(&p->d_lse, 1) + row_bytes(&p->dq, p->head_size);
    double key_gradients = row_bytes(&p->dk, p->head_size) + row_bytes(&p->dv, p->value_size);
    double key_head = account->key_bytes * keys_in_use(p, s) + key_gradients * s->keys;
    return p->batch * (query * s->queries * p->heads + key_head * p->kv_heads) + account->bias_bytes +
           own_bytes(account, &p->mask) + own_bytes(account, &p->d_bias) + index_bytes(account);
}

Account exa_open_account(const Problem *p, exa_explanation *explanation) {
    Account account = {.problem = p, .sequence = typical_sequence(p), .explanation = explanation};
    const Sequence *s = &account.sequence;
    account.key_bytes =
        cached_row_bytes(&p->k, p->k_columns, &p->k_scale) + row_bytes(&p->k_tail, p->head_size - p->k_columns);
    if (!values_lie_in_keys(p))
        account.key_bytes +=
            cached_row_bytes(&p->v, p->v_columns, &p->v_scale) + row_bytes(&p->v_tail, p->value_size - p->v_columns);
    account.query_bytes = row_bytes(&p->q, p->head_size) + row_bytes(&p->d_out, p->value_size);
    double planes = (double)p->batch * p->heads, pairs = count_pairs(p, s), scores = (double)s->queries * s->keys;
    if (p->bias.stride[ROW] && p->bias.stride[COLUMN])
        account.bias_bytes = own_bytes(&account, &p->bias) * pairs / fmax(scores, 1);

    double columns = p->backward ? 3.0 * p->head_size + 2.0 * p->value_size : (double)p->head_size + p->value_size;
    double trips = p->backward ? STANDARD_BACKWARD_TRIPS : STANDARD_FORWARD_TRIPS;
    explanation->operations = 2 * planes * pairs * columns;
    explanation->least_bytes = explanation->memory_bytes = explanation->l2_bytes = least_bytes(&account);
    explanation->standard_bytes = explanation->least_bytes + trips * planes * scores * type_bytes(p->type);
    explanation->assumes_values = depends_on_values(p);
    return account;
}

// Tiles that add to sums in turn wait for one another, and so their wave breaks into convoys. Under a mask that slants
// they also end apart, by a step for each head of their group. These figures are fitted to a Hopper card's counters.
static double convoy_size(double sharers, bool slants, double group) {
    return slants ? fmin(sharers, 5.3 * sqrt(sharers) / group) : sharers * 2 / 3;
}

// Tiles that start together walk in step, so such a wave fetches each token from memory once for all of them. The next
// wave finds the token again only if all that the two waves meet fits the cache.
static double fetched_tokens(const Sequence *s, const Traversal *traversal, double group) {
    double room = traversal->cache_bytes / (traversal->load_bytes + traversal->sum_bytes),
           kept = room / traversal->units;
    double sharers = fmax(traversal->workers / traversal->units, 1) / traversal->readers, tile = traversal->tile_tokens;
    // Under a mask that slants, every other wave starts staggered, each tile a tile's length behind the one before.
    bool slants = s->high < s->keys || s->low > 1 - s->queries;
    bool drifts = slants && sharers > 1 && traversal->workers * tile / traversal->readers > room;
    bool in_turn = traversal->sums_in_l2 && traversal->sum_bytes > 0;
    if (in_turn) sharers = fmax(convoy_size(fmin(sharers, held_tokens(s, traversal) / tile), slants, group), 1);
    double fetched = count_visits(s, traversal, tile * fmax(sharers, 1), kept) / fmin(sharers, 1);
    if (drifts && !in_turn) fetched = (fetched + count_visits(s, traversal, tile, kept)) / 2;
    return fmax(fetched, tokens_in_use(s, traversal->tiles_keys));
}

static void count_bias(const Account *account, const Traversal *traversal, double visits) {
    const Problem *p = account->problem;
    if (account->bias_bytes == 0) return;
    double held = fmin(traversal->tile_tokens, held_tokens(&account->sequence, traversal));
    double read = (double)p->batch * p->heads * visits * held * type_bytes(p->bias.type);
    double more = fmax(read - (traversal->loads_again ? 0 : account->bias_bytes), 0);
    account->explanation->l2_bytes += more;
    if (account->bias_bytes > traversal->cache_bytes) account->explanation->memory_bytes += more;
}

void exa_count_traversal(Account *account, const Traversal *traversal) {
    const Sequence *s = &account->sequence;
    double units = (double)account->problem->batch * account->problem->kv_heads;
    double visits = count_visits(s, traversal, traversal->tile_tokens, 0);
    double group = (double)account->problem->heads / account->problem->kv_heads;
    double once = tokens_in_use(s, traversal->tiles_keys), fetched = fetched_tokens(s, traversal, group);
    if (is_indexed(account->problem)) { // lists fall at random on a cache that holds a share of the keys
        visits = count_pairs(account->problem, s), once = keys_in_use(account->problem, s);
        double room = traversal->cache_bytes / traversal->units / (traversal->load_bytes + traversal->sum_bytes);
        fetched = once + (visits - once) * fmax(1 - room / fmax(once, 1), 0);
    }
    double counted =
        once * ((traversal->loads_again ? 0 : traversal->load_bytes) + traversal->sums_in_place * traversal->sum_bytes);
    double l2 =
        visits * traversal->readers * (traversal->load_bytes + (traversal->sums_in_l2 ? 1 : 2) * traversal->sum_bytes);
    // A sum is written at every fetch, and read at all but the first.
    double memory = fetched * traversal->load_bytes + (2 * fetched - once) * traversal->sum_bytes;
    account->explanation->l2_bytes += units * (l2 - counted);
    account->explanation->memory_bytes += units * (memory - counted);
    exa_count_bytes(account, units * traversal->tile_bytes * held_tokens(s, traversal));
    count_bias(account, traversal, visits);
    account->tile_operations += units * visits * traversal->readers * traversal->operations;
}

void exa_count_bytes(const Account *account, double bytes) {
    account->explanation->memory_bytes += bytes, account->explanation->l2_bytes += bytes;
}

void exa_close_account(const Account *account, Rates rates) {
    exa_explanation *e = account->explanation;
    // Sampled tiles can miss the few that a narrow window leaves at work.
    e->memory_bytes = fmax(e->memory_bytes, e->least_bytes), e->l2_bytes = fmax(e->l2_bytes, e->memory_bytes);
    e->arithmetic_seconds = fmax(e->operations, account->tile_operations) / rates.operations;
    e->memory_seconds = e->memory_bytes / rates.memory_bytes;
    e->l2_seconds = e->l2_bytes / rates.l2_bytes;
    if (e->arithmetic_seconds >= fmax(e->memory_seconds, e->l2_seconds)) e->limit = EXA_LIMIT_ARITHMETIC;
    else e->limit = e->memory_seconds >= e->l2_seconds ? EXA_LIMIT_MEMORY : EXA_LIMIT_L2;
}
