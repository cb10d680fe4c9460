// Exact products of 8-bit rows with an 8-bit weight of shape [depth, columns], four levels a lane.
//
// Rows are made unsigned and the weight signed, and the zero points are accounted for at the end.
// Where BYTES_SATURATE, the instruction adds two products in 16 bits, which holds them only if the
// two weights sum to at most 128 in size. A row of a panel with larger ones is halved, and its other
// half is listed as an extra row.
#include "tiles.h"

// The rows of `a` and `b` are contiguous, and no size is 0. `a` holds a level in each 32 bits.
typedef struct {
    float *y;
    TENSOR(const int32_t, 2) a;
    TENSOR(const uint8_t, 2) b;
    TENSOR(const int32_t, 1) a_zero, b_zeros;
    int64_t a_is_signed, b_is_signed;
} Arguments;

typedef struct {
    const Arguments *a;
    int64_t rows, depth, columns, quads, zero;
    int64_t block_rows, task_columns, block_columns, pitch, left_pitch, panel_size, left_at, terms_at, staged_at;
} Plan;

typedef struct {
    Ints levels[PANEL_VECTORS];
} PanelRow;

// The weight's columns of one panel. Its rows follow, and then as many extra ones.
typedef struct {
    Ints offsets[PANEL_VECTORS], zeros[PANEL_VECTORS];
    union {
        struct { int32_t extras, has_zeros; };
        PanelRow room;
    };
    PanelRow rows[];
} Panel;

enum { GROUP = 4 * LANES };

INLINE void add_row(Ints sums[][PANEL_VECTORS], const int32_t *left, int64_t pitch, const PanelRow *row, int rows) {
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS / 2) dot_bytes_twice(sums[i] + 2 * j, left + i * pitch, row->levels + 2 * j);
}

// `terms` holds what each row's sums gain for each unit of the weight's zero point.
INLINE void byte_tile(const Plan *p, float *to, const int32_t *left, const int32_t *terms,
                      const Panel *panel, const int32_t *places, int rows) {
    const int64_t quads = p->quads, left_pitch = p->left_pitch, pitch = p->pitch;
    Ints sums[ROWS][PANEL_VECTORS];
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS) sums[i][j] = panel->offsets[j];
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < quads; k++) add_row(sums, left + k, left_pitch, panel->rows + k, rows);
    for (int64_t k = 0; k < panel->extras; k++) add_row(sums, left + places[k], left_pitch, panel->rows + quads + k, rows);
    UNROLLED(i, rows) UNROLLED(j, PANEL_VECTORS) {
        const Ints sum = panel->has_zeros ? sums[i][j] + panel->zeros[j] * terms[i] : sums[i][j];
        store(to + i * pitch + j * LANES, (Floats)sum);
    }
}

static __attribute__((noinline)) void multiply_rows(const Plan *p, float *to, const int32_t *left, const int32_t *terms,
                                                     const Panel *panel, const int32_t *places, int64_t rows) {
#define BYTE_CASE(n) case n: return byte_tile(p, to, left, terms, panel, places, n)
    switch (rows) { BYTE_CASE(1); BYTE_CASE(2); BYTE_CASE(3); BYTE_CASE(4); BYTE_CASE(5); BYTE_CASE(6); }
}

INLINE Panel *panel_at(const Plan *p, float *staged, int64_t column) {
    return (Panel *)(staged + column / PANEL * p->panel_size);
}

// Which row each of a panel's extra rows belongs to.
INLINE int32_t *places_of(const Plan *p, const Panel *panel) { return (int32_t *)(panel->rows + 2 * p->quads); }

typedef uint8_t Sixteen __attribute__((vector_size(16), aligned(1)));
typedef uint16_t Eight __attribute__((vector_size(16), aligned(1)));

INLINE Sixteen sixteen(const uint8_t *from, int64_t count, uint8_t flip) {
    uint8_t spare[16];
    if (__builtin_expect(count < 16, 0)) from = memcpy(memset(spare, flip, 16), from, MAX(count, 0));
    return *(const Sixteen *)from ^ flip;
}

// Put each four rows of the weight side by side. Beyond its edges there are zeros.
static void interleave(const Plan *plan, float *staged, const uint8_t *from, int64_t columns) {
    const Plan own = *plan, *p = &own;  // which no store can change, so it stays in registers
    const int64_t pitch = p->a->b.stride[0];
    const uint8_t flip = p->a->b_is_signed ? 0 : 128;
    for (int64_t k = 0; k < p->quads; k++, from += 4 * pitch)
        for (int64_t i = 0; i < parts(columns, PANEL) * PANEL; i += 16) {
            Sixteen r[4];
            Eight *to = (Eight *)(panel_at(p, staged, i)->rows + k) + i % PANEL / 4;
            UNROLLED(j, 4) r[j] = sixteen(from + j * pitch + i, 4 * k + j < p->depth ? columns - i : 0, flip);
#define BYTE_PAIRS(a, b, n) (Eight) SHUFFLE(Sixteen, a, b, n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, \
                                            n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23)
#define SHORT_PAIRS(a, b, n) SHUFFLE(Eight, a, b, n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11)
            const Eight a = BYTE_PAIRS(r[0], r[1], 0), b = BYTE_PAIRS(r[2], r[3], 0);
            const Eight c = BYTE_PAIRS(r[0], r[1], 8), d = BYTE_PAIRS(r[2], r[3], 8);
            to[0] = SHORT_PAIRS(a, b, 0), to[1] = SHORT_PAIRS(a, b, 4), to[2] = SHORT_PAIRS(c, d, 0), to[3] = SHORT_PAIRS(c, d, 4);
        }
}

INLINE int is_any(Ints x) { return sum_of((Floats)(x != 0)) != 0; }

#ifdef BYTES_SATURATE
INLINE Ints is_large(Ints levels) {
    const Shorts pairs = (Shorts)multiply_bytes(all_ints(0x01010101), levels);
    return (Ints)((pairs > 128) | (pairs < -128));
}

static void halve_large_rows(const Plan *p, Panel *panel) {
    for (int64_t k = 0; k < p->quads; k++) {
        Ints *levels = panel->rows[k].levels, large = {0};
        UNROLLED(j, PANEL_VECTORS) large |= is_large(levels[j]);
        if (!is_any(large)) continue;
        UNROLLED(j, PANEL_VECTORS) {
            const Bytes half = (Bytes)levels[j] >> 1;
            panel->rows[p->quads + panel->extras].levels[j] = (Ints)((Bytes)levels[j] - half);
            levels[j] = (Ints)half;
        }
        places_of(p, panel)[panel->extras++] = k;
    }
}
#else
#define is_large(levels) 0
#define halve_large_rows(p, panel)
#endif

// Fill in the rest of a panel that has its rows.
static void complete(const Plan *p, Panel *panel, int64_t column) {
    const Arguments *a = p->a;
    Ints large = {0}, any_zero = {0};
    UNROLLED(j, PANEL_VECTORS) {
        Ints total = {0}, zero;
        for (int64_t k = 0; k < p->quads; k++) {
            const Ints levels = panel->rows[k].levels[j];
            large |= is_large(levels), total = dot_flipped_bytes(total, all_ints(0x01010101), levels);
        }
        for (int i = 0; i < LANES; i++) zero[i] = a->b_zeros.data[MIN(column + j * LANES + i, p->columns - 1) * a->b_zeros.stride[0]];
        zero -= a->b_is_signed ? 0 : 128;
        panel->offsets[j] = total * (int32_t)(BYTES_OFFSET - p->zero), panel->zeros[j] = zero, any_zero |= zero;
    }
    panel->extras = 0, panel->has_zeros = is_any(any_zero);
    if (is_any(large)) halve_large_rows(p, panel);
}

// Write a row's levels as flipped unsigned bytes, and return their sum. What is past its end meets only zeros.
static int32_t stage_row(const Plan *p, uint8_t *to, const int32_t *row) {
    const int32_t shift = p->a->a_is_signed ? 128 : 0;
    Ints totals = {0};
    int64_t k = 0;
    for (; k + GROUP <= p->depth; k += GROUP) {
        Ints x[4];
        UNROLLED(j, 4) totals += x[j] = *(const Ints *)(row + k + j * LANES) + shift;
        const Ints low = SHUFFLED(x[0], x[1], EVEN) | SHUFFLED(x[0], x[1], ODD) << 8;
        const Ints high = SHUFFLED(x[2], x[3], EVEN) | SHUFFLED(x[2], x[3], ODD) << 8;
        *(Ints *)(to + k) = (SHUFFLED(low, high, EVEN) | SHUFFLED(low, high, ODD) << 16) ^ all_ints(BYTES_FLIP);
    }
    int32_t total = 0;
    for (; k < p->depth; k++) total += row[k] + shift, to[k] = (row[k] + shift) ^ BYTES_OFFSET;
    UNROLLED(i, LANES) total += totals[i];
    return total;
}

static void bytes_task(const void *plan, const Context *c, float *sums, int64_t task) {
    const Plan *p = plan;
    const Arguments *a = p->a;
    const int64_t start = next_block(&task, p->columns, p->task_columns), first = task * p->block_rows;
    const int64_t end = MIN(start + p->task_columns, p->columns), rows = MIN(p->block_rows, p->rows - first);
    int32_t *left = (int32_t *)(sums + p->left_at), *terms = (int32_t *)(sums + p->terms_at);
    float *staged = sums + p->staged_at;
    for (int64_t i = 0; i < rows; i++)
        terms[i] = p->depth * p->zero - stage_row(p, (uint8_t *)(left + i * p->left_pitch), a->a.data + (first + i) * a->a.stride[0]);
    for (int64_t column = start; column < end; column += p->block_columns) {
        const int64_t columns = MIN(p->block_columns, end - column);
        const uint8_t *weight = a->b.data + column;
        interleave(p, staged, weight, columns);
        for (int64_t j = 0; j < columns; j += PANEL) complete(p, panel_at(p, staged, j), column + j);
        const int64_t later = MIN(p->block_columns, end - column - columns);
        Upcoming next = {(const char *)weight + columns, later ? p->depth : 0, a->b.stride[0], later};
        const int64_t share = parts(p->depth * parts(later, 64), parts(rows, ROWS) * parts(columns, PANEL));
        for (int64_t row = 0, count; row < rows; row += count) {
            count = strip_rows(rows - row);
            const float *result = a->y + (first + row) * p->columns + column;
            for (int64_t j = 0; j < columns; j += PANEL) {
                const Panel *panel = panel_at(p, staged, j);
                fetch(&next, share);
                for (int64_t i = 0; i < count; i++) UNROLLED(line, PANEL / 16)
                    __builtin_prefetch(result + i * p->columns + j + 16 * line, 1, 2);
                multiply_rows(p, sums + j, left + row * p->left_pitch, terms + row, panel, places_of(p, panel), count);
            }
            finish(c, sums, p->pitch, 0, first + row, count, column, columns);
        }
    }
}

// In lanes of four levels: a block of the weight and one of the rows fit a cache of 512 KB.
enum { WEIGHT_SIZE = 1 << 15, ROWS_SIZE = 1 << 16, MAX_COLUMNS = 512 };

int64_t KERNEL(const void *arguments, const Context *c) {
    const Arguments *a = arguments;
    Plan p = {a, a->a.size[0], a->a.size[1], a->b.size[1], parts(a->a.size[1], 4), *a->a_zero.data + 128 * a->a_is_signed};
    const int64_t threads = threads_for(c, (double)MAX(p.rows, 8) * p.depth * p.columns / 2);
    p.block_rows = evened(p.rows, MAX(ROWS_SIZE / p.quads, 8 * ROWS), ROWS);
    p.task_columns = evened(p.columns, parts(p.columns, parts(p.rows, p.block_rows) % threads ? threads : 1), 64);
    p.block_columns = evened(p.task_columns, MIN(WEIGHT_SIZE / p.quads, MAX_COLUMNS), 64);
    p.pitch = pitch_of(p.block_columns), p.left_pitch = pitch_of(p.quads);
    p.panel_size = pitch_of((3 + 2 * p.quads) * PANEL + p.quads);
    p.left_at = ROWS * p.pitch + SLACK, p.terms_at = p.left_at + p.block_rows * p.left_pitch;
    p.staged_at = p.terms_at + pitch_of(p.block_rows);
    const int64_t tasks = parts(p.rows, p.block_rows) * parts(p.columns, p.task_columns);
    return run_tasks(bytes_task, &p, c, tasks, p.staged_at + p.block_columns / PANEL * p.panel_size, threads);
}
