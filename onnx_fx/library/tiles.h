// The inner loop of every product: a tile of sums that stays in registers.
//
// The left operand is read where it lies, one element at a time. The right one is a staged copy. It
// is either cut into panels, or has row `k` at `offsets[k]` bytes, so that rows may overlap.
// With DOT, each element of an operand is a word of small integers in that form of `dot_words`, and
// the sums are integers. Both pass as floats, which nothing but these few functions computes with.
#pragma once
#include "calls.h"

#if DOT  // one program may hold several forms
#define JOINED(name, form) name##_dot##form
#define OF_FORM(name, form) JOINED(name, form)
#define multiply_panels OF_FORM(multiply_panels, DOT)
#define multiply_loose OF_FORM(multiply_loose, DOT)
#define multiply_block OF_FORM(multiply_block, DOT)
#define plan_blocks OF_FORM(plan_blocks, DOT)
#define stage OF_FORM(stage, DOT)
#define stage_panels OF_FORM(stage_panels, DOT)
#define stage_loose OF_FORM(stage_loose, DOT)
#else
#define DOT 0
#endif

INLINE Floats all_of(const float *x) { return DOT ? (Floats)all_ints(*(const int32_t *)x) : all(*x); }
INLINE Floats plus(Floats a, Floats b) { return DOT ? (Floats)((Ints)a + (Ints)b) : a + b; }
INLINE Floats multiply_add(Floats left, Floats right, Floats sums) {
    return DOT ? (Floats)dot_words(DOT, (Ints)sums, (Ints)left, (Ints)right) : fma_Floats(left, right, sums);
}
ACROSS_LANES(total_of, plus)
ACROSS_FOUR(totals_of_four, plus)

// AVX2 has 16 registers, and the others 32.
enum { ROWS = 6, PANEL_VECTORS = LANES == 8 ? 2 : 4, PANEL = PANEL_VECTORS * LANES };

typedef struct {
    int64_t depth;
    const float *left;
    int64_t left_pitch;
    const float *right;
    const int32_t *offsets;
    float *sums;
    int64_t sums_pitch;
    int continues;  // whether to add to the sums that are there
    // Where the results will go, if that is to be fetched while the sums are computed.
    const float *destination;
    int64_t destination_pitch;
    const float *ahead;  // rows to fetch, if not the next strip of the left operand
    int turn;            // which half of the rows ahead the next tile fetches
} Strip;

// A panel has a row to spare, so that panels start in different sets of the cache.
INLINE int64_t panel_start(int64_t column, int64_t depth) { return column * (depth + 1); }

INLINE void tile(Strip *s, int64_t column, int rows, int vectors, int in_panels) {
    Floats sums[ROWS][8];
    const int64_t depth = s->depth;
    const float *left[ROWS], *right = s->right + (in_panels ? panel_start(column, depth) : column);
    const int32_t *offsets = s->offsets;
    __asm__("" : "+r"(right));  // or GCC adds the column again at every step
    UNROLLED(i, rows) {
        left[i] = s->left + i * s->left_pitch;
        UNROLLED(j, vectors) sums[i][j] = all(0);
    }
    if (s->destination) UNROLLED(i, rows) UNROLLED(j, (vectors * LANES + 15) / 16)
        __builtin_prefetch(s->destination + i * s->destination_pitch + column + 16 * j, 1, 2);
    const int64_t left_pitch = s->left_pitch;
    const float *ahead = (s->ahead ? s->ahead : s->left + rows * left_pitch) + (s->turn ^= 1) * ROWS / 2 * left_pitch;
    int64_t k = 0;
#define ADD_PRODUCTS(k) { \
        Floats b[8]; \
        const float *row = in_panels ? right + (k) * PANEL : (const float *)((const char *)right + offsets[k]); \
        UNROLLED(j, vectors) b[j] = load(row + j * LANES); \
        UNROLLED(i, rows) { \
            const Floats a = all_of(left[i] + (k)); \
            UNROLLED(j, vectors) sums[i][j] = multiply_add(a, b[j], sums[i][j]); \
        } \
    }
    // Only the tiles that do nearly all the work are unrolled, since the C compiler's time counts too.
    if (rows == ROWS && vectors == PANEL_VECTORS) for (; k + 4 <= depth; k += 4) {
        // It lags, since with a pitch of 4 KB it would evict the very lines that are being read.
        UNROLLED(i, ROWS / 2) __builtin_prefetch(ahead + i * left_pitch + k - 32, 0, 2);
        UNROLLED(step, 4) ADD_PRODUCTS(k + step)
    }
    _Pragma("GCC unroll 1") for (; k < depth; k++) ADD_PRODUCTS(k)
    float *out = s->sums + column;
    const int64_t pitch = s->sums_pitch;
    if (in_panels && s->continues) UNROLLED(i, rows) UNROLLED(j, vectors)
        sums[i][j] = plus(sums[i][j], load(out + i * pitch + j * LANES));
    UNROLLED(i, rows) UNROLLED(j, vectors) store(out + i * pitch + j * LANES, sums[i][j]);
}

INLINE void tiles(Strip *s, int64_t columns, int rows, int vectors, int in_panels) {
    int64_t column = 0;
    for (; columns - column > (vectors > 4 ? vectors / 2 : vectors - 1) * LANES; column += vectors * LANES)
        tile(s, column, rows, vectors, in_panels);
    const int64_t rest = parts(columns - column, LANES);
    if (column >= columns) return;
    if (vectors > 4) tile(s, column, rows, vectors / 2, in_panels);
    else if (vectors > 3 && rest == 3) tile(s, column, rows, 3, in_panels);
    else if (vectors > 2 && rest == 2) tile(s, column, rows, 2, in_panels);
    else tile(s, column, rows, 1, in_panels);
}

// How many of the remaining rows to take, so that the last strip is not a thin one.
INLINE int64_t strip_rows(int64_t remaining) {
    return remaining == 7 || remaining == 8 ? 4 : MIN(remaining, ROWS);
}

// How many of the columns go into panels. A few that would leave most of a vector empty, as the last
// of 7 by 7 pixels does, are loose: each is staged as one run, for dot products.
INLINE int64_t in_vectors(int64_t columns, int64_t depth) {
    const int64_t rest = columns % LANES;
    const int is_cheaper = rest * (3 * depth / (2 * LANES) + 6) < 3 * depth / 4;
    return is_cheaper && columns > LANES ? columns - rest : columns;
}

INLINE int64_t loose_start(int64_t whole, int64_t depth) { return panel_start(parts(whole, PANEL) * PANEL, depth); }

// Runs of bytes that are needed next, and are fetched bit by bit between the tiles.
typedef struct {
    const char *run;
    int64_t runs, stride, length, position;
} Upcoming;

INLINE void fetch(Upcoming *next, int64_t lines) {
    for (; lines > 0 && next->runs > 0; lines--) {
        __builtin_prefetch(next->run + next->position, 0, 2);
        if ((next->position += 64) >= next->length)
            next->position = 0, next->run += next->stride, next->runs--;
    }
}

// How a product of many rows is cut into blocks whose columns are staged. Sizes are in floats.
typedef struct {
    float *y;
    int64_t rows, columns, depth, row_stride;
    int64_t block_rows, block_columns, block_depth, pitch, staged_at, scratch;
} Blocks;

// A task's rows and columns, and the part of the depth that is staged.
typedef struct {
    int64_t batch, first, end, column, columns, k, depth;
} Block;

INLINE Block block_of(const Blocks *p, int64_t task) {
    const int64_t column = next_block(&task, p->columns, p->block_columns);
    const int64_t first = next_block(&task, p->rows, p->block_rows);
    return (Block){task, first, MIN(first + p->block_rows, p->rows), column, MIN(p->block_columns, p->columns - column)};
}

INLINE int64_t block_count(const Blocks *p) { return parts(p->rows, p->block_rows) * parts(p->columns, p->block_columns); }

// Up to ROWS rows of sums, and columns up to the end of a panel.
void multiply_panels(Strip *, int64_t rows, int64_t columns);
void multiply_loose(const Strip *, int64_t rows, int64_t columns);
// Fills in the second half of the plan. The depth is cut at multiples of `taps`.
void plan_blocks(Blocks *, int64_t threads, int64_t taps);
// Adds the block's products to the sums, and finishes them if it is the last. `next` is fetched meanwhile.
void multiply_block(const Blocks *, const Context *, float *scratch, const float *left, Block, const float *loose, Upcoming next);
// Copies a matrix with any strides into rows that are `pitch` apart.
void stage(float *to, int64_t pitch, const float *from, int64_t rows, int64_t row_stride, int64_t columns, int64_t column_stride);
void stage_panels(float *to, const float *from, int64_t rows, int64_t row_stride, int64_t columns, int64_t column_stride);
// Copies the loose columns from the last panel to its end, and returns where they are.
const float *stage_loose(float *panels, int64_t columns, int64_t depth);
