#include "cpu/lists.h"

enum { DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

static bool is_sorted(const int32_t *keys, int32_t count) {
    for (int32_t i = 1; i < count; i++)
        if (keys[i] < keys[i - 1]) return false;
    return true;
}

// A radix sort of keys below `end`. There is room for as many after them.
static void sort_keys(int32_t *keys, int32_t count, int32_t end) {
    int32_t *from = keys, *to = keys + count;
    for (int32_t shift = 0; shift < 32 && (end - 1) >> shift; shift += DIGIT_BITS) {
        int32_t starts[DIGITS + 1] = {0}, *emptied = from;
        for (int32_t i = 0; i < count; i++) starts[(from[i] >> shift) % DIGITS + 1]++;
        for (int32_t digit = 1; digit < DIGITS; digit++) starts[digit] += starts[digit - 1];
        for (int32_t i = 0; i < count; i++) to[starts[(from[i] >> shift) % DIGITS]++] = from[i];
        from = to, to = emptied;
    }
    if (from != keys) memcpy(keys, from, (size_t)count * sizeof *keys);
}

int32_t exa_list_keys(const Problem *p, const Task *task, int32_t row, int32_t *list) {
    const Sequence *s = &task->sequence;
    Range seen = keys_of_row(p, s, task->batch, row), picks = intersect(task->keys, (Range){0, longest_walk(p)});
    if (is_empty(seen) || is_empty(picks)) return 0;
    int32_t count = 0, block = p->key_block;
    for (int32_t column = picks.begin / block; column * block < picks.end; column++) {
        int32_t first = first_named_key(p, task->batch, task->kv_head, s->q_start + row, column);
        if (first < 0) continue;
        Range part = intersect((Range){picks.begin - column * block, picks.end - column * block}, (Range){0, block});
        Range keys = intersect((Range){first + part.begin, first + part.end}, seen);
        for (int32_t key = keys.begin; key < keys.end; key++) list[count++] = key;
    }
    if (p->backward && !is_sorted(list, count)) sort_keys(list, count, seen.end);
    return count;
}
