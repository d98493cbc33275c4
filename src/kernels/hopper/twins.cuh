// Where two warpgroups share their lines, and one makes the weights and the other dP: a fragment's way from a warp to
// its twin in the other warpgroup.
#pragma once

#include "kernels/hopper/pipeline.cuh"

// For the fragments of two steps. The sender must know that the one of two steps before has been read.
typedef struct {
    float4 fragments[2][4][SCORES / 4][32];
    Barrier full[2][4];
} Mailbox;

INLINE void init_mailbox(Mailbox *box) { init_barriers(box->full[0], 4, 1), init_barriers(box->full[1], 4, 1); }

INLINE void send(Mailbox *box, int warp, uint32_t step, const float *x) {
    UNROLLED_FOR (int i = 0; i < SCORES; i += 4)
        box->fragments[step % 2][warp % 4][i / 4][lane()] = make_float4(x[i], x[i + 1], x[i + 2], x[i + 3]);
    __syncwarp();
    release(&box->full[step % 2][warp % 4]);
}

INLINE void receive(Mailbox *box, int warp, uint32_t step, float *x) {
    barrier_wait(&box->full[step % 2][warp % 4], step / 2 & 1);
    UNROLLED_FOR (int i = 0; i < SCORES; i += 4) {
        float4 four = box->fragments[step % 2][warp % 4][i / 4][lane()];
        x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    }
}
