// Tiles in shared memory: their loads, their products and their stores. A tile of n rows is some boxes of n x
// BOX_COLUMNS elements; products leave out the columns of its last box that lie past the variant's size.
#pragma once

#include "kernels/fragment/fragment.cuh"
#include "kernels/ptx/copies.cuh"
#include "kernels/ptx/mma.cuh"

enum {
    QUERY_TILE_BYTES = TILE_QUERIES * BOXES * ROW_BYTES,
    KEY_TILE_BYTES = TILE_KEYS * BOXES * ROW_BYTES,
    VALUE_TILE_BYTES = TILE_KEYS * VALUE_BOXES * ROW_BYTES,
};
// Tangents lie beside their tensors: Q and Q', then K' and K, so that one product gives Q K' + Q' K. V is like K.
enum { PRIMAL_OFFSET = TANGENT * KEY_TILE_BYTES, D_OUT_TILE = 1 + TANGENT };
// Of the tile that gives a fragment its lines.
enum { HEIGHT = KEYS_DOWN ? TILE_KEYS : TILE_QUERIES };
// Its first boxes, if only registers have room for them.
enum { HELD_BOXES = HALVES && BACKWARD ? HELD_K_STEPS / 4 : 0, HELD_BYTES = HELD_BOXES * HEIGHT * ROW_BYTES };

extern __shared__ __align__(1024) char shared_memory[];

static __device__ __align__(128) char empty_box[COUNTDOWN * ROW_BYTES];

INLINE bool has_box(const TensorMap *map, Slab slab, int box) { return slab.rows > 0 && box < map->boxes; }

// As CUDA's guide says, a narrow box's rows take the swizzle's full width. The rest of each is left as it was.
INLINE bool is_narrow(int box) { return narrow_columns(D) && box == BOXES - 1; }
INLINE const CUtensorMap *map_of_box(const InputMap *input, int box) {
    return is_narrow(box) ? &input->narrow : &input->map.encoded;
}

// Fills so many `rows` of a tile. Returns the bytes that the barrier must expect.
INLINE int load_rows(void *to, int tile_rows, int rows, Range boxes, const InputMap *input, Slab slab,
                     Barrier *barrier) {
    int row_bytes = 0;
    UNROLLED_FOR (int box = boxes.begin; box < boxes.end; box++) {
        uint32_t room = shared_address(to) + (box - boxes.begin) * tile_rows * ROW_BYTES;
        bool exists = has_box(&input->map, slab, box);
        if (exists) load_box(room, map_of_box(input, box), slab, box, barrier);
        else load_bytes(room, empty_box, rows * ROW_BYTES, barrier);
        row_bytes += exists && is_narrow(box) ? 2 * narrow_columns(D) : ROW_BYTES;
    }
    return rows * row_bytes;
}

INLINE int load_tile(void *to, int tile_rows, int boxes, const InputMap *input, Slab slab, Barrier *barrier) {
    return load_rows(to, tile_rows, tile_rows, Range{0, boxes}, input, slab, barrier);
}

// An absent tangent is zeros.
INLINE int load_tangent(void *to, int tile_rows, const InputMap *input, Slab slab, Barrier *barrier) {
    UNROLLED_FOR (int box = 0; box < TANGENT * BOXES; box++) {
        uint32_t room = shared_address(to) + box * tile_rows * ROW_BYTES;
        if (input->has_tangent && has_box(&input->map, slab, box)) load_box(room, &input->tangent, slab, box, barrier);
        else load_bytes(room, empty_box, tile_rows * ROW_BYTES, barrier);
    }
    return TANGENT * BOXES * tile_rows * ROW_BYTES;
}

// Of K or V, with its tangent.
INLINE int load_key_tile(char *to, int boxes, const InputMap *input, Slab slab, Barrier *barrier) {
    Range kept = {KEYS_DOWN ? HELD_BOXES : 0, boxes};
    int bytes = load_rows(to + PRIMAL_OFFSET, TILE_KEYS, TILE_KEYS, kept, input, slab, barrier);
    return bytes + load_tangent(to, TILE_KEYS, input, slab, barrier);
}

INLINE void prefetch_tile(const InputMap *input, Slab slab) {
    UNROLLED_FOR (int box = 0; box < BOXES; box++)
        if (has_box(&input->map, slab, box)) prefetch_box(map_of_box(input, box), slab, box);
}

INLINE void store_tile_box(const TensorMap *map, Slab slab, int box, uint32_t from) {
    if (has_box(map, slab, box)) store_box(&map->encoded, slab, box, from);
}

// Loads the matrix at the k-th k-step of 16 rows of a tile.
INLINE void load_tile_matrix(uint32_t *matrix, const void *tile, int tile_rows, int row, int k) {
    load_matrix(matrix, matrix_address(shared_address(tile) + (k / 4 * tile_rows + row) * ROW_BYTES, k % 4));
}

// Likewise all matrices of the held boxes, from a warp's rows of a tensor. What lies outside it is zero.
INLINE void load_held_boxes(uint32_t *matrices, const View *view, Slab rows, int columns) {
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line() + 8 * r, real = line < rows.rows ? columns : 0;
        Address row = (Address)view->data + 2 * index_of(view, rows.batch, rows.head, rows.token + line, 0) +
                      2 * first_position();
        UNROLLED_FOR (int i = 0; i < 8 * HELD_BOXES; i++)
            matrices[2 * i + r] = load_element(row + 16 * i, 4, 8 * i < real);
    }
}

// s = (64 rows of `lines`, from `first`) x `positions`', over `depth` k-steps. The first `held` come from registers.
INLINE void issue_scores(float *s, int depth, const void *lines, int first, const uint32_t *matrices, int held,
                         const void *positions) {
    if (HALVES) first = opaque(first); // or all of their many descriptors are held in registers
    uint64_t a = descriptor(shared_address(lines) + first * ROW_BYTES, 16),
             b = descriptor(shared_address(positions), 16);
    UNROLLED_FOR (int k = 0; k < depth; k++) {
        uint64_t right = b + (k / 4 * WIDTH * ROW_BYTES + k % 4 * 32) / 16;
        if (k < held) mma_registers_nt(WIDTH, s, matrices + 4 * k, right, k > 0);
        else mma_shared_nt(WIDTH, s, a + ((k / 4 - HELD_BOXES) * HEIGHT * ROW_BYTES + k % 4 * 32) / 16, right, k > 0);
    }
    mma_commit();
}

// sums (+)= a packed fragment x `positions`. The caller commits.
INLINE void issue_weighted_k_steps(float *sums, int columns, const uint32_t *weights, const void *positions, bool add,
                                   Range k_steps) {
    uint64_t b = descriptor(shared_address(positions), WIDTH * ROW_BYTES);
    // One instruction must fit the registers that a thread starts with, and loading warps leave only 128.
    int part = (GATHERS || WIDENS) && columns > 128 ? 128 : columns;
    UNROLLED_FOR (int first = 0; first < columns; first += part)
        UNROLLED_FOR (int k = k_steps.begin; k < k_steps.end; k++)
            mma_registers_nn(part, sums + first / 2, weights + 4 * k,
                             b + (first / BOX_COLUMNS * WIDTH * ROW_BYTES + k * WARP_BOX_BYTES) / 16, add || k > 0);
}

INLINE void issue_weighted_sum(float *sums, int columns, const uint32_t *weights, const void *positions, bool add) {
    issue_weighted_k_steps(sums, columns, weights, positions, add, Range{0, WIDTH / 16});
}

// sums (+)= moved x `rows` + base x their `tangents`, and waits for it; see fragment/tangents.cuh.
INLINE void add_tangent_sums(float *sums, const float *moved, const void *rows, const float *base, const void *tangents,
                             bool add) {
    uint32_t packed[2][SCORES / 2];
    pack_fragment(packed[0], moved), pack_fragment(packed[1], base);
    mma_fence();
    issue_weighted_sum(sums, D, packed[0], rows, add), issue_weighted_sum(sums, D, packed[1], tangents, true);
    mma_commit();
    MMA_WAIT(0);
    pin(sums, D / 2);
}

// Writing a warp's 16 rows of accumulators to a tensor. Warps store on their own, so no CTA-wide barrier is needed.

INLINE Slab warp_slab(Slab tile, int first_row) {
    Slab mine = {tile.batch, tile.head, tile.token + first_row, min(max(tile.rows - first_row, 0), STORE_ROWS)};
    return mine;
}

// One box of float32 output goes straight from the registers. A thread's two lines have a factor each.
INLINE void store_float32_box(Destination to, int rows, int columns, int box, const float *x, int k_steps,
                              const float *factor) {
    int column = box * BOX_COLUMNS + first_position();
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int line = first_line() + 8 * r;
        float *row = (float *)to.first + line * to.stride + column;
        UNROLLED_FOR (int i = 2 * r; i < 8 * k_steps; i += 4)
            if (line < rows && column + position_of(i) < columns)
                *(float2 *)(row + position_of(i)) = make_float2(x[i] * factor[r], x[i + 1] * factor[r]);
    }
}

INLINE void stage_box(uint32_t staging, const float *x, int k_steps, const float *factor) {
    UNROLLED_FOR (int k = 0; k < k_steps; k++) {
        uint32_t matrix[4];
        UNROLLED_FOR (int i = 0; i < 4; i++)
            matrix[i] = pack_pair(OUT_TYPE, x[8 * k + 2 * i] * factor[i % 2], x[8 * k + 2 * i + 1] * factor[i % 2]);
        store_matrix(matrix_address(staging, k), matrix);
    }
}

// This warp's own room for boxes on their way out, used in turn. Some variants have room for only one.
enum { STAGING_BOXES = D == 192 || (TANGENT && D == 64) ? 1 : 2, STAGING_BYTES = STAGING_BOXES * WARP_BOX_BYTES };

INLINE void store_float32_rows(Destination to, int rows, int columns, int first_box, const float *x, int k_steps,
                               const float *factor) {
    UNROLLED_FOR (int box = 0; 4 * box < k_steps; box++)
        store_float32_box(to, rows, columns, first_box + box, x + 32 * box, min(k_steps - 4 * box, 4), factor);
    __syncwarp();
}

// `boxes_before` have gone through this staging since it was last known to be idle, or any even number more.
INLINE void store_staged_rows(const TensorMap *map, Slab slab, int first_box, const float *x, int k_steps,
                              const float *factor, void *staging, int boxes_before) {
    UNROLLED_FOR (int box = 0; 4 * box < k_steps; box++) {
        uint32_t room = shared_address(staging) + (uint32_t)(boxes_before + box) % STAGING_BOXES * WARP_BOX_BYTES;
        AWAIT_STORES_READ(STAGING_BOXES - 1);
        __syncwarp();
        stage_box(room, x + 32 * box, min(k_steps - 4 * box, 4), factor);
        fence_shared();
        __syncwarp();
        if (lane() == 0) store_tile_box(map, slab, first_box + box, room);
        commit_stores();
    }
}

INLINE void store_rows(const TensorMap *map, Destination to, int columns, Slab slab, int first_box, const float *x,
                       int k_steps, const float *factor, void *staging, int boxes_before) {
    if (RARELY(uniform(to.is_float32))) store_float32_rows(to, slab.rows, columns, first_box, x, k_steps, factor);
    else store_staged_rows(map, slab, first_box, x, k_steps, factor, staging, boxes_before);
}

INLINE void await_staging_idle(void) {
    AWAIT_STORES_READ(0);
    __syncwarp();
}
