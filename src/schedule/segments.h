// Under batch invariance a row's keys are summed in fixed segments, which are folded into one another from the last one
// down. A tile that runs whole folds as it goes. One that is split gives each split a segment, and the combine kernel
// folds them with the same arithmetic. So no cut changes a bit.
//
// Segments grow with their place, four to each doubling: a short sequence has enough of them, and a long one few.
#ifndef EXA_SCHEDULE_SEGMENTS_H
#define EXA_SCHEDULE_SEGMENTS_H

#include "core/visible.h"

enum { SHORTEST_SEGMENT = 1024 };

SHARED bool sums_in_segments(const Problem *p) { return p->batch_invariant && !p->backward; }

// float32 results promise more.
SHARED int32_t longest_segment(int32_t type) { return type == EXA_FLOAT32 ? SEGMENT_TERMS / 4 : SEGMENT_TERMS; }

SHARED int32_t most_doublings(int32_t type) { return highest_bit(longest_segment(type) / SHORTEST_SEGMENT); }

SHARED int32_t segment_of_key(int32_t type, uint32_t key) {
    int32_t doublings = min32(highest_bit(key / SHORTEST_SEGMENT | 4) - 2, most_doublings(type));
    return 4 * doublings + (int32_t)(key / SHORTEST_SEGMENT >> doublings);
}

SHARED int32_t start_of_segment(int32_t type, int32_t segment) {
    int32_t doublings = min32(max32(segment / 4 - 1, 0), most_doublings(type));
    return (segment - 4 * doublings) * (SHORTEST_SEGMENT << doublings);
}

// Those that a sequence's window reaches.
SHARED Range segments_of(int32_t type, const Sequence *s) {
    Range rows = {0, s->queries}, keys = keys_of_any(s, rows), none = {0, 0};
    if (s->queries == 0 || keys.begin >= keys.end) return none;
    Range segments = {segment_of_key(type, keys.begin), segment_of_key(type, keys.end - 1) + 1};
    return segments;
}

SHARED Range keys_of_split(int32_t type, const Sequence *s, int32_t split) {
    int32_t segment = segments_of(type, s).end - 1 - split;
    Range keys = {start_of_segment(type, segment), start_of_segment(type, segment + 1)};
    return keys;
}

#endif
