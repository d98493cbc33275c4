// Under key_indices a task has one token, and walks up the picks in that token's list, as others walk up the
// keys themselves. The list holds only what the window and the key range keep, so its tiles have no edges.
#ifndef EXA_CPU_LISTS_H
#define EXA_CPU_LISTS_H

#include "cpu/schedule.h"

// `list` is NULL without key_indices.
static inline int32_t key_at(const int32_t *list, int32_t pick) { return list ? list[pick] : pick; }

// Of one worker. The backward pass needs as much again to sort.
static inline int64_t list_room(const Problem *p) {
    return is_indexed(p) ? (int64_t)longest_walk(p) * (1 + p->backward) : 0;
}

// Lists the keys of the task's split, and returns their number. For the backward pass they are in rising order.
int32_t exa_list_keys(const Problem *p, const Task *task, int32_t row, int32_t *list);

#endif
