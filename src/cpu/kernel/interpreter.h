// Runs a score function's programs on a chunk of a tile. Each instruction is one pass over the chunk, which is small
// enough for a few values to stay in L1, and large enough to hide the dispatch.
#ifndef EXA_CPU_KERNEL_INTERPRETER_H
#define EXA_CPU_KERNEL_INTERPRETER_H

#include "core/score.h"
#include "cpu/kernel/arithmetic.h"
#include "cpu/kernel/panel.h"

enum { CHUNK_KEYS = 32, CHUNK_FLOATS = CHUNK_KEYS * PANEL_ROWS };

typedef int32_t __attribute__((may_alias)) Bits; // of a float or an integer

// A value for each score of a chunk, in a line of rows for each key. What follows the row alone has a pitch of 0, and
// is computed once. What follows the distance has a pitch of -1.
typedef struct {
    const float *data;
    int64_t pitch;
} Lines;

typedef struct {
    const Score *score;
    const Panel *panel;
    Range keys;   // or places in the panel's list
    float *rooms; // from take_rooms
} Chunk;

// A room holds a value. Beside those of the slots, one holds THE_PREVIOUS, one the result in the making, and one a
// lookup's entries.
enum { ENTRY_ROOM, SPARE_ROOM, PREVIOUS_ROOM, FIRST_SLOT_ROOM };

static float *take_rooms(const Problem *p, Arena *arena) {
    return p->score ? take_floats(arena, FIRST_SLOT_ROOM + p->score->slots, CHUNK_FLOATS) : NULL;
}

static float *room_at(const Chunk *chunk, int64_t room) { return chunk->rooms + room * CHUNK_FLOATS; }

static Range first_chunk(Range keys) { return (Range){keys.begin, min32(keys.begin + CHUNK_KEYS, keys.end)}; }

// Runs the statement after it for each `chunk` of a tile's keys, which starts at `at` in the tile's matrices.
#define FOR_CHUNKS(chunk, all, at)                                                                                     \
    for (int64_t at = ((chunk).keys = first_chunk(all), 0); !is_empty((chunk).keys);                                   \
         (at) += CHUNK_FLOATS, (chunk).keys = first_chunk((Range){(chunk).keys.end, (all).end}))

// Likewise for each vector of so many lines.
#define FOR_LINES(panel, count)                                                                                        \
    for (int64_t row = 0, rows = (panel)->rows, last = (count); row < rows; row += LANES)                              \
    UNROLLED_BY_4 for (int64_t line = 0; line < last; line++)

INLINE Floats vector_of(Lines x, int64_t line, int64_t row) { return load(x.data + line * x.pitch + row); }
static int32_t count_lines(const Chunk *chunk, bool by_key) { return by_key ? length_of(chunk->keys) : 1; }
static Lines lines_in(const float *room, bool by_key) { return (Lines){room, by_key ? PANEL_ROWS : 0}; }
INLINE Floats splat_bits(uint32_t bits) { return (Floats)(bits + (Words){0}); }

static void copy_lines(const Chunk *chunk, Lines from, float *to) {
    FOR_LINES(chunk->panel, length_of(chunk->keys)) store(to + line * PANEL_ROWS + row, vector_of(from, line, row));
}

static Lines fill_line(uint32_t bits, float *to) {
    for (int32_t row = 0; row < PANEL_ROWS; row += LANES) store(to + row, splat_bits(bits));
    return lines_in(to, false);
}

static Lines broadcast_by_key(const Chunk *chunk, const uint32_t values[CHUNK_KEYS], float *to) {
    FOR_LINES(chunk->panel, length_of(chunk->keys)) store(to + line * PANEL_ROWS + row, splat_bits(values[line]));
    return lines_in(to, true);
}

// Of the panel's first row.
static Site site_of(const Chunk *chunk, int32_t line) {
    const Panel *panel = chunk->panel;
    return (Site){panel->batch,
                  panel->head,
                  panel->first_row,
                  key_at(panel->list, chunk->keys.begin + line),
                  panel->first_token - panel->first_row,
                  panel->k_start};
}

static Lines find_places(const Chunk *chunk, uint32_t operation, float *to) {
    const Panel *panel = chunk->panel;
    if (operation == EXA_OP_KEY || operation == EXA_OP_KEY_TOKEN) {
        uint32_t keys[CHUNK_KEYS];
        for (int32_t line = 0; line < length_of(chunk->keys); line++)
            keys[line] = (uint32_t)place_at(site_of(chunk, line), operation);
        return broadcast_by_key(chunk, keys, to);
    }
    int32_t first = place_at(site_of(chunk, 0), operation), by_head = operation == EXA_OP_HEAD;
    int32_t by_token = operation == EXA_OP_QUERY || operation == EXA_OP_QUERY_TOKEN;
    Bits *places = (Bits *)to;
    for (int32_t head = 0; head < panel->heads; head++, places += panel->tokens)
        for (int32_t token = 0; token < panel->tokens; token++)
            places[token] = first + by_head * head + by_token * token;
    return lines_in(to, false);
}

// The clamped index of each score. Only a lookup ALONG_VALUE reads `values`.
static Lines find_entries(const Chunk *chunk, const Lookup *lookup, Lines values) {
    const Panel *panel = chunk->panel;
    float *to = room_at(chunk, ENTRY_ROOM);
    bool by_value = lookup->along == ALONG_VALUE, by_key = by_value ? values.pitch : lookup->along >= ALONG_KEY;
    uint32_t firsts[CHUNK_KEYS], tokens = lookup->along & ALONG_QUERY ? ~0U : 0;
    Ints highest = lookup->entries - 1 + (Ints){0};
    for (int32_t line = 0; !by_value && line < count_lines(chunk, by_key); line++)
        firsts[line] = (uint32_t)lookup_index(lookup, site_of(chunk, line), 0);
    FOR_LINES(panel, count_lines(chunk, by_key)) {
        Ints index = by_value ? (Ints)vector_of(values, line, row)
                              : (Ints)(firsts[line] + ((Words)load(panel->token_of + row) & tokens));
        store(to + line * PANEL_ROWS + row, (Floats)(choose_integers(index < highest, index, highest) & (index > 0)));
    }
    return lines_in(to, by_key);
}

static Lines gather_entries(const Chunk *chunk, const Lookup *lookup, Lines entries, float *to) {
    const Panel *panel = chunk->panel;
    const int64_t stride = lookup->table.stride[COLUMN], end = (int64_t)count_lines(chunk, entries.pitch) * PANEL_ROWS;
    const int64_t run = lookup->table.stride[HEAD] ? panel->tokens : panel->rows;
    for (int32_t row = 0; row < panel->rows; row += (int32_t)run) {
        const Bits *table = (const Bits *)element(&lookup->table, panel->batch, head_of(panel, row), 0, 0);
        for (int64_t line = row; line < end; line += PANEL_ROWS)
            UNROLLED_BY_4 for (int64_t at = line; at < line + run; at++) {
                ((Bits *)to)[at] = table[((const Bits *)entries.data)[at] * stride];
            }
    }
    return lines_in(to, entries.pitch);
}

// Whether the chunk's rows and keys both count up by one, under one head.
static bool is_rectangle(const Chunk *chunk) { return chunk->panel->heads == 1 && !chunk->panel->list; }

static Lines read_table(const Chunk *chunk, const Lookup *lookup, Lines values, float *to) {
    const Panel *panel = chunk->panel;
    int32_t last = length_of(chunk->keys) - 1;
    bool by_key_alone = lookup->along == ALONG_KEY || (lookup->along == ALONG_DISTANCE && panel->tokens == 1);
    if (by_key_alone && (panel->heads == 1 || !lookup->table.stride[HEAD])) {
        uint32_t found[CHUNK_KEYS];
        for (int32_t line = 0; line <= last; line++) found[line] = look_up(lookup, site_of(chunk, line), 0);
        return broadcast_by_key(chunk, found, to);
    }
    if (lookup->along == ALONG_NOTHING && panel->heads == 1)
        return fill_line(look_up(lookup, site_of(chunk, 0), 0), to);
    if (!(lookup->along & ALONG_QUERY) || !is_rectangle(chunk))
        return gather_entries(chunk, lookup, find_entries(chunk, lookup, values), to);

    // The entries are consecutive, so they are read where they lie unless some are clamped.
    int32_t behind = lookup->along == ALONG_DISTANCE ? last : 0, count = behind + (int32_t)round_up(panel->rows, LANES);
    int64_t first = lookup_index(lookup, site_of(chunk, last), 0), stride = lookup->table.stride[COLUMN];
    const float *table = (const float *)element(&lookup->table, panel->batch, panel->head, 0, 0), *run = to;
    if (stride == 1 && first >= 0 && first + count <= lookup->entries) run = table + first;
    else
        for (int32_t i = 0; i < count; i++)
            ((Bits *)to)[i] = ((const Bits *)table)[clamp(first + i, 0, lookup->entries - 1) * stride];
    return (Lines){run + behind, lookup->along == ALONG_DISTANCE ? -1 : 0};
}

// The twin of EACH_OPERATION. The operands are x, y and z as floats, m and n as integers, and a and b as words.
#define EACH_VECTOR_OPERATION(DO)                                                                                      \
    DO(COPY, a)                                                                                                        \
    DO(ADD, x + y)                                                                                                     \
    DO(SUBTRACT, x - y)                                                                                                \
    DO(MULTIPLY, (x * y))                                                                                              \
    DO(DIVIDE, x / y)                                                                                                  \
    DO(MINIMUM, choose(is_nan(x), x, smaller(x, y)))                                                                   \
    DO(MAXIMUM, choose(is_nan(x), x, larger(x, y)))                                                                    \
    DO(LESS, (x < y) & 1)                                                                                              \
    DO(LESS_EQUAL, (x <= y) & 1)                                                                                       \
    DO(EQUAL, (x == y) & 1)                                                                                            \
    DO(FLOOR, floors(x))                                                                                               \
    DO(SQRT, square_roots(x))                                                                                          \
    DO(EXP, any_exponential(x))                                                                                        \
    DO(LOG, logarithms(x))                                                                                             \
    DO(TANH, tangents_hyperbolic(x))                                                                                   \
    DO(SIGMOID, 1 / (1 + any_exponential(-x)))                                                                         \
    DO(SIN, waves(x, false))                                                                                           \
    DO(COS, waves(x, true))                                                                                            \
    DO(TO_INTEGER, as_integers(x))                                                                                     \
    DO(TO_FLOAT, as_floats(m))                                                                                         \
    DO(ADD_INTEGERS, a + b)                                                                                            \
    DO(SUBTRACT_INTEGERS, a - b)                                                                                       \
    DO(MULTIPLY_INTEGERS, (a * b))                                                                                     \
    DO(FLOOR_DIVIDE, floor_quotients(m, n))                                                                            \
    DO(MINIMUM_OF_INTEGERS, choose(m < n, x, y))                                                                       \
    DO(MAXIMUM_OF_INTEGERS, choose(m > n, x, y))                                                                       \
    DO(LESS_INTEGER, (m < n) & 1)                                                                                      \
    DO(LESS_EQUAL_INTEGER, (m <= n) & 1)                                                                               \
    DO(EQUAL_INTEGERS, (m == n) & 1)                                                                                   \
    DO(AND, (a & b))                                                                                                   \
    DO(OR, a | b)                                                                                                      \
    DO(XOR, a ^ b)                                                                                                     \
    DO(SELECT, choose((Ints)z != 0, x, y))

#define RUN_PASS(name, result)                                                                                         \
    case name##_CODE:                                                                                                  \
        FOR_LINES(panel, count) {                                                                                      \
            __attribute__((unused)) Floats x = vector_of(first, line, row), y = vector_of(second, line, row),          \
                                           z = vector_of(third, line, row);                                            \
            __attribute__((unused)) Ints m = (Ints)x, n = (Ints)y;                                                     \
            __attribute__((unused)) Words a = (Words)x, b = (Words)y;                                                  \
            store(to + line * PANEL_ROWS + row, (Floats)(result));                                                     \
        }                                                                                                              \
        break;

static __attribute__((noinline)) void run_pass(Code code, const Panel *panel, int32_t count, Lines first, Lines second,
                                               Lines third, float *to) {
    switch (code) {
        EACH_VECTOR_OPERATION(RUN_PASS)
    case LOOKUP_CODE:
    case PLACE_CODE: break;
    }
}

// Leaves the first result in `result`, which may be `scores`. The second lasts until the chunk's next program.
static Lines interpret(const Chunk *chunk, Program program, const float *scores, float *result) {
    const Score *score = chunk->score;
    _Alignas(CACHE_LINE) float constant[PANEL_ROWS];
    float *rooms[FIRST_SLOT_ROOM + MOST_SLOTS];
    Lines values[NOWHERE + 1];
    for (int32_t room = 0; room < FIRST_SLOT_ROOM + score->slots; room++) rooms[room] = room_at(chunk, room);
    values[THE_SCORE] = values[THE_PREVIOUS] = lines_in(scores, true);
    for (int32_t n = program.first; n < program.end; n++) {
        Instruction now = score->instructions[n];
        values[THE_CONSTANT] = values[NOWHERE] = fill_line(now.constant, constant);
        Lines a = values[now.a], b = values[now.b], c = values[now.c], value;
        // A result never overwrites an operand of another pitch: it fills the spare room, and then trades rooms.
        float *to = rooms[SPARE_ROOM], **home = &rooms[now.to == NOWHERE ? PREVIOUS_ROOM : FIRST_SLOT_ROOM + now.to];
        rooms[SPARE_ROOM] = *home, *home = to;
        if (now.code == LOOKUP_CODE) {
            value = read_table(chunk, &score->lookups[now.constant], a, to);
        } else if (now.code == PLACE_CODE) {
            value = find_places(chunk, now.constant, to);
        } else {
            bool by_key = a.pitch || b.pitch || c.pitch;
            if (by_key && n == program.end - 1) to = result;
            run_pass(now.code, chunk->panel, count_lines(chunk, by_key), a, b, c, to);
            value = lines_in(to, by_key);
        }
        values[now.to] = values[THE_PREVIOUS] = value;
    }
    if (values[THE_PREVIOUS].data != result) copy_lines(chunk, values[THE_PREVIOUS], result);
    return program.second == NOWHERE ? lines_in(NULL, false) : values[program.second];
}

#endif
